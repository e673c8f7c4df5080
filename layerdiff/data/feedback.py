"""Running samples in turn, where each may be fed from the outputs of the one before."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Tuple

import numpy as np

from layerdiff.data.dtypes import converted, is_foreign
from layerdiff.data.store import Store

Feed = Mapping[str, Any]
Results = Iterable[Tuple[str, Any]]


@dataclass(frozen=True)
class Greedy:
    """The likeliest token at the last position of `logits` is the next `ids`, or without a cache is appended."""

    logits: str
    ids: str
    appends: bool


@dataclass(frozen=True)
class Feedback:
    """The samples are sequences of `steps` each. After a sequence's first, the `state` inputs take these outputs."""

    steps: int
    state: Mapping[str, str]
    greedy: Greedy | None = None


class Carrier:
    """One side's state, from step to step. Ask it for each feed in turn, and pass that step's results through it."""

    def __init__(self, feedback: Feedback) -> None:
        self._feedback = feedback
        self._carried: dict[str, Any] = {}
        self._last: Feed = {}

    def feed(self, number: int, planned: Feed) -> Feed:
        if number % self._feedback.steps == 0:
            self._carried = {}
        carried = {name: converted(value, planned[name].dtype) for name, value in self._carried.items()}
        self._last = {**planned, **carried}
        return self._last

    def passing(self, results: Results) -> Iterator[tuple[str, Any]]:
        greedy = self._feedback.greedy
        for name, value in results:
            # A merged decoder returns nothing for the cache that stays as it is. Runners reuse their buffers.
            for each in (each for each, output in self._feedback.state.items() if output == name and value.size):
                self._carried[each] = np.array(value)
            if greedy and name == greedy.logits:
                logits = last_position(value)
                tokens = (converted(logits, np.float32) if is_foreign(logits.dtype) else logits).argmax(-1)[:, None]
                self._carried[greedy.ids] = np.hstack([self._last[greedy.ids], tokens]) if greedy.appends else tokens
            yield name, value


def last_position(logits: Any) -> Any:
    """A row for each prompt of the batch. Some exports return only that."""
    return logits[:, -1] if logits.ndim == 3 else logits


def run_samples(infer: Callable[[Feed], Results], samples: Store, target: Path, feedback: Feedback | None) -> Store:
    if feedback is None:
        return Store.write(target, (infer(samples.sample(number)) for number in range(len(samples))))
    carrier = Carrier(feedback)
    feeds = (carrier.feed(number, samples.sample(number)) for number in range(len(samples)))
    return Store.write(target, (carrier.passing(infer(feed)) for feed in feeds))


def feeds_of(planned: Store, results: Store, feedback: Feedback) -> Iterator[Feed]:
    """What was really fed in the run that gave these results."""
    carrier = Carrier(feedback)
    for number in range(len(planned)):
        yield carrier.feed(number, planned.sample(number))
        for _ in carrier.passing(results.sample(number).items()):
            pass
