"""A model of one node, for its kernel, ONNX Runtime and the judge."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from layerdiff.graph.model import Model
from layerdiff.judge.arithmetic import judge_float
from layerdiff.judge.case import Case
from layerdiff.judge.evaluate import Evaluator
from layerdiff.judge.judgement import Assumptions, Status
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import Stretch
from tests.judge.support import no_runtime, store_of

CPU = {"gpu": False, "recomputes": False, "fuses": False}


def normal(*shape, scale=1.0, mean=0.0, seed=0):
    random = np.random.default_rng([seed, *shape])
    return np.float32(random.standard_normal(shape) * scale + mean)


class OneNode:
    """Its operands are constants, with None for an absent one. Each of `outputs` says whether that result is wanted."""

    def __init__(self, op, *operands, domain="com.microsoft", outputs=(True,), opset=23, **attributes):
        self.values = {f"x{at}": np.asarray(x) for at, x in enumerate(operands) if x is not None}
        inputs = [f"x{at}" if x is not None else "" for at, x in enumerate(operands)]
        results = [f"y{at}" if wanted else "" for at, wanted in enumerate(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op, inputs, results, "node", domain=domain, **attributes)],
            "graph",
            [],
            [helper.make_empty_tensor_value_info(name) for name in results if name],
            [numpy_helper.from_array(x, name) for name, x in self.values.items()],
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        self.proto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self.evaluator = Evaluator(Model(self.proto, Path.cwd(), "the model"), no_runtime)
        [self.node] = self.evaluator.model.nodes

    def exact(self):
        with np.errstate(all="ignore"):
            computed, source = self.evaluator.compute(self.node, self.values)
        assert source == "kernel"
        return [x for x, name in zip(computed.values, self.node.outputs, strict=True) if name]

    def by_runtime(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        try:
            session = onnxruntime.InferenceSession(self.proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            pytest.skip("this ONNX Runtime has no such kernel")
        return session.run(None, {})

    def judged(self, actual, result=0, formats=(), **assumed):
        """By the kernel alone, with no second opinion."""
        name = self.node.writes[result]
        stretch = Stretch.of(self.evaluator.model, [name], store_of({name: actual}), ())
        with np.errstate(all="ignore"):
            replay = Replay(self.evaluator, stretch, store_of({}), 0)
            assert replay.source == "kernel"
            assert replay.exact(name).shape == actual.shape
            return judge_float(Case(replay, name, actual, Assumptions(frozenset(formats), **assumed)))

    def is_sound(self, actual, result=0, **assumed):
        return self.judged(actual, result, **assumed).status is Status.SOUND
