"""A shader's FP16, told from a fault and from BF16."""

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import BF16, FP16, FP16_STEP, round_to, storage
from tests.judge.support import half, judged
from tests.judge.test_hypotheses import accumulated
from tests.support import findings

EXACT, TENSOR_CORE, SHADER = 1024, 16, 1  # the terms that are added between two roundings


def judged_from_a_file(steps, factor=1.0, **options):
    """One product for each step. The last is off by the factor."""
    b = Builder()
    x = half(np.abs(b.normal(32, 1024)))
    weights = [half(b.normal(1024, 32, scale=0.05) + 0.005) for _ in steps]
    source = b.input("x", x.shape)
    names = [b("MatMul", source, w, name=f"product{index}") for index, w in enumerate(weights)]
    tensors = {name: accumulated(x, w, step) for name, w, step in zip(names, weights, steps, strict=True)}
    tensors[names[-1]] = half(tensors[names[-1]] * factor)
    np.savez("saved.npz", **tensors)
    return compare(b.model(*names), {"x": x}, candidate="saved.npz", precision="fp16", **options)


@pytest.mark.parametrize("steps", [[SHADER], [SHADER] * 4, [EXACT, SHADER, SHADER]])
def test_a_shaders_sums_are_rounding(steps):
    report = judged_from_a_file(steps)
    assert report.verdict == "rounding" and any("were held in FP16" in note for note in report.notes)


@pytest.mark.parametrize(("limit", "found"), [(0.02, []), (5e-4, ["amplified"])])
def test_a_tensor_cores_sums_get_a_note_once_they_cost_too_much(limit, found):
    report = judged_from_a_file([TENSOR_CORE] * 2, max_error=limit)
    assert [each.cause for each in report.findings] == found
    assert any("2 nodes were held in FP16" in note for note in report.notes) == bool(found)


@pytest.mark.parametrize("others", [[EXACT], [EXACT] * 3, [TENSOR_CORE] * 3])
def test_the_same_error_in_one_node_alone_is_a_fault(others):
    assert findings(judged_from_a_file([*others, SHADER])) == [("fault", [f"product{len(others)}"])]


@pytest.mark.parametrize(("peers", "found"), [(4, []), (6, [("fault", ["product3"])])])
def test_a_node_stands_out_from_two_and_a_half_times_its_peers_error(peers, found):
    """It errs 2.1 times as much as peers that round once in 4 terms, and 2.6 times as much as with 6."""
    assert findings(judged_from_a_file([peers] * 3 + [SHADER])) == found


def test_a_shaders_fault_is_still_named():
    assert findings(judged_from_a_file([SHADER] * 4, factor=1.02)) == [("fault", ["product3"])]


@pytest.mark.parametrize(("fmt", "name"), [(FP16, "fp16"), (BF16, "bf16")])
def test_a_result_with_few_digits_is_named_by_its_operands(fmt, name):
    """A norm as a factor and a shift: with a large mean, the two nearly cancel."""
    b = Builder()
    x = round_to(b.normal(8, 512, scale=0.1, mean=5), fmt)
    factor = 1 / x.std(-1, keepdims=True)
    y = round_to(x * factor, fmt) - round_to(x.mean(-1, keepdims=True) * factor, fmt)
    model = b.model(b("LayerNormalization", b.input("x", x.shape), np.ones(512, np.float32), name="y"))
    assert BF16 in storage(y)
    assert judged(model, {"x": x}, {"y_out": y}, formats=["fp16"]).judgements["y_out"].arithmetic == name


def status_in_a_shader(model, feeds, result):
    return judged(model, feeds, {"y_out": half(result)}, formats=["fp16"], shader=True).judgements["y_out"].status


@pytest.mark.parametrize(
    ("terms", "flat", "excused", "named"),
    [(256, False, 0.0005, 0.002), (64, True, 0.005, 0.01), (256, True, 0.02, 0.025), (4096, True, 0.02, 0.025)],
)
def test_what_equal_terms_may_lose_grows_only_up_to_256_of_them(terms, flat, excused, named):
    b = Builder()
    x = half(np.where((b.normal(64, terms) < 1.3) & flat, 0.1, np.abs(b.normal(64, terms)) / 8))
    model, total = b.model(b("ReduceSum", b.input("x", x.shape), np.int64([1]), name="y")), x.sum(1, keepdims=True)
    statuses = [status_in_a_shader(model, {"x": x}, total * (1 - lost)) for lost in (excused, named)]
    assert statuses == [Status.SOUND, Status.FAULT]


@pytest.mark.parametrize(("flat", "status"), [(True, Status.SOUND), (False, Status.FAULT)])
def test_the_terms_of_an_attention_are_its_values_and_not_its_keys(flat, status):
    b = Builder(opset=23)
    shape = (1, 2, 256, 32)
    same = np.full(shape, 0.125, np.float32)
    v = half(np.where((b.normal(*shape) < 1.3) & flat, 1, 1 + np.abs(b.normal(*shape))))
    feeds = {"q": same, "k": same, "v": v}
    model = b.model(b("Attention", *(b.input(name, shape) for name in feeds), name="y"))
    assert status_in_a_shader(model, feeds, 0.995 * np.broadcast_to(v.mean(2, keepdims=True), shape)) is status


