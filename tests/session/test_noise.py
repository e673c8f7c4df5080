"""Random operators: the same noise for both sides, or the recorded one."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

from layerdiff import bisect, compare
from layerdiff.graph import files
from layerdiff.graph.draws import Noise, random_nodes
from layerdiff.numerics.ops.base import Call
from layerdiff.numerics.ops.draws import POOL, draw
from tests.support import changed, findings, saved

X = {"x": np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)}
TRAINING = "r = Constant<value=float {0.3}>() on = Constant<value=bool {1}>()"


def model_of(body, opset=17, more="", shape="4,64"):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "my": 1]>'
    model = parser.parse_model(f"{header} g (float[{shape}] x) => (float[{shape}] y) {{{body}}} {more}")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def noisy(**options):
    return model_of("a = Tanh(x) n = RandomNormalLike(a) b = Add(a, n) y = Sin(b)", **options)


def with_fixed_noise(proto, x, seed=0):
    model = files.load(proto)
    fixed = Noise(seed, [model]).fixed_in(model).copy_proto()
    del fixed.graph.output[:]
    fixed.graph.output.add(name="y")
    return onnxruntime.InferenceSession(fixed.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("node", "fill", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(x)", 0, 2, 3),
        ("RandomUniformLike<low=-1.0, high=5.0>(x)", 0, 2, 3**0.5),
        ("RandomNormal<shape=[200,100]>()", 0, 0, 1),
        ("RandomUniform<shape=[200,100], dtype=10>()", 0, 0.5, 12**-0.5),
        ("Bernoulli<dtype=7>(x)", 0.2, 0.2, 0.4),
        ("Multinomial<sample_size=50>(x)", 0, 49.5, 28.9),
        ("Dropout(x, r, on)", 1, 1, (0.3 / 0.7) ** 0.5),
    ],
)
def test_the_graph_and_the_kernel_draw_the_same_fair_noise(node, fill, mean, deviation):
    proto, x = model_of(f"{TRAINING} y = {node}", shape="N,M"), np.full((200, 100), fill, np.float32)
    y = with_fixed_noise(proto, x)
    assert y.size > POOL / 2 and not np.array_equal(y, with_fixed_noise(proto, x, seed=1))
    assert np.float64(y).mean() == pytest.approx(mean, abs=0.1 * deviation)
    assert np.float64(y).std() == pytest.approx(deviation, rel=0.05)
    model = files.load(proto)
    [last] = random_nodes(model)
    operands = [np.float64(x), np.float64(np.float32(0.3)), np.array(True)][: len(last.inputs)]
    computed = draw(Call(last.op, operands, last.attributes, 17, 1), Noise(0, [model]).pool(last), None)
    np.testing.assert_allclose(y, computed.values[0], rtol=1e-3 if y.dtype == np.float16 else 1e-6)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (POOL,), (2, POOL)])
def test_any_shape_is_filled(shape):
    proto = model_of("y = RandomUniformLike(x)")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    assert with_fixed_noise(proto, np.zeros(shape, np.float32)).shape == shape


def test_two_nodes_draw_different_noise_and_an_idle_dropout_draws_none():
    assert with_fixed_noise(model_of("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"), X["x"]).std() > 1
    assert not random_nodes(files.load(model_of("off = Constant<value=bool {0}>() y = Dropout(x, , off)")))


EVERY_KIND = f"""{TRAINING} a = Tanh(x) d, kept = Dropout(a, r, on) m = Cast<to=1>(kept) p = Sigmoid(a) b = Bernoulli(p)
    k = Multinomial<sample_size=64>(a) c = Cast<to=1>(k) u = RandomUniformLike(a) y = Sum(d, m, b, c, u)"""
IN_A_FUNCTION = """<domain: "my", opset_import: ["": 17]> Shake <size> (v) => (w) {
    n = RandomNormalLike<scale: float = @size>(v) w = Add(v, n)}"""


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (noisy(opset=7), {"candidate": "ort"}),
        (noisy(), {"candidate": "emulate", "precision": "bf16"}),
        (model_of(EVERY_KIND), {"candidate": "ort"}),
        (model_of(EVERY_KIND), {"candidate": "emulate", "precision": "fp16"}),
        (model_of("a = my.Shake<size=2.0>(x) y = my.Shake<size=0.5>(a)", more=IN_A_FUNCTION), {"candidate": "ort"}),
    ],
)
def test_a_healthy_model_passes_with_every_node_judged(model, options):
    report = compare(model, X, **options)
    assert (report.verdict, report.unjudged) == ("rounding" if "precision" in options else "match", [])
    assert any("same noise" in line for line in report.setup)


def test_a_draw_that_rounding_flips_is_a_near_tie():
    x = {"x": np.random.default_rng(1).normal(size=(400, 64)).astype(np.float32)}
    model = model_of("p = Sigmoid(x) y = Bernoulli(p)", shape="400,64")
    report = compare(model, x, candidate="emulate", precision="fp16", max_error=0.001)
    assert report.verdict == "rounding" and report.outputs[0].rel_l2 > 0.001


def test_noise_in_a_branch_is_the_same_on_both_sides():
    branches = "then_branch = t () => (float[4,64] n) {n = RandomNormalLike(x)}, else_branch = e () => (float[4,64] m) {m = Neg(x)}"  # noqa: E501
    report = compare(model_of(f"{TRAINING} y = If<{branches}>(on)"), X, candidate="ort")
    assert (report.verdict, report.unjudged, report.outputs[0].rel_l2) == ("match", [], 0)


def test_another_distribution_is_a_fault_and_another_name_is_none():
    assert findings(compare(noisy(), X, candidate="ort", candidate_model=changed(noisy(), "n_node", scale=1.1))) == [
        ("fault", ["n_node"])
    ]
    renamed = noisy()
    renamed.graph.node[1].output[0] = renamed.graph.node[2].input[1] = "other"
    assert compare(noisy(), X, candidate="ort", candidate_model=renamed).verdict == "match"


def recording(path, *names, scale=1.0, seed=5):
    a, n = np.tanh(X["x"]) * np.float32(scale), np.random.default_rng(seed).normal(size=(4, 64)).astype(np.float32)
    values = {"a": a, "n": n, "b": a + n, "y": np.sin(a + n)}
    np.savez(path, **{name: values[name] for name in names or values})
    return path


def test_recorded_noise_is_taken_over_by_either_side():
    for sides in ({"candidate": recording("all.npz")}, {"candidate": "ort", "reference": "all.npz"}):
        report = compare(noisy(), X, **sides)
        assert (report.verdict, report.unjudged) == ("match", ["n_node"]) and report.outputs[0].rel_l2 < 1e-6
    [fault] = compare(noisy(), X, candidate=recording("wrong.npz", scale=1.05)).findings
    assert fault.nodes == ["a_node"] and fault.share == pytest.approx(1, abs=0.01)


def test_noise_that_was_not_recorded_blames_nothing():
    report = compare(noisy(), X, candidate=recording("some.npz", "a", "y"))
    assert (report.verdict, report.findings) == ("inconclusive", []) and "n_node" in report.unjudged
    assert any('Save "n"' in note for note in report.notes)
    report = compare(noisy(), X, candidate=recording("all.npz"), candidate_plain=recording("plain.npz", "y", seed=6))
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_a_reproducer_holds_no_random_node():
    report = bisect(noisy(), X, candidate="ort", candidate_model=changed(noisy(), "n_node", scale=2.0), repro="out")
    assert report.reproducer.verified and not random_nodes(files.load("out/model.onnx"))


def test_a_fixed_model_keeps_its_random_node(cli):
    assert cli("fix", saved(noisy()), "--precision", "fp16", "--candidate", "emulate", "-o", "out.onnx").code == 0
    assert "RandomNormalLike" in [node.op_type for node in onnx.load("out.onnx").graph.node]
