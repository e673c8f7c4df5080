"""Cut and rewired graphs are run, and compute what they should."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import parser
from onnx.reference import ReferenceEvaluator

from benchmarks.diagnosis import every_tensor
from benchmarks.graphs import FAMILIES
from layerdiff.core.vocabulary import Precision
from layerdiff.graph import files
from layerdiff.graph.cut import cut_for_values, ends, sources, with_constant_inputs
from layerdiff.graph.emulate import emulated
from layerdiff.graph.inject import Change, Injectable
from layerdiff.graph.model import Model
from layerdiff.graph.operators import _TABLE, Trait, traits_of
from layerdiff.graph.retype import retype
from layerdiff.numerics.ops import CONTRIB

X = np.float32([0.1, -2.7])
BRANCHING = """<ir_version: 10, opset_import: ["": 21]> g (float[2] x, bool c) => (float[2] y, float[2] k)
    <float[2] w = {1.0001, 2}> { k = Constant<value = float[2] {3, 4}>() t = Mul(x, w)
    y = If(c) <then_branch = a () => (float[2] p) { p = Add(t, w) },
               else_branch = b () => (float[2] q) { q = Abs(x) }> }"""


def branching():
    return Model(parser.parse_model(BRANCHING), Path.cwd(), "the model")


def outputs(model, feeds):
    files.save(model, Path("edited.onnx"))
    proto = onnx.load("edited.onnx")
    return dict(zip(model.outputs, ReferenceEvaluator(proto).run(None, feeds), strict=True))


@given(st.sampled_from(sorted(FAMILIES)), st.integers(0, 200), st.integers(1, 12))
def test_a_piece_gives_what_it_gave_in_the_whole(family, start, length):
    proto, sample = FAMILIES[family](0)
    model, feeds = Model(proto, Path.cwd(), family), sample(np.random.default_rng(0))
    values = feeds | every_tensor(proto, feeds)
    nodes = model.nodes[start % len(model.nodes) :][:length]
    piece = cut_for_values(model, nodes, values, ends(model, nodes))
    again = every_tensor(piece.proto, {name: values[name] for name in sources(model, nodes)})
    assert [node.name for node in piece.nodes] == [node.name for node in nodes]
    assert all(np.array_equal(again[name], values[name]) for name in piece.outputs)


def test_a_piece_takes_what_its_subgraph_reads():
    model = branching()
    values = {"c": np.array(True), "t": X, "x": X}
    piece = with_constant_inputs(cut_for_values(model, model.nodes[2:], values, ["y"]), {"t": 2 * X})
    assert [spec.name for spec in piece.inputs] == ["c", "x"]
    assert np.array_equal(outputs(piece, {"c": np.array(True), "x": X})["y"], 2 * X + model.weight("w"))


@pytest.mark.parametrize("name", ["x", "w", "t", "y"])
def test_an_error_is_put_into_any_kind_of_tensor(name):
    model, feeds = branching(), {"x": X, "c": np.array(True)}
    injectable, w = Injectable(model, {name: X.dtype}), model.weight("w")
    wanted = {"x": (X + 1) * w + w, "w": X * (w + 1) + (w + 1), "t": (X * w + 1) + w, "y": (X * w + w) + 1}
    unchanged, changed = (
        outputs(injectable.model, dict(injectable.feeds(feeds, changes)))["y"]
        for changes in ({}, {name: Change(np.ones(()), np.ones(()))})
    )
    assert np.array_equal(unchanged, X * w + w) and np.array_equal(changed, wanted[name])


@pytest.mark.parametrize("convert", [retype, emulated])
def test_narrowing_leaves_outputs_and_what_a_subgraph_reads_their_types(convert, tmp_path):
    model = convert(branching(), Precision.FP16, tmp_path / "weights")
    results, w = outputs(model, {"x": X, "c": np.array(True)}), branching().weight("w")
    onnx.checker.check_model("edited.onnx", full_check=True)
    assert np.array_equal(results["y"], np.float16(X) * np.float16(w) + np.float16(w))
    assert not np.array_equal(results["y"], X * w + w) and results["k"].dtype == np.float32


def test_the_table_holds_real_operators():
    known = {op for _, op in CONTRIB}
    assert [op for op in _TABLE if not onnx.defs.has(op) and op not in known] == [
        *("EfficientNMS_TRT", "QAttention", "QEmbedLayerNormalization", "QGemm")
    ]
    assert set().union(*_TABLE.values()) == set(Trait)


@pytest.mark.parametrize(
    ("op", "quantized"),
    [
        ("TRT_FP8DequantizeLinear", True),
        ("QLinearAdd", True),
        ("ConvInteger", True),
        ("Conv", False),
        ("Quantile", False),
    ],
)
def test_quantized_operators_are_known_by_their_family(op, quantized):
    assert (Trait.QUANTIZED in traits_of(op)) == quantized
