"""Allowances that could excuse a fault, each beside the nearest case that it must not excuse."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from layerdiff.graph.model import Model
from layerdiff.judge.evaluate import Evaluator
from layerdiff.judge.judgement import Assumptions, Status
from layerdiff.judge.trace import TraceJudge
from layerdiff.numerics.ops.base import Convention
from tests.judge.support import judged, store_of, trace_of
from tests.numerics.one_node import CPU, OneNode, normal
from tests.numerics.test_contrib import FOUR_BITS, GROUPS, PROMPT, SIZES


def model_of(nodes, x, **weights):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(("off", "status"), [(5e-5, Status.SOUND), (5e-4, Status.FAULT)])
def test_a_runtime_that_agrees_with_itself_excuses_only_a_negligible_error(off, status):
    x = normal(40, 50)
    y = np.float32(np.tanh(np.float64(x)) * (1 + off))
    model = Model(model_of([helper.make_node("Tanh", ["x"], ["y"])], x), Path.cwd(), "the model")
    evaluator = Evaluator(model, lambda proto, feeds: {"y": y})
    assumed = Assumptions(is_evaluator=True, **CPU)
    judge = TraceJudge(evaluator, store_of({"x": x}), assumed, may_presume=False, memory=1 << 30)
    judge.judge(trace_of(y=y))
    assert judge.result().judgements["y"].status is status


@pytest.mark.parametrize(("level", "scale", "status"), [(4, 1, "SOUND"), (4, 1.1, "FAULT"), (0, 1, "FAULT")])
def test_int8_activations_before_an_unobserved_tensor_are_sound_only_where_they_are_asked_for(level, scale, status):
    x, codes, scales = FOUR_BITS
    blocks = x.reshape(2, 12, 3, 32)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    [product] = OneNode(
        "MatMulNBits", (np.rint(blocks / steps) * steps).reshape(x.shape), codes, scales, **SIZES
    ).exact()
    nodes = [
        helper.make_node("MatMulNBits", ["x", "w", "s"], ["p"], domain="com.microsoft", accuracy_level=level, **SIZES),
        helper.make_node("Tanh", ["p"], ["y"]),
    ]
    result = judged(model_of(nodes, x, w=codes, s=scales), {"x": x}, {"y": np.tanh(product * scale)}, **CPU)
    assert result.judgements["y"].status is Status[status]


@pytest.mark.parametrize(("keys", "fits"), [(4, False), (5, True), (6, False)])
def test_the_other_reading_of_a_window_has_exactly_one_more_key(keys, fits):
    node = OneNode("GroupQueryAttention", *PROMPT, local_window_size=4, **GROUPS)
    offered = node.evaluator.compute(node.node, node.values)[0].conventions
    assert offered == [Convention.WINDOW_BESIDE_THE_QUERY]
    node.evaluator = node.evaluator.otherwise(node.evaluator.bodies, offered)
    y = OneNode("GroupQueryAttention", *PROMPT, local_window_size=keys, **GROUPS).exact()[0]
    assert node.is_sound(np.float32(y), **CPU) is fits
