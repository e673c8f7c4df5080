"""Each hypothesis accepts the computation that it stands for, and rejects one beside it."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from benchmarks.diagnosis import every_tensor
from benchmarks.graphs import Builder
from layerdiff.judge.judgement import Event, Status, Why
from layerdiff.numerics.formats import BF16, FP16, TF32, Mode, round_to
from tests.judge.support import half, judged

SOURCE = Builder(1)
NORMAL = SOURCE.normal
X, W = NORMAL(64, 256), NORMAL(256, 64, scale=1 / 16)
CPU = {"gpu": False, "recomputes": False}
CASES = {}


@pytest.fixture(autouse=True)
def _same_draws_in_any_order():
    SOURCE.random = np.random.default_rng(2)


SHADER = {"shader": True}


@dataclass
class Pair:
    """`right` is named `hypothesis`. `wrong` is a fault, as `right` is under the assumptions in `unless`."""

    hypothesis: str
    model: object
    x: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    assumed: dict = field(default_factory=dict)
    unless: dict | None = None
    seen: dict = field(default_factory=dict)


def pair(make):
    CASES[make.__name__] = make
    return make


def one(op, x, *constants, **attributes):
    b = Builder()
    return b.model(b(op, b.input("x", x.shape), *constants, name="y", **attributes))


def product(x=X, w=W):
    return np.float64(x) @ np.float64(w)


def noisy(values, size):
    return values + size * np.sqrt(np.mean(values**2)) * NORMAL(*values.shape)


def accumulated(x, w, step):
    total = np.zeros((len(x), w.shape[1]), np.float32)
    for start in range(0, len(w), step):
        total = round_to(total + product(x[:, start : start + step], w[start : start + step]), FP16)
    return total


@pair
def fp32():
    return Pair("FP32", one("MatMul", X, W), X, X @ W, X @ W * np.float32(1 + 2e-6), CPU)


@pair
def fp16_by_its_values():
    right = np.tanh(half(X))
    return Pair("FP16", one("Tanh", X), half(X), half(right), half(right * 1.002), CPU)


@pair
def bf16_by_its_values():
    x, w = round_to(X, BF16), round_to(W, BF16)
    without_a_term = product(x[:, 1:], w[1:])
    return Pair("BF16", one("MatMul", X, W), x, round_to(product(x, w), BF16), round_to(without_a_term, BF16))


def tf32(name, first, second):
    right = product(round_to(X, TF32, first), round_to(W, TF32, second))
    return Pair(f"TF32, {name}", one("MatMul", X, W), X, right, noisy(right, 5e-4))


@pair
def tf32_rounded():
    return tf32("operands rounded", Mode.AWAY, Mode.AWAY)


@pair
def tf32_truncated():
    return tf32("operands truncated", Mode.ZERO, Mode.ZERO)


@pair
def tf32_with_truncated_data():
    return tf32("data truncated, weights rounded", Mode.ZERO, Mode.AWAY)


@pair
def tf32_with_truncated_weights():
    return tf32("data rounded, weights truncated", Mode.AWAY, Mode.ZERO)


@pair
def tf32_with_a_scale_folded_into_its_weights():
    right = product(round_to(X * 3, TF32), round_to(W / 3, TF32))
    return Pair("TF32", one("MatMul", X, W), X, right, right * 1.001, {"formats": ["tf32"]}, unless={})


@pair
def tf32_is_no_excuse_for_a_far_smaller_wrong_factor():
    right = product(round_to(X * 3, TF32), round_to(W / 3, TF32))
    return Pair("TF32", one("MatMul", X, W), X, right, product() * 1.00002, {"formats": ["tf32"]})


@pair
def a_narrow_product_with_an_fp32_bias():
    bias = NORMAL(64)
    right = round_to(product(round_to(X, BF16), round_to(W, BF16)), BF16) + bias
    return Pair("BF16", one("Gemm", X, W, bias), X, right, product() + bias + 1e-4, {"formats": ["bf16"], **CPU}, CPU)


@pair
def only_the_operands_narrow():
    right = np.exp(np.float64(round_to(X, BF16)))
    return Pair("BF16, operands clamped, the rest in FP32", one("Exp", X), X, right, noisy(right, 3e-3))


@pair
def subnormal_weights():
    x, w = half(1000 * X), W * 1e-5
    right = product(x, half(w))
    return Pair("FP16, operands rounded to even", one("MatMul", X, w), x, half(right), half(right * 1.003), CPU)


def converted(name, least):
    x, gain = half(30 * X), np.where(np.arange(256) == 7, 1e-32, 1).astype(np.float32)
    right, wrong = (half(x * half(np.maximum(gain, floor))) for floor in (least, 1e-6))
    return Pair(f"FP16, weights held within {name}", one("Mul", X, gain), x, right, wrong, CPU)


@pair
def a_weight_raised_by_a_converter():
    return converted("6e-08 and 65,504", 5.96e-8)


@pair
def a_weight_raised_by_a_cautious_converter():
    return converted("1e-07 and 10,000", 1e-7)


@pair
def clamped_operands():
    mask = np.where(W.T > 0.1, -1e9, 0).astype(np.float32)
    x = half(np.abs(X) * 1e-3)
    right = half(x * np.maximum(mask, -65504))
    return Pair("FP16, operands clamped", one("Mul", X, mask), x, right, half(right + 0.01), CPU)


@pair
def a_tensor_cores_fp16_accumulator():
    x, w = half(NORMAL(64, 2048)), half(NORMAL(2048, 64, scale=0.02))
    # Its rows suit a tensor core, so nothing adds them term by term.
    right, wrong = accumulated(x, w, 16), accumulated(x, w, 16) * 1.003
    return Pair("FP16, FP16 accumulator", one("MatMul", x, w), x, right, half(wrong), unless={"fuses": False})


@pair
def fp16_term_by_term():
    x, w = half(X[:, :255]), half(W[:255])
    right = accumulated(x, w, 1)
    return Pair("FP16, FP16 accumulator", one("MatMul", x, w), x, right, half(noisy(right, 0.01)))


@pair
def a_shaders_sum_term_by_term():
    x, w = half(np.abs(NORMAL(32, 512))), half(NORMAL(512, 32, scale=0.05) + 0.005)
    right, model = accumulated(x, w, 1), one("MatMul", x, w)
    return Pair("FP16, FP16 accumulator", model, x, right, half(right * 1.01), SHADER, unless={"shader": False})


@pair
def a_shaders_sum_of_equal_terms():
    """A flat image with a little detail. Results that were all one value would be one draw, and get a wider margin."""
    x, w = half(np.where(NORMAL(64, 200) < 1.3, 0.1, np.abs(NORMAL(64, 200)) / 8)), half(np.full((200, 32), 0.005))
    right, wrong, model = accumulated(x, w, 1), half(product(x, w) * 1.04), one("MatMul", x, w)
    in_fp16 = {"formats": ["fp16"]}
    return Pair("FP16, FP16 accumulator, equal terms", model, x, right, wrong, SHADER | in_fp16, unless=in_fp16)


@pair
def a_shaders_softmax_beside_a_sink():
    """The first of 64 threads starts with the sink, and loses each of its other terms."""
    x = half(NORMAL(64, 2048, scale=0.3) + 8.5 * np.eye(1, 2048))
    powers = np.exp(np.float16(x - x.max(-1, keepdims=True)))
    threads = sum(np.split(powers, 32, axis=1))
    right, model = half(powers / threads.sum(-1, keepdims=True)), one("Softmax", x)
    return Pair("FP16, row sum in FP16", model, x, right, half(right * 1.01), SHADER, unless={"shader": False})


@pair
def a_shaders_stalled_sum():
    x, w = half(np.abs(NORMAL(16, 4096))), half(np.abs(NORMAL(4096, 16, scale=1e-3)))
    model, right = one("MatMul", x, w), accumulated(x, w, 1)
    return Pair("FP16, FP16 accumulator, stalled", model, x, right, half(right * 0.8), SHADER, unless={"shader": False})


@pair
def a_shaders_arc_sine():
    """Abramowitz and Stegun's formula 4.4.45."""
    x = np.tanh(X)
    size = np.float64(np.abs(x))
    right = np.sign(x) * (
        np.pi / 2 - np.sqrt(1 - size) * np.polyval([-0.0187293, 0.074261, -0.2121144, 1.5707288], size)
    )
    model = one("Asin", x)
    return Pair("FP32, shader's approximation", model, x, right, right * 1.001, SHADER, unless={"shader": False})


