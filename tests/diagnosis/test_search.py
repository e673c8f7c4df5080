"""The searches, on predicates alone."""

import math

from hypothesis import given
from hypothesis import strategies as st

from layerdiff.diagnosis.search import first_failing, shrink


@given(st.integers(0, 5000), st.sets(st.integers(0, 5000), max_size=6))
def test_the_first_failure_is_found_in_logarithmic_questions(count, failing):
    asked = []

    def any_fails(window):
        asked.append(window)
        return any(index in window for index in failing)

    assert first_failing(count, any_fails) == min((index for index in failing if index < count), default=None)
    assert len(asked) == len(set(asked)) <= 2 * math.log2(count + 1) + 2
    assert all(len(window) <= (count + 1) // 2 for window in asked)


def shrunk(count, holds):
    asked = []
    steps = [list(range(count)), *shrink(range(count), lambda items: asked.append(tuple(items)) or holds(set(items)))]
    assert all(holds(set(step)) for step in steps) and len(asked) == len(set(asked))
    return steps[-1], len(asked)


@given(st.sets(st.integers(0, 299), min_size=1, max_size=6))
def test_shrinking_keeps_just_what_is_needed(needed):
    assert shrunk(300, needed.issubset)[0] == sorted(needed)


@given(st.integers(0, 1990), st.integers(1, 9))
def test_neighbours_among_2000_cost_few_questions(start, length):
    assert shrunk(2000, set(range(start, start + length)).issubset)[1] <= 24 + length


def test_either_of_two_causes_is_enough():
    assert shrunk(50, lambda items: {3, 4} <= items or 40 in items)[0] in ([3, 4], [40])
