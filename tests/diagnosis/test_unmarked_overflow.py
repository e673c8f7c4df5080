"""Saved outputs of a weakly typed FP16 engine: the marked run is FP32, and only the plain one overflows."""

from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from benchmarks.diagnosis import every_tensor
from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.diagnosis.rules.ranges import MOST_WEIGHED_LOSSES
from tests.support import findings


def two_norms(scale=300.0, masked=False):
    b = Builder()
    x = b.input("x", [4, 16])
    first, second = (b.spelled_norm(b.linear(x, 16, 16), 16, name) for name in "ab")
    y = b.linear(b("Add", first, second), 16, 16)
    if masked:
        mask = b("Mul", b("Cast", b("Greater", x, 0.0), to=1), -3e38, name="mask")
        y = b("Softmax", b("Add", y, mask))
    return b.model(y), {"x": b.normal(4, 16, scale=scale)}


def in_fp16(model, feeds, but=()):
    evaluator = ReferenceEvaluator(model)
    values = {**{k: np.clip(x, -65504, 65504) for k, x in evaluator.rt_inits_.items()}, **feeds}
    with np.errstate(all="ignore"):
        for node in evaluator.rt_nodes_:
            [result] = node.run(*(values[name] for name in node.input))
            rounds = result.dtype == np.float32 and not node.onnx_node.name.startswith(but)
            values[node.output[0]] = np.float32(np.float16(result)) if rounds else result
    return values[model.graph.output[0].name]


def judged(model, feeds, plain=None, every=1, **options):
    tensors, output = every_tensor(model, feeds), model.graph.output[0].name
    np.savez("marked.npz", **{**dict(list(tensors.items())[::every]), output: tensors[output]})
    if plain is not None:
        np.savez("plain.npz", **{output: plain})
        options["candidate_plain"] = "plain.npz"
    return compare(model, feeds, candidate="marked.npz", **options)


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {}, {"like_trtexec": "--fp16", "every": 3}])
@pytest.mark.parametrize(("kept", "nodes"), [((), ["a_pow", "b_pow"]), (("a_",), ["b_pow"])])
def test_the_nodes_that_explain_the_plain_run_are_named(kept, nodes, options):
    model, feeds = two_norms()
    report = judged(model, feeds, in_fp16(model, feeds, kept), **options)
    assert findings(report) == [("overflow", [node]) for node in nodes]


def test_of_many_only_those_that_overflowed_are_named():
    b = Builder()
    x = b.input("x", [4, 16])
    model = b.model(b("Sum", *(b.spelled_norm(b.linear(x, 16, 16), 16, name) for name in "abcdef")))
    feeds = {"x": b.normal(4, 16, scale=300)}
    report = judged(model, feeds, in_fp16(model, feeds, ("b_", "c_", "e_")), precision="fp16")
    assert findings(report) == [("overflow", [f"{name}_pow"]) for name in "adf"]


def test_an_overflow_is_tried_on_the_values_that_those_above_it_leave():
    b = Builder()
    x = b.input("x", [4, 16])
    for name in "abc":
        x = b("Sub", x, b("Mul", b.spelled_norm(b.linear(x, 16, 16), 16, name), 200.0))
    model, feeds = b.model(x), {"x": b.normal(4, 16, scale=150)}
    report = judged(model, feeds, in_fp16(model, feeds, ("b_",)), precision="fp16")
    assert findings(report) == [("overflow", ["a_pow"]), ("overflow", ["c_pow"])]


def test_a_peak_that_an_earlier_overflow_takes_away_is_only_a_note():
    b = Builder()
    loud = b("Mul", b.spelled_norm(b.linear(b.input("x", [4, 16]), 16, 16), 16, "a"), 200.0)
    model, feeds = b.model(b.spelled_norm(loud, 16, "b")), {"x": b.normal(4, 16, scale=900)}
    report = judged(model, feeds, in_fp16(model, feeds), precision="fp16")
    assert findings(report) == [("overflow", ["a_pow"])] and any('"b_pow"' in note for note in report.notes)


def test_a_rough_fit_does_not_choose_among_them():
    model, feeds = two_norms()
    report = judged(model, feeds, 1.1 * in_fp16(model, feeds, ("a_",)), precision="fp16")
    assert findings(report) == [("overflow", ["a_pow", "b_pow"])] and "cannot be told" in report.findings[0].message