@pair
def a_shaders_erf():
    x = np.float16(X)
    t, total = np.float16(1) / (np.float16(1) + np.float16(0.3275911) * np.abs(x)), np.float16(0)
    for factor in np.float16([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]):
        total = (total + factor) * t
    right = half(np.sign(x) * (np.float16(1) - total * np.exp(-x * x)))
    wrong, model = half(np.tanh(1.128 * half(x))), one("Erf", X)
    return Pair("FP16, polynomial in FP16", model, half(x), right, wrong, SHADER, unless={"shader": False})


@pair
def a_tensor_cores_truncated_sum():
    x, w = np.abs(NORMAL(16, 8192)), np.abs(NORMAL(8192, 16))
    right, wrong = (product(x, w) * (1 - steps * 2.0**-24) for steps in (400, 4000))
    return Pair("FP32, long sum", one("MatMul", x, w), x, right, wrong, unless=CPU)


@pair
def equal_terms_one_by_one():
    x = np.full((64, 20000), 0.1, np.float32) + np.arange(64, dtype=np.float32)[:, None] / 700
    right = np.cumsum(x, 1, np.float32)[:, -1:]
    return Pair("FP32, long sum", one("ReduceSum", x, [1]), x, right, right * 1.002, CPU)


@pair
def equal_products_one_by_one():
    x, w = (
        np.full((64, 4096), 0.1, np.float32) + np.arange(64, dtype=np.float32)[:, None] % 2,
        np.full((4096, 1), 0.3, np.float32),
    )
    right = np.cumsum(x * w.T, 1, np.float32)[:, -1:]
    return Pair("FP32, long sum", one("MatMul", x, w), x, right, right * 1.001, CPU)


