"""What a report says of each layer beside its errors: its cost, its peak, and whether it is harmless."""

import math

import numpy as np
import pytest

from benchmarks import quantizers
from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.commands.run import run
from layerdiff.core.options import Options
from layerdiff.core.report import Layer
from layerdiff.diagnosis import costs
from layerdiff.diagnosis.bisect.inside import borne_out
from layerdiff.diagnosis.rules import ranges
from layerdiff.session.opening import open_session
from tests.support import changed, encoder, parsed, relative, small

FP16 = {"candidate": "emulate", "precision": "fp16"}
X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float16).astype(np.float32)


def by_node(report):
    return {row.node: row for row in report.layers}


def test_equal_own_errors_cost_what_reaches_the_output():
    text = (
        "(float[64,64] x) => (float[64,64] y) {loud = Sin(x) quiet = Cos(x) less = Mul(quiet, k) y = Add(loud, less)}"
    )
    rows = by_node(compare(parsed(text, k=np.float32(2**-6)), {"x": X}, **FP16))
    right = np.sin(np.float64(X)) + np.cos(np.float64(X)) / 64
    by_hand = relative(np.float16(np.sin(X)) + np.cos(np.float64(X)) / 64, right)
    assert rows["quiet_node"].own_error == pytest.approx(rows["loud_node"].own_error, rel=0.3)
    assert rows["loud_node"].cost == pytest.approx(by_hand, rel=0.02) and not rows["loud_node"].cost_estimated
    assert rows["quiet_node"].cost == pytest.approx(by_hand / 64, rel=0.3)


def test_in_a_deep_model_the_costs_add_up_and_the_mask_has_none():
    report = compare(*encoder(), **FP16)
    assert math.hypot(*(row.cost or 0 for row in report.layers)) == pytest.approx(report.worst.error, rel=0.2)
    assert {row.cost_estimated for row in report.layers if row.cost} == {True, False}
    masks = [row for row in report.layers if row.harmless == "mask"]
    assert [row.node for row in masks] == ["/Mul", *(f"/encoder/layer.{at}/attention/Add" for at in range(4))]
    assert all(row.rel_l2 > 0.9 and not row.cost for row in masks)


def test_a_fault_has_its_findings_cost_and_lends_none_to_its_neighbours():
    model, feeds = encoder()
    wrong = "/encoder/layer.1/act/Tanh"
    report = compare(model, feeds, candidate_model=changed(model, wrong, "Softsign"), **FP16)
    assert by_node(report)[wrong].cost == report.findings[0].cost > 0.03
    assert by_node(report)[wrong].format_limit is None  # nothing shows what it ran in
    assert max(row.cost or 0 for row in report.layers if row.node != wrong) < 2e-3
    assert {row.harmless for row in report.layers} == {None, "mask"}  # no error below it is said to fade


