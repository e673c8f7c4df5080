"""Gathers, scatters and running sums."""

import numpy as np
import pytest
from numpy import float32, int64

from layerdiff.numerics.ops.base import Unsupported
from tests.judge.support import half
from tests.numerics.support import Use, assert_tells_apart, conforms, normal

X = normal(6, 40)
INDICES = np.random.default_rng(1).integers(-6, 6, (90, 30))
OPERATORS = "GatherElements GatherND Scatter ScatterElements ScatterND TensorScatter OneHot Compress Mod CumSum Range"


@pytest.mark.parametrize("op", OPERATORS.split())
def test_conformance(op):
    left = conforms(op, "rangeop" if op == "Range" else op.lower())
    assert [name for name in left if not name.endswith("mean_integer")] == []


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
def test_a_scatter_reduces_repeated_indices(op, reduction):
    indices, width = (INDICES, 30) if op == "ScatterElements" else (INDICES[:, :1], 40)
    use = Use(op, X, indices, 1 + normal(90, width) / 4, reduction=reduction)
    assert_tells_apart(use, use.but(reduction="none").by_runtime())


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
def test_without_a_reduction_the_last_update_stays(dtype):
    use = Use("ScatterND", np.zeros(3, dtype), int64([[1], [-2], [2], [2]]), np.array([0, 1, 1, 0], dtype))
    assert use.exact().tolist() == [0, 1, 0]


@pytest.mark.parametrize("index", [6, -7])
@pytest.mark.parametrize("op", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_has_no_result(op, index):
    updates = {"ScatterElements": [X[:1, :1]], "ScatterND": [X[:1]]}.get(op, [])
    with pytest.raises(IndexError):
        Use(op, X, int64([[index]]), *updates).exact()


def test_a_cache_does_not_wrap_unless_it_is_circular():
    use = Use("TensorScatter", np.zeros((1, 3, 1)), np.ones((1, 2, 1)), int64([2]), opset=24)
    assert use.but(mode="circular").exact().ravel().tolist() == [1, 0, 1]
    with pytest.raises(IndexError):
        use.exact()


@pytest.mark.parametrize("storage_order", [0, 1])
def test_pooling_with_indices_takes_the_first_of_equal_values(storage_order):
    x = np.rint(normal(2, 3, 9, 8))
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    use = Use("MaxPool", x, outputs=2, storage_order=storage_order, **window)
    for ours, theirs in zip(use.computed().values, use.all_by_runtime(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("shape", [None, int64([2, 3, 9, 8])])
def test_unpooling(shape):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = Use("MaxPool", normal(2, 3, 8 if shape is None else 9, 8), outputs=2, **window).all_by_runtime()
    use = Use("MaxUnpool", *pooled, *([] if shape is None else [shape]), **window)
    np.testing.assert_array_equal(use.exact(), use.by_runtime())


@pytest.mark.parametrize(
    "terms", [normal(2, 100_000), np.full((1, 100_000), 0.01, float32), np.repeat(normal(1, 400) ** 2 / 99, 300, 1)]
)
def test_a_long_running_sum(terms):
    use = Use("CumSum", terms, int64(1))
    assert_tells_apart(use, use.by_runtime() * float32(1.003))
    assert use.is_sound(float32(use.exact()))


def test_a_running_sum_may_be_held_in_fp16():
    x = np.float16(np.abs(normal(3, 900)))
    use = Use("CumSum", x, int64(-1), reverse=1)
    result = float32(np.cumsum(x[:, ::-1], 1, np.float16)[:, ::-1])
    assert use.is_sound(result) and use.is_fault(half(use.but(exclusive=1).exact()))


@pytest.mark.parametrize(("start", "limit", "step"), [(0, 999.95, 0.1), (5, -5.001, -0.003), (0.5, 40, 1)])
def test_a_range_by_adding_or_by_multiplying(start, limit, step):
    use = Use("Range", *float32([start, limit, step]))
    added = use.by_runtime()
    multiplied = float32(start) + float32(step) * np.arange(len(added), dtype=float32)
    assert use.is_sound(added) and use.is_sound(multiplied) and use.is_fault(multiplied + float32(step))


def test_a_range_whose_length_hangs_on_rounding_is_left_to_others():
    with pytest.raises(Unsupported):
        Use("Range", *float32([0, 7, 0.7])).exact()


def test_a_remainder_may_wrap_only_beside_a_multiple():
    a, b = float32(np.r_[np.arange(1, 50) * 0.1, 10 * normal(50)]), float32(0.1)
    use = Use("Mod", a, b, fmod=1)
    assert_tells_apart(use, np.mod(a, b))
    assert use.judgement(a - np.trunc(a / b) * b).detail == "near-tie"
    assert use.but(float32([6, 7]), float32(3)).is_fault(float32([3, 1]))