@pair
def partial_sums_that_swing_far_past_the_result():
    x, w = np.abs(NORMAL(128, 16384, scale=0.1, mean=1)), NORMAL(16384, 64)
    w[:, 0] = np.sign(np.arange(16384) - 8191.5)  # this column's sum rises to 8,192, and comes back
    right = np.float32(product(x, w))
    right[:, 0] = np.cumsum(x * w[:, 0], 1, np.float32)[:, -1]
    wrong = right.copy()
    wrong[5, 0] += 0.2
    return Pair("FP32", one("MatMul", x, w), x, right, wrong, CPU)


@pair
def small_terms_after_a_large_one():
    x, w = np.abs(NORMAL(256, 4096, scale=1e-3)), np.abs(NORMAL(4096, 1, scale=0.01, mean=1))
    x[0] = 5e-8
    x[0, 0] = 1.1
    right = np.float32(product(x, w))
    right[0] = np.cumsum(x[0] * w[:, 0], dtype=np.float32)[-1]
    wrong = right.copy()
    wrong[0] *= 1.002
    return Pair("FP32", one("MatMul", x, w), x, right, wrong, CPU)


@pair
def the_mean_of_a_flat_row():
    x = np.where(NORMAL(4, 16384) < 1.3, np.float32(0.447), NORMAL(4, 16384, scale=0.1, mean=0.4))
    centred = x - np.cumsum(x, 1, np.float32)[:, -1:] / 16384
    right = centred / np.sqrt(np.float64(centred).var(-1, keepdims=True) + 1e-5)
    return Pair("FP32, long sum", one("LayerNormalization", x, np.ones(16384, np.float32)), x, right, right + 0.02, CPU)


@pair
def a_subnormal_variance():
    x = half(X * 1e-4)
    centred = np.float64(x) - np.float64(x).mean(-1, keepdims=True)
    right, wrong = (centred / np.sqrt(steps * 2.0**-24) for steps in (167, 160))  # of 167.9
    model = one("LayerNormalization", x, np.ones(256, np.float32))
    return Pair("FP16, subnormal variance", model, x, half(right), half(wrong), unless=CPU | {"fuses": False})


@pair
def fast_logarithm():
    x = 1 + np.abs(X) / 9
    return Pair("FP32, fast log", one("Log", x), x, np.log(np.float64(x)) + 1e-6, np.log(x) + 1e-5, unless=CPU)


@pair
def winograd():
    x, w = NORMAL(1, 8, 12, 12) * np.float32(10.0 ** np.linspace(-3, 0, 12)), NORMAL(8, 8, 3, 3)
    exact = np.einsum("ncyxij,ocij->noyx", np.lib.stride_tricks.sliding_window_view(np.float64(x), (3, 3), (2, 3)), w)
    # Every pixel errs as the loud ones do.
    return Pair("FP32, Winograd or FFT", one("Conv", x, w), x, noisy(exact, 1e-6), noisy(exact, 2e-5), unless=CPU)


@pair
def one_pass_variance():
    x = X + 100
    mean = x.mean(-1, keepdims=True)
    right = (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + np.float32(1e-5))
    model = one("LayerNormalization", x, np.ones(256, np.float32))
    return Pair("FP32, one-pass variance", model, x, right, right * 1.05, CPU)


