"""Rounding is told from a fault, and each cause gets its own name."""

import numpy as np
import pytest
from onnx import TensorProto

from benchmarks import diagnosis
from benchmarks.graphs import Builder, convolutional, transformer
from layerdiff import compare
from layerdiff.diagnosis.weigh import Weigher
from tests.support import changed, findings, small

RANDOM = np.random.default_rng


@pytest.mark.parametrize("number", range(16))
def test_each_family_is_quiet_in_each_precision(number):
    assert diagnosis.outcome(diagnosis.trial("emulate", 7, number, False)) == "quiet"


@pytest.mark.parametrize("number", range(16))
def test_a_planted_fault_is_named(number):
    result = diagnosis.trial("emulate", 7, number, True)
    assert diagnosis.outcome(result) in ("right node", *["missed"] * result["below"])


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_the_arithmetic_is_named(precision):
    model, sample = convolutional(3)
    report = compare(model, sample(RANDOM(0)), candidate="emulate", precision=precision, max_error=0.1)
    assert {row.arithmetic for row in report.layers if row.op == "Conv"} == {precision}
    assert report.verdict == "rounding" and report.outputs[0].top1_agreement is not None


def test_all_faults_come_out_in_one_pass_and_their_heirs_are_not_blamed():
    model, sample = transformer(2)
    first, second = [node.name for node in model.graph.node if node.op_type == "Softmax"]
    faulty = changed(changed(model, first, axis=-2), second, "LogSoftmax")
    report = compare(model, sample(RANDOM(0)), candidate="emulate", precision="bf16", candidate_model=faulty)
    assert findings(report) == [("fault", [first]), ("fault", [second])]


def test_own_and_inherited_error_are_apart():
    model, feeds = small()
    report = compare(model, feeds, candidate="ort", candidate_model=changed(model, "act", "Softsign"))
    _, act, last = report.layers
    assert act.own_error == pytest.approx(act.rel_l2, rel=1e-3) and act.inherited_error < 1e-3
    assert last.own_error < 1e-6 and last.inherited_error == pytest.approx(last.rel_l2)
    assert report.findings[0].share == pytest.approx(1, abs=0.01)


def in_fp16(b, output, feeds, **options):
    return compare(b.model(output), feeds, candidate="emulate", precision="fp16", **options)


def test_an_overflow_is_blamed_where_the_range_was_left():
    b = Builder()
    grown = b("Exp", b.input("x", [4, 16]), name="grow")
    report = in_fp16(b, b("Div", grown, b("ReduceSum", grown, [1]), name="nan"), {"x": b.normal(4, 16, mean=11)})
    assert findings(report) == [("overflow", ["grow"])]


def test_an_underflow_that_reaches_an_output():
    b = Builder()
    tiny = b("Mul", b.input("x", [4, 16]), 1e-4, name="shrink")
    y = b("Mul", b("Sqrt", b("Mul", tiny, tiny, name="square")), 1e4)
    assert findings(in_fp16(b, y, {"x": b.normal(4, 16)})) == [("underflow", ["square"])]


@pytest.mark.parametrize(("gain", "found"), [(1e4, [("underflow", ["square"])]), (1e-2, [])])
def test_many_underflows_are_weighed_alone_only_if_they_matter_together(gain, found, monkeypatch):
    b, weighed, own_errors = Builder(), [], Weigher.own_errors

    def watched(weigher, side, names, **more):
        weighed.extend(names)
        return own_errors(weigher, side, names, **more)

    monkeypatch.setattr(Weigher, "own_errors", watched)
    x = b.input("x", [4, 16])
    tiny = b("Mul", x, 1e-4, name="shrink")
    idle = [b("Mul", x, size * 1e-7) for size in range(1, 6)]
    y = b("Sum", x, b("Mul", b("Sqrt", b("Mul", tiny, tiny, name="square")), gain), *idle)
    cancelled = b("Sub", b("Add", x, 500.0), 500.0)  # for the outputs to err by enough to weigh any
    report = compare(b.model(y, cancelled), {"x": b.normal(4, 16)}, candidate="emulate", precision="fp16")
    assert [each for each in findings(report) if each[0] == "underflow"] == found
    assert ("square_out" in weighed) == bool(found)


