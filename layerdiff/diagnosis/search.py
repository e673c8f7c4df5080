"""Searches that see only a predicate. They know nothing of models, and never ask the same question twice."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")
# A question costs a build, whatever its size, so the windows start near the front and grow fast.
_FIRST_WINDOW = 16
_GROWTH = 8
_RUNS = 12  # a round then costs about as many questions, and a few needed items still leave most runs free
FEW_ITEMS = 2 * _RUNS


def first_failing(count: int, any_fails: Callable[[range], bool]) -> int | None:
    """The first of `count` items that fails, in O(log count) questions about runs of at most half of them.

    Failing need not be monotone: every earlier item is in some run that was found to pass.
    """
    start, size, most = 0, _FIRST_WINDOW, (count + 1) // 2
    while start < count:
        stop = min(start + min(size, most), count)
        if any_fails(range(start, stop)):
            while stop - start > 1:
                middle = (start + stop) // 2
                if any_fails(range(start, middle)):
                    stop = middle
                else:
                    start = middle
            return start
        start, size = stop, size * _GROWTH
    return None


def shrink(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """Ever smaller subsets for which `holds` is true, given that it is for all of `items`. Order is kept.

    The caller keeps the last one, so a search that is cut short still has an answer. For a monotone predicate, no
    single item can be taken from the final subset. Both ends are found by halving; between them the steps
    start small, as what is needed tends to lie together.
    """
    needed: list[int] = []
    rest = list(range(len(items)))
    while rest:
        kept, fails_at, step = 0, len(rest) + 1, 1  # dropping `kept` from the end holds; dropping `fails_at` does not
        while fails_at - kept > 1:
            drop = (kept + fails_at) // 2
            if len(needed) >= 2:  # both ends are known, so the next needed item is likely near
                drop = min(kept + step, drop if fails_at <= len(rest) else len(rest))
            subset = [items[index] for index in sorted(needed + rest[: len(rest) - drop])]
            if subset and holds(subset):
                yield subset
                kept, step = drop, step * 2
            else:
                fails_at = drop
        rest = rest[: len(rest) - kept]
        if rest:
            needed.append(rest.pop())
        if len(needed) == 1:
            rest.reverse()


def in_runs(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """As `shrink`, but many items go only a run at a time, which bounds the number of questions."""
    size = 1 if len(items) <= FEW_ITEMS else math.ceil(len(items) / _RUNS)
    runs = [items[start : start + size] for start in range(0, len(items), size)]
    for kept in shrink(runs, lambda chosen: holds([*chain.from_iterable(chosen)])):
        yield [*chain.from_iterable(kept)]


def thin_out(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """In ever shorter runs, down to single items. It gives up once most are needed, as each would cost a question."""
    while True:
        before = len(items)
        for fewer in in_runs(items, holds):
            items = fewer
            yield fewer
        if before <= FEW_ITEMS or len(items) > before // 2:
            return
