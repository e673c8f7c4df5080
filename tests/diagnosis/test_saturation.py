"""Saturation is named only where a saturating sum gives the result. Some tests need a CPU that has it."""

import functools

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.quantization import QuantType

from benchmarks import quantizers
from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.backends.ort.runtime import Cpu
from layerdiff.numerics.ops.saturating import lost_in_matmul
from tests.support import findings


def pair_by_pair(a, b):
    products = a[..., :, None].astype(np.int64) * b
    even = products[:, : len(b) // 2 * 2].reshape(len(a), -1, 2, b.shape[1]).sum(2)
    return np.clip(even, -32768, 32767).sum(1) + products[:, len(b) // 2 * 2 :].sum(1)


@given(st.integers(0, 99), st.integers(2, 9))
def test_what_is_lost_on_arrays(seed, terms):
    random = np.random.default_rng(seed)
    a, b = random.integers(100, 256, (3, terms)), random.integers(-128, 128, (terms, 5))
    assert np.array_equal(a @ b + lost_in_matmul(a, b), pair_by_pair(a, b))
    assert not lost_in_matmul(a, b // 2).any()


def integer_product():
    b = Builder()
    a, weights = b.random.integers(0, 256, (8, 32), np.uint8), b.random.integers(-127, 128, (32, 16), np.int8)
    return b.model(b("MatMulInteger", b.input("a", [8, 32], np.uint8), weights, name="product")), a, weights


@pytest.mark.parametrize("off", [0, 1])
def test_a_recorded_saturating_sum_and_one_that_is_off_by_one(off):
    model, a, weights = integer_product()
    np.savez("out.npz", product_out=np.int32(pair_by_pair(a, weights) + off))
    report = compare(model, {"a": a}, candidate="out.npz", reference="ort:plain")
    assert (("fault", ["product"]) in findings(report), "saturate" in str(report)) == (bool(off), not off)


@functools.cache
def saturates_here():
    model, a, weights = integer_product()
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return not np.array_equal(session.run(None, {"a": a})[0], a.astype(np.int32) @ weights)


def one_product(op):
    """Weights near the ends of their range, on activations that are mostly large."""
    b = Builder(opset=21)
    shape, weights = ([2, 16, 6, 6], (8, 16, 3, 3)) if op == "Conv" else ([8, 32], (32, 32))
    more = {"Conv": {"pads": [1] * 4}, "Gemm": {"transB": 1}}.get(op, {})
    bias = [] if op == "MatMul" else [b.normal(weights[0])]
    y = b(op, b.input("x", shape), np.sign(b.normal(*weights)) * np.float32(0.1), *bias, name="product", **more)
    return b.model(b("Tanh", b("Mul", y, 0.1))), [{"x": np.minimum(b.normal(*shape, mean=3), 3)} for _ in range(2)]


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize(("form", "signed"), [("QDQ", False), ("QDQ", True), ("QOperator", False)])
@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Conv"])
def test_a_real_kernel_saturates_unless_the_range_is_reduced(op, form, signed, reduce_range):
    if not saturates_here():
        pytest.skip("needs x86 without VNNI")
    model, samples = one_product(op)
    kind = QuantType.QInt8 if signed else QuantType.QUInt8
    other = quantizers.quantized(
        model, samples, form, activation_type=kind, per_channel=True, reduce_range=reduce_range
    )
    report = compare(other, samples, candidate="ort")
    assert not {"fault", "optimization"} & {cause for cause, _ in findings(report)}
    assert ('"product' in str(report) and "saturate" in str(report)) == (not reduce_range)


def test_another_difference_between_two_runs_is_not_called_saturation(monkeypatch):
    model, samples = one_product("MatMul")
    other = quantizers.quantized(model, samples, reduce_range=True)

    def other_kernels(self, request):  # as if they rounded otherwise
        outputs = self.run(request)
        moved = (((name, 1.1 * x) for name, x in outputs.sample(at).items()) for at in range(len(outputs)))
        return outputs.write(self.settings.scratch.new("tensors"), moved)

    monkeypatch.setattr(Cpu, "run_without_saturation", other_kernels)
    report = compare(other, samples, candidate="ort")
    assert report.exit_code == 0 and "No saturating sum was seen" in " ".join(report.notes)
    assert "sums saturate" not in " ".join(report.notes)
