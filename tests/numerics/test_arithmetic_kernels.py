"""Curves, reductions, norms and products: their values, and how closely the judge holds a runtime to them."""

import importlib.util

import numpy as np
import pytest
from numpy import float32, int64

from layerdiff.judge.judgement import Event
from layerdiff.numerics.ops.base import Unsupported
from tests.judge.support import half
from tests.numerics.support import Use, assert_tells_apart, conforms, node_cases, normal

X, IMAGE = normal(70, 300), normal(2, 4, 50, 53)
CURVES = ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Celu", "ThresholdedRelu"]
REDUCTIONS = ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd"]
# Not LpPool and MaxPool, whose cases take ONNX many seconds to make.
OTHERS = "Swish Log1p Expm1 GlobalLpPool GlobalMaxPool Hardmax Col2Im LpNormalization LayerNormalization"
MODULES = {"ReduceLogSum": "reduce_log_sum", "ReduceLogSumExp": "reduce_log_sum_exp"}


@pytest.mark.parametrize("op", [*CURVES, *REDUCTIONS, *OTHERS.split(), "Einsum", "ConvTranspose", "DeformConv"])
def test_conformance(op):
    module = MODULES.get(op, op.lower())
    if not importlib.util.find_spec(f"{node_cases.__name__}.{module}"):
        pytest.skip(f"this release of ONNX has no cases for {op}")
    assert conforms(op, module) == []


@pytest.mark.parametrize("op", CURVES)
def test_a_curve(op):
    x = np.tanh(2 * X) if op in ("Asin", "Acos", "Atanh") else 1 + X**2 if op == "Acosh" else 2 * X
    use = Use(op, x)
    assert_tells_apart(use, use.by_runtime() * float32(1.00002))


def test_log1p_keeps_small_results():
    use = Use("Log1p", X / float32(1e5), opset=29)
    np.testing.assert_allclose(use.exact(), use.operands[0], rtol=1e-4)
    assert np.median(use.computed().spread() / np.abs(use.exact())) < 3


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("axes", [[0], [1], []])
def test_a_reduction(op, axes):
    x = {"ReduceLogSum": np.abs(X), "ReduceProd": 1 + X / 100}.get(op, 3 * X)
    use = Use(op, x, int64(axes), keepdims=0)
    assert_tells_apart(use, use.by_runtime() * float32(1.0001 if axes else 1.004))


@pytest.mark.parametrize(("op", "result"), [("ReduceL2", np.inf), ("ReduceSumSquare", np.inf), ("LpNormalization", 0)])
def test_a_sum_of_squares_that_leaves_fp16_is_an_overflow(op, result):
    x = half(X * np.where(np.arange(70) < 5, 30, 1)[:, None])
    use = Use(op, x) if op == "LpNormalization" else Use(op, x, int64([1]))
    y = half(use.exact())
    y[:5] = result
    assert use.judgement(y, formats=["fp16"]).event is Event.OVERFLOW
    y[5] = result
    assert use.is_fault(y, formats=["fp16"])


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pooling(p):
    use = Use("LpPool", IMAGE, p=p, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])
    assert_tells_apart(use, use.by_runtime() * float32(1.00002))


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(p):
    use = Use("LpNormalization", np.vstack([X, 0 * X[:1]]), p=p)
    assert_tells_apart(use, use.by_runtime() * float32(1.00005))


@pytest.mark.parametrize("offset", [0, 30])
def test_a_layer_norms_mean_and_inverse_deviation(offset):
    use = Use("LayerNormalization", X + offset, normal(300), outputs=3)
    for name, result in zip(use.names, use.all_by_runtime(), strict=True):
        assert use.is_sound(result, name) and use.is_fault(result * float32(1.002), name)


def test_hardmax_before_opset_13_takes_all_later_axes():
    use = Use("Hardmax", IMAGE, opset=11, axis=2)
    assert_tells_apart(use, Use("Hardmax", IMAGE, axis=2).by_runtime())


def test_columns_to_an_image():
    use = Use(
        "Col2Im", normal(2, 12, 20), int64([7, 7]), int64([3, 2]), strides=[2, 1], dilations=[1, 2], pads=[1, 0] * 2
    )
    assert_tells_apart(use, use.by_runtime() * float32(1.00002))


@pytest.mark.parametrize(
    ("equation", "operands"),
    [
        ("ij->i", [X]),
        ("ii", [X[:, :70]]),
        ("ij,jk,kl", [np.abs(X), np.abs(X.T), normal(70, 9)]),
        ("...i,ij,...j->...", [X, normal(300, 300), X[::-1]]),
        ("ab,bc,cd,de->ae", [X, X.T, X, normal(300, 5)]),
    ],
)
def test_einsum(equation, operands):
    use = Use("Einsum", *operands, equation=equation)
    assert_tells_apart(use, use.by_runtime() * float32(1.001))


@pytest.mark.parametrize(
    "padding", [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [100, 106]}]
)
def test_a_transposed_convolution_works_out_its_padding(padding):
    use = Use("ConvTranspose", IMAGE, normal(4, 3, 3, 5), strides=[2, 2], **padding)
    other = "SAME_LOWER" if padding.get("auto_pad") == "SAME_UPPER" else "SAME_UPPER"
    assert_tells_apart(use, use.but(auto_pad=other).by_runtime())


def test_a_deformable_convolution_with_whole_offsets_is_a_shifted_one():
    w, bias, window = normal(6, 2, 3, 3), normal(6), {"group": 2, "strides": [2, 1], "dilations": [1, 2]}
    plain = Use("Conv", IMAGE, w, bias, pads=[0, 2, 2, 0], **window)
    offsets = np.tile(float32([1, -1]), 18)[:, None, None] * np.ones((2, 1, 25, 51), float32)
    use = Use("DeformConv", IMAGE, w, offsets, bias, pads=[1] * 4, offset_group=2, **window)
    assert use.is_sound(plain.by_runtime())
    assert use.but(IMAGE, w, offsets + float32(1e-3), bias).is_fault(plain.by_runtime())


def test_dropout_keeps_everything_unless_it_trains():
    use = Use("Dropout", X, float32(0.5), np.array(False), outputs=2)
    y, mask = use.computed().values
    assert np.array_equal(y, X) and mask.all() and mask.shape == X.shape
    with pytest.raises(Unsupported):
        use.but(X, float32(0.5), np.array(True)).exact()