@pair
def fast_tanh():
    right = 0.5 + 0.5 * np.tanh(X / 2) * (1 + 2e-4 * np.sin(50 * X))
    return Pair("FP32, fast tanh", one("Sigmoid", X), X, right, 1 / (1 + np.exp(-X)) + 3e-4, unless=CPU)


@pair
def fast_tanh_is_no_wrong_factor():
    return Pair(
        "FP32, fast tanh", one("Tanh", X), X, np.tanh(X) * np.float32(1 - 5e-6), np.tanh(X) * np.float32(1.0001)
    )


def after(op, x, constant, then, *more):
    b = Builder()
    return b.model(b(then, b(op, b.input("x", x.shape), constant, name="first"), *more, name="y"))


@pair
def an_operand_read_before_it_was_rounded():
    x = half(X)
    model, sums = after("Add", x, 60.0, "Softmax"), np.float64(x) + 60
    right = np.exp(sums) / np.exp(sums).sum(-1, keepdims=True)
    return Pair(
        "FP16", model, x, half(right), half(right * 1.004), {}, {"fuses": False, **CPU}, {"first_out": half(sums)}
    )


@pair
def a_norm_of_an_operand_read_before_it_was_rounded():
    x, gain = half(X), half(1 + W[:, 0])
    model, sums = after("Add", x, 30.0, "LayerNormalization", gain), np.float64(x) + 30
    right = (sums - sums.mean(-1, keepdims=True)) / sums.std(-1, keepdims=True) * gain
    return Pair("FP16", model, x, half(right), half(right * 1.015), seen={"first_out": half(sums)})


@pair
def a_subnormal_read_before_it_was_rounded():
    x, small = half(X), float(np.float16(1e-6))
    model, tiny = after("Mul", x, small, "Mul", 1024.0), np.float64(x) * small
    name, seen = "FP16, subnormal operands unrounded", {"first_out": half(tiny)}
    return Pair(name, model, x, half(tiny * 1024), half(tiny * 1300), CPU, {"fuses": False, **CPU}, seen)


@pair
def an_operand_computed_twice():
    b, x, shift = Builder(), half(X), half(-0.7 * X + W.T)
    model = b.model(
        b("Transpose", b("Add", b("Mul", b.input("x", x.shape), 0.75, name="scaled"), shift, name="sum"), name="y")
    )
    seen, fused = {"scaled_out": half(x * 0.75), "sum_out": half(half(x * 0.75) + shift)}, x * 0.75 + shift
    return Pair("FP16, an operand computed twice", model, x, half(fused).T, half(fused * 1.003).T, {}, CPU, seen)


def test_a_fault_above_another_operand_does_not_spoil_the_one_computed_twice():
    b, case = Builder(), an_operand_computed_twice()
    total = b("Add", b("Mul", b.input("x", X.shape), 0.75, name="scaled"), half(-0.7 * X + W.T), name="sum")
    model = b.model(b("Concat", total, b("Neg", b("Add", "x", 1.0, name="more"), name="neg"), axis=0, name="y"))
    seen = case.seen | {"more_out": half(case.x + 1), "neg_out": half(-1.1 * (case.x + 1))}
    seen["y_out"] = np.concatenate([case.right.T, seen["neg_out"]])
    assert judged(model, {"x": case.x}, seen).with_status(Status.FAULT) == ["neg_out"]


def test_each_result_of_a_node_may_come_from_an_operand_computed_twice():
    b, case = Builder(), an_operand_computed_twice()
    total = b("Add", b("Mul", b.input("x", X.shape), 0.75, name="scaled"), half(-0.7 * X + W.T), name="sum")
    model = b.model(*b("Split", total, num_outputs=2, outputs=2, name="y"))
    halves = dict(zip(("y_out", "y_out1"), np.split(case.right.T, 2), strict=True))
    assert judged(model, {"x": case.x}, case.seen | halves).with_status(Status.FAULT) == []


@pytest.mark.parametrize(("factor", "status"), [(1, Status.SOUND), (1.01, Status.UNJUDGED)])
def test_an_operand_read_before_it_overflowed(factor, status):
    b, x = Builder(), half(300 + X)
    model = b.model(b("Sqrt", b("Pow", b.input("x", x.shape), 2.0, name="square"), name="y"))
    found = judged(model, {"x": x}, {"square_out": half(x * x), "y_out": half(x * factor)}, formats=["fp16"]).judgements
    assert (found["square_out"].event, found["y_out"].status) == (Event.OVERFLOW, status)