@pytest.mark.parametrize(
    ("times", "status"),
    [(0.8, Status.SOUND), (1.4, Status.SOUND), (0.7, Status.UNJUDGED), (1.6, Status.UNJUDGED), (2.2, Status.FAULT)],
)
def test_a_sum_has_stalled_only_if_that_reproduces_its_error(times, status):
    b = Builder()
    x, w = half(np.abs(b.normal(16, 4096))), half(np.abs(b.normal(4096, 16, scale=1e-3)))
    model, exact = b.model(b("MatMul", b.input("x", x.shape), w, name="y")), np.float64(x) @ w
    assert status_in_a_shader(model, {"x": x}, exact + times * (accumulated(x, w, SHADER) - exact)) is status


# The first results of these seeded products, by their number of rows, from WebGPU 0.4.0 on an H200.
ON_AN_H200 = {
    8: [2.504, 2.523, 2.543, 2.504, 2.494, 2.488, 2.48, 2.47],
    128: [2.465, 2.393, 2.424, 2.467, 2.422, 2.406, 2.465, 2.479],
}


@pytest.mark.parametrize("rows", ON_AN_H200)
@pytest.mark.parametrize(("times", "status"), [(1, Status.SOUND), (0.95, Status.SOUND), (0.88, Status.UNJUDGED)])
def test_a_sum_that_stalled_on_an_h200_must_be_reproduced_closely(rows, times, status):
    b = Builder()
    x, w = half(np.abs(b.normal(rows, 4096)))[:1], half(np.abs(b.normal(4096, rows, scale=1e-3)))[:, :8]
    model, exact = b.model(b("MatMul", b.input("x", x.shape), w, name="y")), np.float64(x) @ w
    assert status_in_a_shader(model, {"x": x}, exact + times * (half(ON_AN_H200[rows]) - exact)) is status


@pytest.mark.parametrize(("times", "status"), [(1, Status.SOUND), (0.7, Status.UNJUDGED)])
def test_a_convolution_on_an_h200_is_unrolled_over_eight_terms(times, status):
    """The first results of a seeded one with 250 channels, from the same GPU."""
    recorded = half([14.055, 14.24, 14.83, 14.52, 14.63, 14.43, 14.16, 14.24])
    b = Builder()
    x, w = np.abs(b.normal(1, 250, 32, 32))[..., :3, :10], np.abs(b.normal(16, 250, 3, 3, scale=1e-2))[:1]
    x, w = half(x), half(w)
    exact = np.array([np.sum(np.float64(x[..., at : at + 3]) * w) for at in range(8)]).reshape(1, 1, 1, 8)
    model = b.model(b("Conv", b.input("x", x.shape), w, name="y"))
    assert status_in_a_shader(model, {"x": x}, exact + times * (recorded - exact)) is status


@pytest.mark.parametrize(("spike", "status"), [(0, Status.SOUND), (20, Status.FAULT)])
def test_an_attention_over_silence_errs_both_ways_and_hides_no_lone_element(spike, status):
    """Each column's terms are nearly equal, so all are rounded up, or all down. Few of the elements are drawn."""
    b = Builder()
    weights = half((1 + b.normal(512, 1500, scale=0.05)) / 1500 + 0.5 * np.eye(1, 1500))
    values = half(b.normal(1, 64) + b.normal(1500, 64, scale=0.02))
    model, added = (
        b.model(b("MatMul", b.input("x", weights.shape), values, name="y")),
        accumulated(weights, values, SHADER),
    )
    added[300, 7] *= 1 + spike
    assert status_in_a_shader(model, {"x": weights}, added) is status


def test_a_sum_that_stalled_in_another_order_leaves_the_verdict_open():
    b = Builder()
    x, w = half(np.abs(b.normal(16, 8192))), half(np.abs(b.normal(8192, 16, scale=1e-3)))
    halves = half(sum(map(accumulated, np.split(x, 2, 1), np.split(w, 2), [SHADER] * 2)))

    def in_two_threads(path):
        return lambda feed: {"y_out": halves}

    model = b.model(b("MatMul", b.input("x", x.shape), w, name="y"))
    report = compare(model, {"x": x}, candidate=in_two_threads, precision="fp16")
    assert (report.verdict, report.unjudged) == ("inconclusive", ["y"]) and "--precision fp32" in " ".join(
        str(report).split()
    )


def test_a_sum_that_would_have_overflowed_excuses_no_finite_result():
    b = Builder()
    x, w = half(np.abs(b.normal(16, 4096)) * 100), half(np.repeat([[1.0], [-0.75]], 2048, axis=0))
    model = b.model(b("MatMul", b.input("x", x.shape), w, name="y"))
    assert status_in_a_shader(model, {"x": x}, np.float64(x) @ w / 2) is Status.FAULT


