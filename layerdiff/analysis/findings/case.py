"""The conclusions so far, which each later rule can see."""

import math
from dataclasses import dataclass, field

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.replay.unit import Unit
from layerdiff.analysis.weigh import Effect, largest, share
from layerdiff.core.report import Finding
from layerdiff.core.text import count, figure, listing, percent
from layerdiff.numerics.stats import distance


@dataclass
class Case:
    evidence: Evidence
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # reasons not to call it sound
    accounted: set[str] = field(default_factory=set)  # tensors whose error has its explanation
    marking_hurts: bool = False

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        if finding.tensor:
            self.accounted |= self.evidence.model.reach([finding.tensor])

    def observed(self, sample: int) -> dict[str, float]:
        """Each output's error in one sample, as the candidate ships."""
        ours, theirs = final(self.evidence.job.candidate), final(self.evidence.job.reference)
        return {name: distance(ours.get(name, sample), theirs.get(name, sample)) for name in self.evidence.outputs}

    def absent_when_plain(self, effect: Effect, sample: int) -> bool:
        """Whether an error of the marked run is plainly not in the unmarked one."""
        candidate, totals = self.evidence.job.candidate, self.evidence.totals
        if candidate.plain is None or not largest(effect):
            return False
        name = max(effect, key=lambda each: effect[each].rel_l2)
        observed = self.observed(sample).get(name, math.inf)
        return name in totals and observed < min(effect[name].rel_l2, totals[name].rel_l2, 1.0) / 5

    def moved_by_marking(self, effect: Effect, sample: int) -> float | None:
        """How far the marked run's output is from the plain one's, if this effect could be all of that."""
        candidate = self.evidence.job.candidate
        if candidate.plain is None or not 0 < largest(effect) < math.inf:
            return None
        name = max(effect, key=lambda each: effect[each].rel_l2)
        if name not in candidate.plain or name not in candidate.trace:
            return None
        moved = distance(candidate.trace.get(name, sample), candidate.plain.get(name, sample))
        return moved if moved > max(largest(effect) / 2, self.evidence.job.options.max_error) else None

    def weighed(self, finding: Finding, effect: Effect | None) -> Finding:
        """The finding with its share of the outputs' error, in numbers and in words."""
        if effect is None:
            return finding
        finding.share = share(effect, self.observed(finding.sample))
        size = largest(effect)
        if not size:
            finding.message += " On these inputs none of it reaches an output."
        elif math.isinf(size):
            finding.message += " By itself it breaks the outputs."
        elif finding.share > 0.9:
            finding.message += f" It accounts for all of the outputs' error ({figure(size)} by itself)."
        else:
            finding.message += (
                f" By itself it costs the outputs {figure(size)}, {percent(finding.share)} of their error."
            )
        return finding


def subject_of(unit: Unit) -> str:
    """How a sentence names a unit."""
    if len(unit.working) == 1:
        return str(unit.last)
    return f"The stretch of {count(len(unit.working), 'node')} from {unit.working[0]} to {unit.last}"


def quoted(names: list[str], limit: int = 3) -> str:
    return listing((f'"{name}"' for name in names), limit)
