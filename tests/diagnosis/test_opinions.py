"""Who may speak for a node. A runtime that agrees with itself has proved nothing, and a convention is no fault."""

import numpy as np
import pytest

from benchmarks.diagnosis import every_tensor
from layerdiff import compare
from layerdiff.numerics.ops import KERNELS
from layerdiff.numerics.ops.base import Call, Convention
from tests.support import findings, parsed

X = np.random.default_rng(0).standard_normal((1, 2, 10, 10), np.float32)
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
POOL = "p = AveragePool<{}>(a)".format(", ".join(f"{key}={value}" for key, value in WINDOW.items()))


def pooling():
    return parsed(f"(float[1,2,10,10] x) => (float[1,2,?,?] y) {{a = Abs(x) {POOL} y = Neg(p)}}", 19)


def overhang_counted(factor=1.0, **kept):
    call = Call("AveragePool", [np.float64(abs(X))], WINDOW, 19, 1, frozenset([Convention.POOL_COUNTS_OVERHANG]))
    p = np.float32(KERNELS["AveragePool"](call).values[0])
    p[..., -1, :] *= factor
    tensors = {"a": abs(X), "p": p, "y": -p}
    np.savez("saved.npz", **{name: x for name, x in tensors.items() if kept.get(name, True)})
    return "saved.npz"


def test_a_convention_that_both_sides_follow_is_not_mentioned():
    for sides in ({"candidate": "ort"}, dict.fromkeys(("candidate", "reference"), overhang_counted())):
        report = compare(pooling(), {"x": X}, **sides)
        assert report.exit_code == 0 and "overhang" not in str(report)


@pytest.mark.parametrize("kept", [{}, {"a": False, "p": False}], ids=["marked", "outputs only"])
def test_conventions_are_named_when_the_sides_differ(kept):
    report = compare(pooling(), {"x": X}, candidate=overhang_counted(**kept))
    assert findings(report) == [("convention", ["p_node"])]
    assert "The candidate counts the overhang" in report.findings[0].message and "PyTorch" in report.findings[0].message


def test_the_reference_may_follow_the_other_convention():
    report = compare(pooling(), {"x": X}, candidate="ort", reference=overhang_counted())
    assert findings(report) == [("convention", ["p_node"])] and report.findings[0].side == "reference"


def test_what_is_neither_convention_is_a_fault():
    assert findings(compare(pooling(), {"x": X}, candidate=overhang_counted(1.01))) == [("fault", ["p_node"])]


@pytest.mark.parametrize(("most", "cause"), [(127, "overflow"), (100, "fault")])
def test_a_cast_out_of_range_may_saturate(most, cause):
    model, x = parsed("(float[8] x) => (int8[8] y) {y = Cast<to=3>(x)}"), np.float32([1, 2, 300, 4, -200, 110, 7, 8])
    np.savez("saved.npz", y=np.clip(x, -128, most).astype(np.int8))
    assert findings(compare(model, {"x": x}, candidate="saved.npz")) == [(cause, ["y_node"])]


def test_a_kernel_bug_on_both_sides_is_a_fault_at_any_size():
    """`onnx.reference` is too slow to be asked about this one, which leaves the suspect as the only other voice."""
    window = 'kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"'
    model = parsed(f"(float[1,300,100] x) => (float[1,300,?] y) {{y = AveragePool<{window}>(x)}}", 19)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 300, 100), np.float32)}
    if every_tensor(model, feeds)["y"].shape == (1, 300, 100):
        pytest.skip("this ONNX Runtime has the right shape")
    assert findings(compare(model, feeds, candidate="ort")) == [("fault", ["y_node"])]


def test_an_operator_is_verified_by_its_definition():
    model = parsed("(float[4,8,40,40] x) => (float[4,8,40,40] y) {y = MeanVarianceNormalization(x)}")
    report = compare(model, candidate="ort")
    assert (report.verdict, report.unverified) == ("match", []) and report.layers[0].own_error > 0


def test_what_only_the_runtime_can_evaluate_is_unverified():
    model = parsed("(float[4,4] x) => (float[4,4] y) {a = Tanh(x) y = com.microsoft.Inverse(a)}")
    model.opset_import.add(domain="com.microsoft", version=1)
    feeds = {"x": X[0, 0, :4, :4]}
    report = compare(model, feeds, candidate="ort")
    assert (report.verdict, report.unverified, report.unjudged) == ("match", ["y_node"], [])


@pytest.mark.parametrize(("off", "found"), [(0, []), (1e-4, [("fault", ["y_node"])])])
def test_a_loss_that_cancels_inside_its_definition_is_rounding(off, found):
    model = parsed('(float[3,2] x) => (float[3] y) {y = SoftmaxCrossEntropyLoss<reduction="none">(x, c)}', c=[0, 0, 0])
    feeds = {"x": np.float32([[17, 0], [18, 0], [19, 1]])}
    np.savez("saved.npz", y=every_tensor(model, feeds)["y"] + np.float32(off))
    assert findings(compare(model, feeds, candidate="saved.npz", precision="fp32")) == found


def test_any_result_of_a_cast_out_of_range_is_an_overflow():
    model, x = parsed("(float[5] x) => (int8[5] y) {y = Cast<to=3>(x)}"), np.float32([1, 2, 300, 4, -200])
    np.savez("saved.npz", y=np.int8([1, 2, 0, 4, 0]))
    [finding] = compare(model, {"x": x}, candidate="saved.npz").findings
    assert finding.cause == "overflow" and "undefined" in finding.message


def test_a_node_is_weighed_with_all_its_results():
    text = (
        "(float[4,10] x) => (float[4,3] y) {a = Neg(x) v, i = TopK<largest=%d>(a, k) y = GatherElements<axis=1>(x, i)}"
    )
    right, wrong = (parsed(text % largest, k=[3]) for largest in (1, 0))
    [finding] = compare(right, {"x": X[0, 0, :4]}, candidate="ort", candidate_model=wrong).findings
    assert finding.as_if == "largest=0" and finding.share == pytest.approx(1)


def test_it_is_said_which_operators_stay_in_fp32():
    for op, precision, told in (("Trilu", "fp16", True), ("Trilu", "tf32", False), ("FastGelu", "fp16", False)):
        model = parsed(f"(float[4,4] x) => (float[4,4] y) {{a = Tanh(x) y = com.microsoft.{op}(a)}}")
        model.opset_import.add(domain="com.microsoft", version=1)
        assert (f"({op}) stayed in FP32" in str(compare(model, candidate="emulate", precision=precision))) == told


def test_a_wrong_comparison_of_text_is_a_fault():
    model = parsed("(string[2] x, string[2] z) => (bool[2] y) {y = Equal(x, z)}", 19)
    np.savez("saved.npz", y=np.array([False, True]))
    feeds = {"x": np.array(["a", "b"]), "z": np.array(["a", "c"])}
    assert findings(compare(model, feeds, candidate="saved.npz")) == [("fault", ["y_node"])]


def test_no_other_values_are_tried_for_an_input_that_sets_a_size():
    model = parsed(
        "(float n) => (float[?] y) {r = Range(zero, n, one) y = Sin(r)}", zero=np.float32(0), one=np.float32(1)
    )
    np.savez("saved.npz", y=np.sin(np.arange(255 * 4, dtype=np.float32)))
    assert "input" not in [each.cause for each in compare(model, {"n": np.float32(4)}, candidate="saved.npz").findings]