def test_terms_of_mixed_signs_do_not_stall():
    b = Builder()
    x, w = half(b.normal(64, 4096)), half(b.normal(4096, 64, scale=1 / 64))
    model, added = b.model(b("MatMul", b.input("x", x.shape), w, name="y")), accumulated(x, w, SHADER)
    assert [status_in_a_shader(model, {"x": x}, added * each) for each in (1, 0.98)] == [Status.SOUND, Status.FAULT]


@pytest.mark.parametrize(("terms", "status"), [(65536, Status.SOUND), (65000, Status.FAULT)])
def test_a_mean_is_zero_by_overflow_only_if_its_count_is_past_the_range(terms, status):
    b = Builder()
    x = half(b.normal(4, terms, scale=0.1, mean=0.3))
    model = b.model(b("ReduceMean", b.input("x", x.shape), np.int64([1]), name="y"))
    assert status_in_a_shader(model, {"x": x}, np.zeros((4, 1))) is status


@pytest.mark.parametrize(
    ("op", "size", "status"),
    [
        ("Cosh", 11.5, Status.SOUND),
        ("Cosh", 11, Status.FAULT),
        ("Asinh", 260, Status.SOUND),
        ("Asinh", 250, Status.FAULT),
        ("Tan", 1.5703, Status.SOUND),
        ("Tan", -4.711, Status.SOUND),
        ("Tan", 1.568, Status.FAULT),
    ],
)
def test_a_curve_overflows_where_its_formula_does(op, size, status):
    b = Builder()
    x = half(np.r_[size, b.normal(255)])
    result = np.r_[np.inf, {"Cosh": np.cosh, "Asinh": np.arcsinh, "Tan": np.tan}[op](x[1:])]
    assert status_in_a_shader(b.model(b(op, b.input("x", x.shape), name="y")), {"x": x}, result) is status


@pytest.mark.parametrize(("factor", "status"), [(1, Status.SOUND), (0.5, Status.FAULT)])
def test_a_count_past_the_range_excuses_no_mean_but_zero(factor, status):
    b = Builder()
    x = half(b.normal(4, 65536, scale=0.1, mean=0.3))
    model = b.model(b("ReduceMean", b.input("x", x.shape), np.int64([1]), name="y"))
    assert status_in_a_shader(model, {"x": x}, factor * np.float64(x).mean(1, keepdims=True)) is status


@pytest.mark.parametrize(
    ("side", "status"), [({"may_be_shader": True}, Status.SOUND), ({}, Status.FAULT)], ids=["unknown", "no shader"]
)
@pytest.mark.parametrize("op", ["GlobalAveragePool", "Cosh"])
def test_only_what_may_be_a_shader_overflows_as_its_formulas_do(op, side, status):
    b = Builder()
    x = half(b.normal(1, 4, 65536, scale=0.1, mean=0.3))
    x[0, 0, 0] = 11.5
    result = np.where(x == 11.5, np.inf, np.cosh(x)) if op == "Cosh" else np.zeros((1, 4, 1))
    model = b.model(b(op, b.input("x", x.shape), name="y"))
    assert (
        judged(model, {"x": x}, {"y_out": half(result)}, formats=["fp16"], **side).judgements["y_out"].status is status
    )


ANGLES = {"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan}


@pytest.mark.parametrize("op", ANGLES)
@pytest.mark.parametrize(
    ("error", "shader", "status"), [(2e-4, True, Status.SOUND), (2e-4, False, Status.FAULT), (4e-3, True, Status.FAULT)]
)
def test_only_a_shader_may_approximate_an_angle_and_only_so_far(op, error, shader, status):
    b = Builder()
    x = np.tanh(b.normal(64, 64))
    result = np.float32(ANGLES[op](x) * (1 + error))
    model = b.model(b(op, b.input("x", x.shape), name="y"))
    assert judged(model, {"x": x}, {"y_out": result}, shader=shader).judgements["y_out"].status is status


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tan"])
@pytest.mark.parametrize(("factor", "status"), [(1.04, Status.SOUND), (1.1, Status.FAULT), (-1, Status.FAULT)])
def test_an_absolute_bound_does_not_excuse_the_loss_of_small_results(op, factor, status):
    b = Builder()
    x = b.normal(64, 64, scale=1e-4, mean=np.pi / 2 if op == "Cos" else 0)
    model, result = b.model(b(op, b.input("x", x.shape), name="y")), np.float32(ANGLES[op](x) * factor)
    assert judged(model, {"x": x}, {"y_out": result}, shader=True).judgements["y_out"].status is status


@pytest.mark.parametrize(("steps", "status"), [(1, Status.SOUND), (2, Status.FAULT)])
def test_a_subnormal_result_of_a_polynomial_may_be_one_step_off(steps, status):
    b = Builder(opset=20)
    x = half(b.normal(64, 64, scale=1e-6))
    model = b.model(b("Gelu", b.input("x", x.shape), name="y"))
    assert status_in_a_shader(model, {"x": x}, x / 2 + steps * FP16_STEP * np.sign(b.normal(64, 64))) is status
