"""ONNX Runtime computes a changed node, and the search has to say how, from the numbers alone."""

import numpy as np
import pytest

from benchmarks.diagnosis import every_tensor
from layerdiff.judge.as_if.search import Search
from layerdiff.judge.judgement import Status
from layerdiff.wording import as_if
from layerdiff.wording.say import say
from tests.judge.support import half, judged
from tests.support import parsed

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return half(RANDOM.standard_normal(shape))


FEEDS = {"x": normal(2, 6, 8, 8), "z": normal(2, 6, 8, 8)}
WEIGHTS = {
    "k": normal(4, 6, 3, 3),
    "w": normal(8, 8),
    "g": normal(8),
    "b": normal(4),
    "twice": np.float32([1, 1, 1.5, 1.5]),
    "one": np.int64(1),
    "three": np.int64(3),
    "last": np.int64([3]),
    "third": np.int64([2]),
    "factor": np.float32(1.25),
    "zero": np.float32(0),
    "rows": np.int64([0, 0, 48, 8]),
    "shape": np.int64([2, 6, 8, 8]),
    "flat": np.int64([2, 384]),
    "back": np.arange(8)[::-1],
    "holed": np.float32(np.arange(8) != 5),
}
# What the model says, what was computed, and the words for that.
CHANGES = [
    ("y = LeakyRelu<alpha=0.1>(x)", "y = LeakyRelu<alpha=0.25>(x)", "alpha=0.25"),
    ("y = LayerNormalization(x, g)", "y = LayerNormalization<epsilon=0.3>(x, g)", "epsilon=0.3"),
    ("y = LayerNormalization<epsilon=0.3>(x, g)", "y = LayerNormalization<epsilon=1e-12>(x, g)", "epsilon=1e-12"),
    ("y = Softmax<axis=-1>(x)", "y = Softmax<axis=-3>(x)", "axis=-3"),
    ("y = ReduceMean<keepdims=0>(x, last)", "y = ReduceMean<keepdims=0>(x, third)", "axes=[2]"),
    ("y = Conv<pads=[1,1,1,1]>(x, k)", "y = Conv<pads=[2,2,0,0]>(x, k)", "pads=[2, 2, 0, 0]"),
    (
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)",
        "ceil_mode=0",
    ),
    ("y = Trilu(x, three)", "y = Trilu(x)", "k=0"),
    ("y = CumSum(x, one)", "y = CumSum<exclusive=1, reverse=1>(x, one)", "exclusive=1 and reverse=1"),
    ("y = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, k)", "y = Conv(x, k)", "dilations and pads ignored"),
    ("y = Trilu(x)", "y = Trilu(x, one)", "k=1"),
    ("y = Transpose<perm=[0,1,3,2]>(x)", "y = Identity(x)", 'its input "x" unchanged'),
    (
        'y = Resize<mode="linear">(x, "", twice)',
        'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, "", twice)',
        "coordinate_transformation_mode=asymmetric",
    ),
    (
        'y = Resize<mode="linear">(x, "", twice)',
        'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", twice)',
        "coordinate_transformation_mode=align_corners and mode=cubic",
    ),
    (
        "y = Softmax<axis=1>(x)",
        "f = Reshape(x, flat) s = Softmax(f) y = Reshape(s, shape)",
        "the meaning before opset 13: all axes from 1 on taken as one",
    ),
    ("y = Sigmoid(x)", "y = HardSigmoid(x)", "HardSigmoid in place of Sigmoid"),
    ("y = Less(x, z)", "y = Greater(x, z)", "Greater in place of Less"),
    ("y = MatMul(x, z)", "y = MatMul(z, x)", 'the operands "x" and "z" swapped'),
    (
        "y = MatMul(x, w)",
        "t = Transpose(w) y = MatMul(x, t)",
        '"w" transposed (stored with its axes in the order [1, 0])',
    ),
    (
        "y = Conv(x, k)",
        "t = Transpose<perm=[0,2,3,1]>(x) r = Reshape(t, shape) y = Conv(r, k)",
        '"x" transposed (stored with its axes in the order [0, 2, 3, 1])',
    ),
    ("y = Mul(x, g)", "r = Gather(g, back) y = Mul(x, r)", '"g" reversed along axis 0'),
    ("y = Tanh(x)", "t = Tanh(x) y = Mul(t, factor)", "the result scaled by 1.25"),
    ("y = Tanh(x)", "t = Tanh(x) y = Add(t, factor)", "the result offset by 1.25"),
    ("y = Tanh(x)", "t = Mul(x, factor) y = Tanh(t)", '"x" scaled by 1.25'),
    ("y = Conv(x, k, b)", "y = Conv(x, k)", '"b" left out'),
    ("y = MatMul(x, w)", "t = Mul(x, holed) y = MatMul(t, w)", '"x" with term 5 of axis 3 left out'),
    ("y = Tanh(x)", "t = Tanh(x) y = Mul(t, holed)", "the result zero at index 5 of axis 3"),
    ("y = Tanh(x)", "y = Mul(x, zero)", "a result of zeros"),
    ("s = MatMul(z, w) y = MatMul(x, w)", "s = MatMul(z, w) y = Identity(s)", 'the result of MatMul "s_node"'),
]