@pytest.mark.parametrize(
    ("rows", "factor", "status"), [(1, 1, Status.SOUND), (1, 1.1, Status.UNJUDGED), (..., 1.01, Status.FAULT)]
)
def test_such_an_operand_may_leave_some_of_the_results_too_large(rows, factor, status):
    b, x = Builder(), X.copy()
    x[0, 0], x[1, 0] = 20000, 300  # both squares overflow, and only the first row's mean
    x = half(x)
    model = b.model(b("ReduceMean", b("Pow", b.input("x", x.shape), 2.0, name="square"), [-1], name="y"))
    mean = (x * x).mean(-1, keepdims=True)
    mean[rows] *= factor
    found = judged(model, {"x": x}, {"square_out": half(x * x), "y_out": half(mean)}, formats=["fp16"]).judgements
    assert (found["square_out"].event, found["y_out"].status, found["y_out"].event) == (Event.OVERFLOW, status, None)


def layers(count):
    b, weights = Builder(), [NORMAL(256, 256, scale=1 / 16) for _ in range(count)]
    y = b.input("x", X.shape)
    for at, w in enumerate(weights):
        y = b("MatMul", y, w, name="y" if at == count - 1 else None)
    return b.model(y), weights


def through(weights, rounded):
    y = X
    for at, w in enumerate(weights):
        y = product(rounded(y, at), rounded(w, at))
    return y


@pair
def a_stretch_of_tf32s_size():
    model, weights = layers(3)
    right = through(weights, lambda x, at: round_to(x * 3, TF32) / 3)
    return Pair("TF32", model, X, right, noisy(right, 0.05), {"may_presume": True}, unless={})


@pair
def truncation_along_a_stretch():
    model, weights = layers(40)
    right = through(
        weights, lambda x, at: round_to(x, TF32, Mode.ZERO if at % 4 else Mode.EVEN) * (1 + 1e-5 * at % 3e-5)
    )
    right = noisy(right, 0.012)
    return Pair("TF32, truncated", model, X, right, right * 0.7, {"formats": ["tf32"]}, {"formats": ["tf32"], **CPU})


def judgement_of(case, result, assumed):
    return judged(case.model, {"x": case.x}, case.seen | {"y_out": result}, **assumed).judgements["y_out"]


@pytest.mark.parametrize("name", CASES)
def test_a_hypothesis_and_its_near_miss(name):
    case = CASES[name]()
    right, wrong = (judgement_of(case, result, case.assumed) for result in (case.right, case.wrong))
    *rejected, accepted = right.attempts
    assert (right.status, accepted.hypothesis) == (Status.SOUND, case.hypothesis)
    assert accepted.excess <= 1 < min((each.excess for each in rejected), default=2)
    assert wrong.status is Status.FAULT and all(each.excess > 1 for each in wrong.attempts)
    if case.unless is not None:
        assert judgement_of(case, case.right, case.unless).status is not Status.SOUND


def test_a_few_values_may_fit_a_format_by_accident_so_it_gets_no_name():
    x = np.float32([0.3, 0.7])
    near, far = (judged(one("Exp", x), {"x": x}, {"y_out": half(np.exp(x) * k)}).judgements["y_out"] for k in (1, 1.02))
    assert (near.status, near.arithmetic, near.coarse, far.status) == (Status.SOUND, None, True, Status.FAULT)


def test_an_operand_that_was_never_rounded_excuses_nothing():
    x = half(60 + X)
    rounded_again = np.exp(np.float64(x) + 0.015 * NORMAL(*x.shape))
    result = half(rounded_again / rounded_again.sum(-1, keepdims=True))
    assert judged(one("Softmax", x), {"x": x}, {"y_out": result}).judgements["y_out"].status is Status.FAULT


@pytest.mark.parametrize(("x", "event"), [(12, Event.OVERFLOW), (-18, Event.UNDERFLOW), (3, None)])
def test_a_loss_is_sound_and_has_its_event(x, event):
    x = half(x + X / 8)
    judgement = judged(one("Exp", x), {"x": x}, {"y_out": half(np.exp(np.float64(x)))}, formats=["fp16"]).judgements[
        "y_out"
    ]
    assert (judgement.status, judgement.event) == (Status.SOUND, event)