@pytest.mark.parametrize(("width", "is_weighed"), [(3, True), (31, False)])
def test_a_model_of_few_bytes_and_many_products_is_not_weighed(width, is_weighed, monkeypatch):
    monkeypatch.setattr(costs, "_WORK", 8 << 20)
    b = Builder()
    blurred = b("Conv", b.input("x", [1, 8, 32, 32]), b.normal(8, 8, width, width, scale=0.05), pads=[width // 2] * 4)
    report = compare(b.model(b("Tanh", blurred)), {"x": b.normal(1, 8, 32, 32)}, **FP16)
    assert report.verdict == "rounding" and any(row.cost for row in report.layers) == is_weighed


def test_fp32_rounding_is_not_weighed():
    assert {row.cost for row in compare(*small(), candidate="ort").layers} == {None}


@pytest.mark.parametrize(("ending", "label"), [("Softmax", "mask"), ("Identity", None)])
def test_a_huge_value_is_harmless_only_if_it_reaches_no_output(ending, label):
    text = f"(float[64,64] x) => (float[64,64] y) {{m = Mul(x, k) s = Add(x, m) y = {ending}(s)}}"
    x = np.where(X > 1, X, 0)
    report = compare(parsed(text, k=np.float32(-1e30)), {"x": x}, **FP16)
    assert by_node(report)["m_node"].harmless == label and (report.verdict == "rounding") == bool(label)


@pytest.mark.parametrize(("last", "label"), [("Add(x, m)", "near-zero"), ("Identity(m)", None)])
def test_a_mean_near_zero_is_harmless_unless_it_is_the_result(last, label):
    text = f"(float[64,64] x) => (float[64,?] y) {{t = Mul(x, k) m = ReduceMean(t, axis) y = {last}}}"
    x = np.float32(X - X.mean(1, keepdims=True) * 0.999)
    report = compare(parsed(text, k=np.float32(1.37), axis=[1]), {"x": x}, **FP16)
    assert by_node(report)["m_node"].rel_l2 > 0.05 and by_node(report)["m_node"].harmless == label


@pytest.mark.parametrize("scale", [1000.0, 10.0])
def test_a_peak_is_the_true_one_also_where_it_overflowed(scale):
    model = parsed("(float[64,64] x) => (float[64,64] y) {square = Mul(x, x) y = Sqrt(square)}")
    row = by_node(compare(model, {"x": scale * X}, **FP16))["square_node"]
    assert row.peak == pytest.approx(np.abs(scale * X).max() ** 2, rel=2e-3) and row.format_limit == 65504
    assert bool(row.new_inf) == (row.peak > row.format_limit) == (scale > 100)


def test_a_relu_that_a_quantizer_took_over_is_compared_after_that():
    b = Builder()
    x = b("Relu", b.conv(b.input("x", [1, 3, 8, 8]), 3, 8, name="conv"), name="relu")
    model, samples = b.model(b.conv(x, 8, 4)), [{"x": b.normal(1, 3, 8, 8)}]
    report = compare(model, samples, candidate="ort", candidate_model=quantizers.quantized(model, samples))
    rows = by_node(report)
    assert "relu" not in rows and rows["conv"].rel_l2 is None
    assert 1e-3 < rows["relu_out_DequantizeLinear"].rel_l2 < 0.05 > max(row.rel_l2 or 0 for row in report.layers)
    assert rows[report.quantizers[0].node].cost == report.quantizers[0].cost


@pytest.mark.parametrize(
    ("tensors", "wrong_output", "kept", "departed"),
    [
        ({"first": "right", "act": "right"}, None, ["first", "act"], None),
        ({"first": "transposed", "act": "right"}, None, ["act"], None),
        ({"first": "scaled", "act": "right"}, None, ["act"], None),
        ({"first": "scaled", "act": "right"}, "last_out", ["act"], None),
        ({"first": "right", "act": "scaled"}, "last_out", ["first", "act"], "act"),
        ({"first": "transposed", "act": "scaled"}, "last_out", ["act"], "act"),
    ],
)
def test_an_engines_tensor_is_shown_only_if_its_values_bear_its_name_out(tensors, wrong_output, kept, departed):
    model, forms = small()[0], {"right": np.copy, "transposed": np.transpose, "scaled": lambda x: 2 * x}
    options = Options(candidate="ort", candidate_model=changed(model, "last", "Add") if wrong_output else None)
    with open_session(model, {"x": X[:16, :16]}, options) as session:
        evidence = run(session)[1]
        right = evidence.reference.seen.trace
        store = session.store({f"{name}_out": forms[how](right.get(f"{name}_out")) for name, how in tensors.items()})
        rows = [Layer(x[:-4], "", x, **evidence.compare(x, store, right).figures()) for x in store.names]
        found, first = borne_out(evidence, store, rows, wrong_output)
    assert [row.node for row in found] == kept and (first and first.node) == departed


@pytest.mark.parametrize(("weight", "is_harmless"), [(0.1, False), (1e-4, True)])
def test_an_overflow_that_costs_too_little_for_a_finding_is_not_called_harmless(weight, is_harmless):
    """The quotient is 1, and 0 once the square has overflowed. The rounding beside it costs the outputs more."""
    text = """(float[64,64] x) => (float[64,64] y) {big = Mul(x, k) square = Mul(big, big) root = Sqrt(square)
        one = Div(big, root) less = Mul(one, w) up = Add(x, far) down = Sub(up, far) y = Add(down, less)}"""
    model = parsed(text, k=np.float32(80), w=np.float32(weight), far=np.float32(40))
    report = compare(model, {"x": X}, **FP16)
    assert report.verdict == "rounding" and bool(by_node(report)["square_node"].harmless) == is_harmless
    assert [note.startswith("Harmless") for note in report.notes] == [is_harmless]


@pytest.mark.parametrize(("last", "label"), [("Identity(down)", None), ("Add(less, x)", "fades")])
def test_an_error_that_a_loose_limit_accepts_is_not_said_to_fade(last, label):
    text = f"""(float[64,64] x) => (float[64,64] y) {{
        up = Add(x, far) down = Sub(up, far) less = Mul(down, k) y = {last}}}"""
    report = compare(parsed(text, far=np.float32(300), k=np.float32(0.01)), {"x": X}, max_error=0.5, **FP16)
    rows = by_node(report)
    assert report.verdict == "rounding" and rows["down_node"].rel_l2 > 0.05 and rows["y_node"].harmless is None
    assert (rows["down_node"].harmless is None) == (label is None)
    assert rows["less_node"].harmless == (label or "unused")


@pytest.mark.parametrize(("meant", "verdict"), [(-1e-4, "diverged"), (-1e3, "inconclusive")])
def test_below_a_mask_neither_nan_nor_an_unweighed_overflow_is_harmless(monkeypatch, meant, verdict):
    """The scores are so low, by a fault or as meant, that the mask's Add overflows everywhere. The softmax is NaN."""
    monkeypatch.setattr(ranges, "MOST_WEIGHED_LOSSES", 1)  # as in a model with more layers than are weighed
    text = """(float[64,64] x, float[64,64] hidden) => (float[64,64] y) {
        mask = Mul(hidden, k) size = Abs(x) scores = Mul(size, w) masked = Add(scores, mask) y = Softmax(masked)}"""
    model, run_as = (parsed(text, k=np.float32(-1e30), w=np.float32(w)) for w in (meant, -1e3))
    feeds = {"x": np.full_like(X, 5), "hidden": np.ones_like(X)}
    report = compare(model, feeds, candidate_model=run_as, **FP16)
    rows = by_node(report)
    assert report.verdict == verdict and rows["mask_node"].harmless == "mask"
    assert rows["y_node"].new_nan and rows["y_node"].harmless is None
    assert verdict == "diverged" or rows["masked_node"].harmless is None
