"""Which of the errors that look large do not matter, and why. A row is called so only on evidence."""

import math
from collections.abc import Container, Mapping, Sequence

from layerdiff.core.options import Options
from layerdiff.core.report import Layer
from layerdiff.core.vocabulary import Harmless
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.ranges import HarmlessOverflows, LesserOverflows, UnweighedOverflow
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import FP16
from layerdiff.numerics.stats import Tally

_STANDS_OUT = 3  # times the error that comes in, or that the outputs have; one more rounding can double an error
_FAR_SMALLER = 10  # times, than its operands; a mean of a hundred values around zero is
_LOOKS_LARGE = Options.max_error  # the default limit, whichever the user chose


def label_harmless(evidence: Evidence, found: Conclusions, rows: Sequence[Layer], *, passes: bool) -> None:
    """`passes` says that the outputs are sound and within their limit, with nothing allowed."""
    side, by_tensor = evidence.candidate, {row.tensor: row for row in rows}
    blamed = {name for finding in found.findings for name in finding.nodes}
    blamed |= {name for note in found.notes if isinstance(note, LesserOverflows) for name in note.nodes}
    blamed |= {doubt.node.name for doubt in found.doubts if isinstance(doubt, UnweighedOverflow)}
    weighed = {name for note in found.notes if isinstance(note, HarmlessOverflows) for name in note.nodes}
    live, far_above_the_outputs = evidence.session.live(side.model), _STANDS_OUT * _at_the_outputs(evidence)
    for row in (each for each in rows if each.node not in blamed):
        status = side.judgements[row.tensor].status
        operands = [by_tensor[name] for name in side.stretches[row.tensor].sources if name in by_tensor]
        if status is Status.CLEARED:
            row.harmless = Harmless.ARTIFACT
        elif side.node(row.tensor).index not in live:
            row.harmless = Harmless.UNUSED if status is Status.FAULT or _looks_large(row) else None
        elif status is Status.SOUND:
            fades = passes and row.tensor not in evidence.outputs and _is_past(row, far_above_the_outputs)
            row.harmless = _of_sound_row(evidence, row, operands, weighed, fades=fades)


def _looks_large(row: Layer) -> bool:
    return _is_past(row, _LOOKS_LARGE)


def _is_past(row: Layer, error: float) -> bool:
    """NaN is past any."""
    return not (row.rel_l2 or 0) <= error or not (row.own_error or 0) <= error


def _at_the_outputs(evidence: Evidence) -> float:
    """The largest error of a result, marked or not. A loose limit or a requirement can pass a large one."""
    state = evidence.session.scope.state
    results = [name for name in evidence.outputs if name not in state] or list(evidence.outputs)
    tallies = (each[name] for each in (evidence.outputs, evidence.totals) for name in results if name in each)
    return max((tally.rel_l2 for tally in tallies), default=math.inf)


def _of_sound_row(
    evidence: Evidence, row: Layer, operands: Sequence[Layer], weighed: Container[str], *, fades: bool
) -> Harmless | None:
    if row.node in weighed:
        return Harmless.MASK
    is_out_of_range = (row.peak or 0) >= (row.format_limit or FP16.largest) or not _is_finite(evidence.totals, row)
    if _looks_large(row) and is_out_of_range and (fades or _is_only_masked(evidence, row, operands)):
        return Harmless.MASK
    if not fades:
        return None
    stands_out = (row.rel_l2 or 0) > _STANDS_OUT * evidence.incoming(row.tensor) > 0
    if stands_out and (row.outside or _looks_large(row)) and _is_near_zero(row, operands):
        return Harmless.NEAR_ZERO
    return Harmless.FADES if _looks_large(row) else None


def _is_near_zero(row: Layer, operands: Sequence[Layer]) -> bool:
    """On both sides of zero, as a difference or a mean is. A softmax's values are small too, and lose no digits."""
    if row.range is None or not row.range[0] < 0 < row.range[1]:
        return False
    return any(_FAR_SMALLER * (row.peak or 0) < (each.peak or 0) for each in operands)


def _is_only_masked(evidence: Evidence, row: Layer, operands: Sequence[Layer]) -> bool:
    """Whether a mask is all that is out of range here. No mask is NaN."""
    masks = [each for each in operands if each.harmless is Harmless.MASK]
    others = [each for each in operands if each.harmless is not Harmless.MASK]
    return bool(masks) and not row.new_nan and all(_is_finite(evidence.totals, each) for each in others)


def _is_finite(totals: Mapping[str, Tally], row: Layer) -> bool:
    return row.tensor not in totals or totals[row.tensor].finite
