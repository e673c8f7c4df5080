"""One operator on arrays: by its kernel, by ONNX Runtime, and before the judge."""

import importlib
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.backend.test.case import node as node_cases

from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import is_unquantized_float, widen
from layerdiff.numerics.ops import ANY_TYPE, KERNELS
from layerdiff.numerics.ops.base import Call, Unsupported
from tests.judge.support import half, judged

CPU = {"gpu": False, "recomputes": False}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def conformance_cases(op, module):
    """Importing one module makes its cases, which is far quicker than collecting all."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_cases.__name__}.{module}")
    return [case for case in node_cases._NodeTestCases if [node.op_type for node in case.model.graph.node] == [op]]


def conforms(op, module, but=()):
    """Checks the kernel on ONNX's own cases, and returns the names of those that it leaves to others."""
    left, cases = [], [case for case in conformance_cases(op, module) if case.name not in but]
    for case in cases:
        inputs, outputs = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]
            for values in case.data_sets[0]
        )
        if op not in ANY_TYPE and not is_unquantized_float(inputs[0]):
            continue
        node = Node(case.model.graph.node[0])
        feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
        operands = [widen(feeds.get(name)) for name in node.inputs]
        call = Call(op, operands, node.attributes, case.model.opset_import[0].version, len(node.outputs))
        try:
            with np.errstate(all="ignore"):
                results = KERNELS[op](call).values
        except Unsupported:
            left.append(case.name)
            continue
        for result, expected in zip(results, outputs, strict=True):
            assert result.shape == expected.shape and result.dtype == widen(expected).dtype, case.name
            if is_unquantized_float(expected):  # the expected values are rounded, and some are printed to four places
                tolerance = 1e-4 if expected.itemsize > 2 else 1e-2
                least = tolerance * np.abs(widen(expected[np.isfinite(expected)])).max(initial=0)
                np.testing.assert_allclose(result, widen(expected), tolerance, least, err_msg=case.name)
            else:
                np.testing.assert_array_equal(result, expected, case.name)
    assert len(left) < len(cases)
    return left


class Use:
    """An operator with its operands, which are all inputs of its model, and its attributes."""

    def __init__(self, op, *operands, opset=20, outputs=1, **attributes):
        self.op, self.operands, self.opset, self.outputs, self.attributes = op, operands, opset, outputs, attributes
        self.names = ["y", "second", "third"][:outputs]

    def but(self, *operands, **attributes):
        changed = self.attributes | attributes
        return Use(self.op, *(operands or self.operands), opset=self.opset, outputs=self.outputs, **changed)

    def computed(self):
        with np.errstate(all="ignore"):
            call = Call(self.op, [*map(widen, self.operands)], self.attributes, self.opset, self.outputs)
            return KERNELS[self.op](call)

    def exact(self):
        return self.computed().values[0]

    def feeds(self):
        return {f"x{index}": np.asarray(x) for index, x in enumerate(self.operands) if x is not None}

    def model(self):
        reads = ["" if x is None else f"x{index}" for index, x in enumerate(self.operands)]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds().items()
        ]
        node = helper.make_node(self.op, reads, self.names, **self.attributes)
        graph = helper.make_graph([node], "one", inputs, [*map(helper.make_empty_tensor_value_info, self.names)])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model)

    def all_by_runtime(self):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(self.model().SerializeToString(), options).run(None, self.feeds())

    def by_runtime(self):
        return self.all_by_runtime()[0]

    def in_fp16(self):
        """What a kernel gives that reads and writes FP16, and computes in FP32."""
        keeps = 1 if self.op in ("Resize", "Upsample") else len(self.operands)
        rounded = [half(x) if is_unquantized_float(x) else x for x in self.operands[:keeps]]
        return half(self.but(*rounded, *self.operands[keeps:]).by_runtime())

    def judgement(self, result, name="y", **assumed):
        return judged(self.model(), self.feeds(), {name: result}, **(CPU | assumed)).judgements[name]

    def is_sound(self, result, name="y", **assumed):
        return self.judgement(result, name, **assumed).status is Status.SOUND

    def is_fault(self, result, name="y", **assumed):
        return self.judgement(result, name, **assumed).status is Status.FAULT


def assert_tells_apart(use, near_miss):
    """ONNX Runtime's result is FP32 rounding and no more, its FP16 form is sound, and the near miss is a fault."""
    judgement = use.judgement(use.by_runtime())
    assert judgement.status is Status.SOUND and judgement.arithmetic in ("fp32", None), judgement.attempts
    assert use.is_sound(use.in_fp16(), formats=["fp16"])
    assert use.is_fault(near_miss)