def test_an_overflow_on_a_dead_branch_is_no_finding():
    b = Builder()
    x = b.input("x", [4, 16])
    b("Exp", b("Mul", x, 100.0))
    assert in_fp16(b, b("Tanh", x), {"x": b.normal(4, 16)}).verdict == "rounding"


def test_cancellation_is_amplified_rounding():
    b = Builder()
    raised = b("Add", b.input("x", [4, 16]), 500.0)
    report = in_fp16(b, b("Tanh", b("Sub", raised, 500.0, name="cancel")), {"x": b.normal(4, 16)})
    assert findings(report) == [("amplified", ["cancel"])]


def test_lengths_through_a_narrow_float_are_a_finding():
    b = Builder()
    length = b("Cast", b.input("length", [3], np.int64), to=TensorProto.FLOAT, name="to_float")
    y = b("Cast", b("Add", length, 2.0), to=TensorProto.INT64)
    assert findings(in_fp16(b, y, {"length": np.array([10, 2051, 4099])})) == [("overflow", ["to_float"])]


@pytest.mark.parametrize("op", ["ArgMax", "Round", "Greater"])
def test_a_flipped_near_tie_is_rounding(op):
    b = Builder()
    x = b("Mul", b.input("x", [64, 8]), 1.0001)
    y = b(op, x, *[0.5] * (op == "Greater"), **({"axis": 1} if op == "ArgMax" else {}))
    report = in_fp16(b, y, {"x": b.normal(64, 8, scale=1e-4, mean=0.5)})
    assert report.outputs[0].outside > 0 and report.verdict == "rounding"


def test_a_name_reused_by_a_converter_is_no_fault():
    def model(folded):
        b = Builder()
        weights = b.normal(16, 16)
        y = b("MatMul", b.input("x", [4, 16]), weights * (3 if folded else 1), name="product")
        return b.model(b("Tanh", y if folded else b("Mul", y, 3.0), name="act"))

    assert compare(model(False), small()[1], candidate="ort", candidate_model=model(True)).verdict == "match"


def test_a_small_memory_marks_in_batches_with_the_same_answer():
    model, sample = transformer(0, size=128, length=256)
    node = next(node.name for node in model.graph.node if node.op_type == "Softmax")
    options = {"candidate": "ort", "candidate_model": changed(model, node, axis=-2)}
    whole, batched = (compare(model, sample(RANDOM(0)), memory=memory, **options) for memory in (None, "64M"))
    assert findings(whole) == findings(batched) == [("fault", [node])]
    assert batched.builds > whole.builds and len(batched.layers) == len(whole.layers)


def test_beside_a_real_fault_one_that_marking_made_is_not_claimed_for_the_engine():
    model, feeds = small()
    shipped = changed(model, "act", "Softsign")
    marked = diagnosis.every_tensor(shipped, feeds)
    np.savez("plain.npz", last_out=marked["last_out"])
    np.savez("marked.npz", **marked | {"last_out": 0.3 * marked["last_out"]})
    report = compare(model, feeds, candidate="marked.npz", candidate_plain="plain.npz")
    assert "may not have this fault" in report.findings[-1].message and report.findings[-1].nodes == ["last"]


def test_a_sum_that_a_gpu_computed_twice_is_no_fault():
    b = Builder()
    x = b.input("x", [64, 64])
    model = b.model(
        b(
            "Transpose",
            b("Add", b("Mul", x, gain := np.float32(0.7)), shift := b.normal(64, 64), name="sum"),
            name="last",
        )
    )
    tensors = diagnosis.every_tensor(model, feeds := {"x": b.normal(64, 64)})
    fused = np.float32(np.float64(feeds["x"]) * gain + shift).T
    for factor, found in ((1, []), (1.0001, [("fault", ["last"])])):
        np.savez("marked.npz", **tensors | {"last_out": fused * np.float32(factor)})
        assert findings(compare(model, feeds, candidate="marked.npz")) == found


@pytest.mark.parametrize("whole", [False, True])
def test_a_tf32_product_with_short_results_is_not_called_narrower(whole):
    b = Builder()
    weights = b.normal(16, 16, scale=9)
    model = b.model(b("MatMul", b.input("x", [16, 16]), np.rint(weights) if whole else weights))
    x = np.full((16, 16), 0.99997) if whole else np.eye(16)
    report = compare(model, {"x": x}, candidate="emulate", precision="tf32")
    assert (report.verdict, report.layers[0].arithmetic) == ("rounding", "tf32")
