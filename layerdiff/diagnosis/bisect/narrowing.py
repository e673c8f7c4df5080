"""A diagnosis while further builds improve it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Diagnosis, Fact
from layerdiff.session.session import BudgetSpent, Session


@dataclass(frozen=True)
class Stopped(Fact):
    """A search ended early: at this many builds, or else on Ctrl-C."""

    budget: int | None


@contextlib.contextmanager
def until_stopped(session: Session, stops: list[Stopped]) -> Iterator[None]:
    """Ends the block without an error if the builds run out or the user interrupts, and adds that to `stops`."""
    try:
        yield
    except BudgetSpent:
        stops.append(Stopped(session.budget))
    except KeyboardInterrupt:
        stops.append(Stopped(None))


class Narrowing:
    """Each search puts its best result here as it goes, so `diagnosis` is fit to report after any build."""

    def __init__(self, evidence: Evidence, diagnosis: Diagnosis) -> None:
        self.evidence, self.session = evidence, evidence.session
        self.diagnosis = diagnosis

    def update(self, **changes: Any) -> None:
        self.diagnosis = dataclasses.replace(self.diagnosis, **changes)

    def step(self, fact: Fact) -> None:
        self.update(steps=(*self.diagnosis.steps, fact))

    def note(self, fact: Fact) -> None:
        self.update(notes=(*self.diagnosis.notes, fact))

    def revise(self, index: int, **changes: Any) -> None:
        """Change the finding at this position."""
        findings = list(self.diagnosis.findings)
        findings[index] = dataclasses.replace(findings[index], **changes)
        self.update(findings=findings)