OF_FLOATS = [each for each in CHANGES if "Less" not in each[0]]


def model_of(nodes):
    weights = {name: value for name, value in WEIGHTS.items() if f"{name}," in nodes or f"{name})" in nodes}
    kind = "bool" if "Less" in nodes or "Greater" in nodes else "float"
    return parsed(f"(float[2,6,8,8] x, float[2,6,8,8] z) => ({kind}[?,?,?] y) {{{nodes}}}", 20, **weights)


def search(meant, tensors, feeds=FEEDS, **assumed):
    side = judged(meant, feeds, tensors, gpu=False, recomputes=False, **assumed)
    assert side.judgements["y"].status is Status.FAULT
    return Search().find(side, "y")


def computed(nodes, meant):
    made = every_tensor(model_of(nodes), FEEDS)
    return {node.output[0]: made[node.output[0]] for node in meant.graph.node}


@pytest.mark.parametrize("in_fp16", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("meant", "wrong", "words"), CHANGES, ids=[each[2] for each in CHANGES])
def test_a_change_is_named(meant, wrong, words, in_fp16):
    tensors = computed(wrong, model := model_of(meant))
    found = search(model, {name: half(x) if in_fp16 else x for name, x in tensors.items()})
    assert say(found) == words
    assert as_if.sentence("it", found).endswith(f": {words}.") and as_if.advice(found.change)


@pytest.mark.parametrize(("meant", "wrong", "words"), OF_FLOATS[::2], ids=[each[2] for each in OF_FLOATS[::2]])
def test_a_change_that_only_comes_near_is_not(meant, wrong, words):
    tensors = computed(wrong, model := model_of(meant))
    tensors["y"] = np.float32(tensors["y"] + 1e-3 * np.random.default_rng(1).standard_normal(tensors["y"].shape))
    assert search(model, tensors) is None


def test_a_number_is_not_fitted_to_one_value():
    model = parsed("(float[1] x) => (float[1] y) {y = Tanh(x)}")
    assert search(model, {"y": np.float32([0.3])}, {"x": np.float32([0.7])}) is None


def test_a_node_further_up_is_named():
    meant = model_of("a = LeakyRelu<alpha=0.1>(x) m = MatMul(a, w) y = Tanh(m)")
    wrong = every_tensor(model_of("a = LeakyRelu<alpha=0.3>(x) m = MatMul(a, w) y = Tanh(m)"), FEEDS)
    assert say(search(meant, {"y": wrong["y"]})) == 'alpha=0.3 in LeakyRelu "a_node"'


@pytest.mark.parametrize(("value", "named"), [(10.0, True), (20.0, True), (15.0, False)])
def test_another_update_wins_at_repeated_indices(value, named):
    places, updates = np.int64([[1], [1], [4], [1]]), np.float32([10, 20, 30, 40])
    model = parsed("(float[6] x) => (float[6] y) {y = ScatterND(x, places, updates)}", places=places, updates=updates)
    found = search(model, {"y": np.float32([0, value, 2, 3, 30, 5])}, {"x": np.arange(6, dtype=np.float32)})
    assert (found is not None and "repeated indices" in say(found)) == named


def test_the_epsilon_of_a_norm_that_is_spelled_out_is_fitted():
    nodes = "p = Mul(x, x) m = ReduceMean(p, last) e = Add(m, %s) s = Sqrt(e) y = Div(x, s)"
    wrong = every_tensor(model_of(nodes % "factor"), FEEDS)
    assert say(search(model_of(nodes % "zero"), {"y": wrong["y"]})) == '"zero"=1.25 in Add "e_node"'


@pytest.mark.parametrize(
    ("node", "kind", "wrong", "words"),
    [
        ("Cast<to=7>(x)", "int64", np.rint, "Round in place of truncation"),
        ("Round(x)", "float", lambda x: np.sign(x) * np.floor(abs(x) + 0.5), "halves rounded away from zero"),
    ],
)
def test_another_way_to_whole_numbers(node, kind, wrong, words):
    model, x = parsed(f"(float[40] x) => ({kind}[40] y) {{y = {node}}}"), np.arange(-20, 20, dtype=np.float32) / 4
    assert say(search(model, {"y": wrong(x).astype(kind)}, {"x": x})) == words