def test_nan_in_the_plain_run_is_explained_too():
    b = Builder()
    grown = b("Exp", b.input("x", [4, 16]), name="exp")
    model, feeds = b.model(b("Div", grown, b("ReduceSum", grown, np.int64([1])))), {"x": b.normal(4, 16, scale=8)}
    assert findings(judged(model, feeds, in_fp16(model, feeds), precision="fp16")) == [("overflow", ["exp"])]


def test_without_the_plain_run_it_is_open_unless_nothing_passes_the_range():
    report = judged(*two_norms(), precision="fp16")
    assert report.verdict == "inconclusive" and '"a_pow"' in report.summary and "--candidate-plain" in report.summary
    assert judged(*two_norms(scale=30), precision="fp16").exit_code == judged(*two_norms()).exit_code == 0


def test_an_engine_that_kept_them_in_fp32_is_sound():
    model, feeds = two_norms()
    report = judged(model, feeds, in_fp16(model, feeds, ("a_", "b_")), precision="fp16")
    assert report.exit_code == 0 and any("another build need not" in note for note in report.notes)


def test_another_fault_is_not_blamed_on_large_values():
    model, feeds = two_norms()
    report = judged(model, feeds, 1.5 * in_fp16(model, feeds, ("a_", "b_")), precision="fp16")
    assert findings(report) == [("optimization", [])] and any("rule it out" in note for note in report.notes)
    assert "It may be a fusion" in report.findings[0].message


def test_a_mask_is_no_overflow():
    model, feeds = two_norms(scale=1, masked=True)
    feeds["x"][0] = 1  # a row that is masked whole, which infinities would turn into NaN
    assert judged(model, feeds, precision="fp16").exit_code == 0


def test_an_allowed_overflow_hides_neither_the_next_nor_a_fault():
    model, feeds = two_norms()
    plain, options = in_fp16(model, feeds, ("a_",)), {"precision": "fp16", "allow": ["b_pow"]}
    assert judged(model, feeds, plain, **options).exit_code == 0
    assert judged(model, feeds, 1.03 * plain, **options).exit_code != 0
    assert findings(judged(model, feeds, in_fp16(model, feeds), **options)) == [("overflow", ["a_pow"])]


@pytest.mark.parametrize(("scale", "verdict"), [(300, "inconclusive"), (30, "match")])
def test_many_harmless_peaks_do_not_hide_a_later_one(scale, verdict):
    b = Builder()
    x = b.input("x", [4, 16])
    signs = [b("Tanh", b("Mul", x, 5000.0 + each)) for each in range(MOST_WEIGHED_LOSSES)]
    model = b.model(b("Sum", *signs, b("Mul", b.spelled_norm(x, 16, "a"), 30.0)))
    report = judged(model, {"x": b.normal(4, 16, scale=scale)}, precision="fp16")
    assert report.verdict == verdict and ('"a_pow"' in report.summary) == (scale == 300)


@pytest.mark.parametrize(("large", "is_open"), [(20, True), (1, False)])
def test_a_small_cost_in_one_sample_does_not_hide_a_large_one_in_the_next(large, is_open):
    b = Builder()
    model = b.model(b.spelled_norm(b.input("x", [4, 16]), 16, "a"))
    samples = [{"x": np.tile(np.float32([1, -1]), (4, 8))} for _ in range(2)]
    samples[0]["x"][:1] *= 300
    samples[1]["x"] *= 15 * large
    Path("marked").mkdir()
    for number, feeds in enumerate(samples):
        np.savez(f"marked/{number}.npz", **every_tensor(model, feeds))
    report = compare(model, samples, candidate="marked", precision="fp16", max_error=0.8)
    assert (report.verdict == "inconclusive") == is_open and '"a_pow"' in " ".join([report.summary, *report.notes])


@pytest.mark.parametrize(("scale", "is_named"), [(300, True), (30, False)])
def test_a_peak_that_cannot_be_weighed_is_not_called_harmless(scale, is_named):
    model, feeds = two_norms(scale)
    np.savez("marked.npz", **every_tensor(model, feeds))
    model.graph.node[-1].domain, model.graph.node[-1].op_type = "vendor", "Plugin"
    model.opset_import.add(domain="vendor", version=1)
    report = compare(model, feeds, candidate="marked.npz", reference="marked.npz", precision="fp16")
    assert (report.verdict == "inconclusive") == ('"a_pow"' in report.summary) == is_named
