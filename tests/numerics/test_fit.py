"""The size and the shape of an error against an allowance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerdiff.core.text import apart
from layerdiff.numerics.fit import Allowance, fit
from layerdiff.numerics.formats import BF16, FP16, half_step, round_to
from layerdiff.numerics.peers import among_peers

RANDOM = np.random.default_rng(0)
EXACT, TERM, NOISE = RANDOM.standard_normal((3, 64, 64))
ONES = np.ones_like(EXACT)


@given(st.integers(0, 1000), st.integers(1, 5000), st.integers(1, 50), st.sampled_from([FP16, BF16]))
def test_rounding_fits_however_few_or_repeated_the_values_are(seed, distinct, repeats, fmt):
    exact = np.repeat(np.random.default_rng(seed).uniform(0.01, 9, distinct), repeats).astype(np.float32).astype(float)
    error = round_to(exact, fmt) - exact
    assert fit(error, Allowance(fmt.unit * exact), exact).holds
    assert (np.abs(error) <= half_step(exact, fmt)).all()


@pytest.mark.parametrize(("check", "direction"), [("scale", np.sign(EXACT)), ("offset", ONES), ("term", np.sign(TERM))])
def test_an_error_that_is_small_enough_must_also_be_centred(check, direction):
    allowance = Allowance(10 * ONES, drift=ONES)
    leaning, scattered = (fit(3 * NOISE + shift, allowance, EXACT, [TERM]) for shift in (direction, 0.3 * direction))
    assert (leaning.holds, leaning.check, scattered.holds) == (False, check, True)


def test_the_element_that_is_named_is_furthest_past_its_own_allowance():
    allowance, error = ONES.copy(), 0.1 * NOISE
    allowance[3, 5], error[3, 5], error[0, 0] = 1e-3, 0.01, 2
    result = fit(error, Allowance(allowance), EXACT)
    assert (result.holds, result.check, result.at) == (False, "element", 3 * 64 + 5)
    assert fit(error, Allowance(allowance, exempt=0.02 * ONES), EXACT).holds


def test_boxes_say_nothing_about_scores():
    values = np.concatenate([RANDOM.uniform(100, 640, 400), RANDOM.uniform(0.1, 1, 4000), np.zeros(100)])
    typical, largest = among_peers(np.where(values > 1, 0.3, np.where(values > 0, 1e-4, 0)), values)
    assert typical[:400] == pytest.approx(0.3) and largest[400:].max() == 1e-4 and typical[-1] == pytest.approx(1e-4)


@given(st.floats(-1e9, 1e9), st.floats(1e-15, 1))
def test_two_numbers_are_written_so_that_they_differ(value, share):
    one, other = apart(value, value * (1 + share))
    assert (one != other) == (value != value * (1 + share))