def test_a_sum_that_misses_a_tiny_result_by_far_has_not_underflowed():
    x, w = half(NORMAL(256, 8192)), half(NORMAL(8192, 256, scale=1e-3))
    right, model = accumulated(x, w, 8), one("MatMul", x, w)
    assert np.abs(right[np.abs(product(x, w)) < FP16.smallest]).max() > 8 * FP16.smallest
    judgement = judged(model, {"x": x}, {"y_out": right}).judgements["y_out"]
    assert (judgement.status, judgement.detail, judgement.event) == (Status.SOUND, "FP16 accumulator", None)


@pytest.mark.parametrize("name", ["a_weight_raised_by_a_converter", "a_weight_raised_by_a_cautious_converter"])
def test_a_converters_weights_are_still_tried_where_none_is_known_of(name):
    case = CASES[name]()
    right, wrong = (
        judged(case.model, {"x": case.x}, {"y_out": each}, same_model=True, **case.assumed).judgements["y_out"]
        for each in (case.right, case.wrong)
    )
    assert (right.status, right.attempts[-1].hypothesis, wrong.status) == (Status.SOUND, case.hypothesis, Status.FAULT)


@pytest.mark.parametrize(("mode", "name"), [(Mode.ZERO, "operands truncated"), (Mode.AWAY, "operands rounded")])
def test_a_large_result_shows_which_way_of_tf32_to_try_first(mode, name):
    x = NORMAL(512, 256)
    result = product(round_to(x, TF32, mode), round_to(W, TF32, mode))
    attempts = judged(one("MatMul", x, W), {"x": x}, {"y_out": result}).judgements["y_out"].attempts
    assert [each.hypothesis for each in attempts if "TF32" in each.hypothesis] == [f"TF32, {name}"]


@pytest.mark.parametrize("factor", [0.9993, 0.998])
def test_a_large_result_that_has_only_shrunk_is_not_taken_for_truncated(factor):
    x = NORMAL(512, 256)
    judgement = judged(one("MatMul", x, W), {"x": x}, {"y_out": product(x) * factor}).judgements["y_out"]
    assert judgement.status is Status.FAULT


def test_a_product_whose_result_stays_below_the_range_has_underflowed():
    x, w = half(X * 1e-3), half(W * 1e-3)
    judgement = judged(one("MatMul", x, w), {"x": x}, {"y_out": half(product(x, w))}, formats=["fp16"]).judgements
    assert (judgement["y_out"].status, judgement["y_out"].event) == (Status.SOUND, Event.UNDERFLOW)


def test_a_long_stretch_just_past_its_allowance_is_neither_passed_nor_blamed():
    model, weights = layers(6)
    right = through(weights, lambda x, _: x)
    found = [
        judged(model, {"x": X}, {"y_out": noisy(right, size)}, formats=["tf32"], **CPU) for size in (2e-3, 7e-3, 3e-2)
    ]
    assert [each.judgements["y_out"].status for each in found] == [Status.SOUND, Status.UNJUDGED, Status.FAULT]
    assert found[1].judgements["y_out"].reason.why is Why.BORDERLINE


@pytest.mark.parametrize(("threshold", "status"), [(0.5, Status.SOUND), (0.4999, Status.SOUND), (0.48, Status.FAULT)])
def test_suppression_is_judged_by_each_boxs_own_rounding(threshold, status):
    # The first two overlap by 0.49995. The third is far out, where FP16 is coarse.
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.49995 if threshold > 0.49 else 0.49], [600, 600, 640, 640]]])
    b = Builder()
    model = b.model(
        b(
            "NonMaxSuppression",
            b.input("x", boxes.shape),
            np.float32([[[0.9, 0.8, 0.7]]]),
            [9],
            np.float32([0.5]),
            name="y",
        )
    )
    kept = np.array([[0, 0, at] for at in ((0, 1, 2) if threshold == 0.5 else (0, 2))])
    assert judged(model, {"x": boxes}, {"y_out": kept}, formats=["fp16"]).judgements["y_out"].status is status


def test_a_rounded_position_is_no_underflow_though_some_value_is_tiny():
    x, grid = half(NORMAL(1, 2, 60, 60)), np.float32(SOURCE.random.uniform(-1, 1, (1, 40, 40, 2)))
    x[0, 0, 0, 0] = half(1e-6)
    rounded = every_tensor(one("GridSample", x, half(grid), mode="nearest"), {"x": x})
    judgement = judged(one("GridSample", x, grid, mode="nearest"), {"x": x}, rounded, formats=["fp16"]).judgements[
        "y_out"
    ]
    assert (judgement.status, judgement.event) == (Status.SOUND, None) and judgement.own_error > 0.05
