"""Statistics, rounding and tolerances against their definitions."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from layerdiff.core.hardware import fast_precisions
from layerdiff.numerics.formats import BF16, FP16, FP32, TF32, round_to, storage
from layerdiff.numerics.order import in_order_of
from layerdiff.numerics.quantize import grid_step
from layerdiff.numerics.stats import Tally, distance
from layerdiff.numerics.tolerance import suggest
from layerdiff.wording.places import whereabouts

VALUES = arrays(np.float32, 24, elements=st.floats(-1e4, 1e4, width=32))
NOISE = np.random.default_rng(0).standard_normal((2, 8, 12, 12)).astype(np.float32)


@given(VALUES, VALUES, st.floats(0, 10), st.floats(0, 1))
def test_a_tally_over_samples_is_numpys_over_the_whole(ours, theirs, atol, rtol):
    figures = Tally(atol, rtol).add(ours[:10], theirs[:10]).add(ours[10:], theirs[10:], 1).figures()
    error = np.abs(np.float64(ours) - theirs)
    assert figures["max_abs"] == error.max() and figures["mean_abs"] == pytest.approx(error.mean())
    assert figures["outside"] == np.mean(error > np.maximum(atol, rtol * np.abs(np.float64(theirs))))
    if theirs.any():
        assert figures["rel_l2"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(np.float64(theirs)))


def test_equal_infinities_are_equal_and_new_ones_are_counted():
    special = np.float32([-np.inf, np.nan, 1, 2])
    assert Tally().add(special, special).rel_l2 == 0
    tally = Tally().add(np.float32([-np.inf, np.nan, np.nan, np.inf]), special)
    assert (tally.new_nan, tally.new_inf, tally.outside, tally.worst.index) == (1, 1, 2, [2])


@pytest.mark.parametrize("value", [200_000, 2**60])
def test_integers_compare_exactly(value):
    assert Tally(10, 10).add(np.array([value + 1]), np.array([value])).outside == 1


@given(arrays(np.float32, 16, elements=st.floats(width=32)))
def test_rounding_is_the_hardwares(values):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(round_to(values, BF16), values.astype(ml_dtypes.bfloat16).astype(np.float32))
    normal = values[(np.abs(values) > FP16.smallest) & (np.abs(values) < FP16.largest)]
    np.testing.assert_array_equal(round_to(normal, TF32), round_to(normal, FP16))
    assert (np.abs(round_to(normal, TF32, "zero")) <= np.abs(normal)).all()


def test_values_tell_their_storage():
    assert [storage(round_to(NOISE, fmt))[:1] for fmt in (FP32, FP16, BF16)] == [[], [FP16], [BF16]]


@given(st.floats(1e-6, 1e-1), st.floats(1e-3, 1e3))
def test_a_suggestion_passes_with_a_margin_and_is_not_loose(noise, scale):
    theirs = NOISE * np.float32(scale)
    tally = Tally().add(theirs * (1 + noise * NOISE[::-1]), theirs)
    tolerance, largest = suggest(tally, FP32), max(tally.peaks)
    assert 4 * largest <= tolerance.atol <= 10 * largest and tolerance.rtol * tally.magnitude <= 10 * largest


def test_where_an_error_lies():
    border, channel = NOISE.copy(), np.zeros_like(NOISE)
    border[..., 1:-1, 1:-1], channel[:, 5] = 0, 1
    assert whereabouts(border) == ["on the border"] and whereabouts(channel) == ["in channel 5"]
    assert whereabouts(NOISE) == []


def test_rows_in_another_order_are_the_same_rows():
    rows = NOISE[0, 0]
    assert np.array_equal(in_order_of(rows[::-1], rows), rows)
    assert distance(in_order_of(rows[:, ::-1], rows), rows) > 0.5


def test_an_int8_grid_is_recognised():
    assert grid_step(np.rint(NOISE * 30) * np.float32(0.037)) == pytest.approx(0.037) and grid_step(NOISE) is None


@pytest.mark.parametrize(
    ("capability", "fast"), [("5.3", ["fp16"]), ("6.1", ["int8"]), ("sm_86", ["tf32", "fp16", "bf16", "int8"])]
)
def test_fast_precisions(capability, fast):
    assert fast_precisions(capability) == fast
