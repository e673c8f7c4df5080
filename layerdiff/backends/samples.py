"""A worker's loop over the samples, which tells the parent where it stands."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path

from layerdiff.data.feedback import Feed, Feedback, Results, run_samples
from layerdiff.data.store import Store
from layerdiff.hosts.worker import announce


def run_announced(infer: Callable[[Feed], Results], samples: Store, target: Path, feedback: Feedback | None) -> None:
    numbers = itertools.count()

    def announced(feed: Feed) -> Results:
        announce(next(numbers))
        return infer(feed)

    run_samples(announced, samples, target, feedback)
    announce(None)
