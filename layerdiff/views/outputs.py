"""The outputs' part of a screen: their errors, the worst, the metrics, and tolerances to copy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from layerdiff.core.report import Difference, Metric, Output, Report, Tolerance, Worst
from layerdiff.core.text import count, figure, listing, plural, sample_names, samples_or_steps
from layerdiff.core.vocabulary import Cause
from layerdiff.views.screen import Screen
from layerdiff.wording import metrics as words
from layerdiff.wording.phrases import output_or_part

_ROWS = 8  # in the table, so that a report fits one screen
_CHECKS = 3  # lines of NumPy


def flags(tolerance: Tolerance | None) -> str:
    return "-" if tolerance is None else f"--atol {tolerance.atol:g} --rtol {tolerance.rtol:g}"


def max_abs(row: Difference) -> str:
    return "shape" if row.reference_shape is not None else figure(row.max_abs)


def steps_of(report: Report) -> int | None:
    return report.generation.steps if report.generation else None


def size_of(report: Report) -> str:
    return samples_or_steps(report.samples, steps_of(report))


def show(screen: Screen, report: Report, everything: bool) -> None:
    shown = report.outputs if everything else _chosen(report)
    _table(screen, shown, everything)
    _left_out(screen, [row for row in report.outputs if row not in shown])
    for sentence in sentences(report, shown):
        screen.paragraph(sentence, indent=2)
    requirements(screen, report.metrics, bool(report.generation))
    _checks(screen, shown, everything)
    if report.emulated:
        costs = ", ".join(f"{figure(cost)} in {name.upper()}" for name, cost in report.emulated.items())
        screen.paragraph(f"Rounding to nearest, emulated on the CPU, costs {costs}.", indent=2)
    if report.stages:
        stages = ", ".join(f"{name} {figure(cost)}" for name, cost in report.stages.items())
        screen.paragraph(f"Lost in each stage: {stages}.", indent=2)
    screen.line()


def _chosen(report: Report) -> list[Output]:
    """A cache is no result. Of many results, those that are measured come first, and then the furthest off."""
    results = [row for row in report.outputs if not row.state] or report.outputs
    if len(results) <= _ROWS:
        return results
    measured = {name for each in (*report.metrics, *report.other_metrics) for name in each.output.split(",")}
    worst = report.worst.output if report.worst else None
    return sorted(results, key=lambda row: (row.name != worst, row.name not in measured, -(row.rel_l2 or 0)))[:_ROWS]


def cells(shown: Sequence[Output], most_parts: float) -> Iterator[list[str]]:
    """A row for each output, with its parts below it. Of too many, the furthest off."""
    for output in shown:
        yield [output.name, max_abs(output), figure(output.rel_l2), flags(output.suggested)]
        ranked = sorted(output.parts, key=lambda part: -(part.rel_l2 or 0))
        for part in (each for each in output.parts if ranked.index(each) < most_parts):
            name = f"  [{part.index}] {part.name}" if part.index else f"  {part.name}"
            yield [name, max_abs(part), figure(part.rel_l2), flags(part.suggested)]


def _table(screen: Screen, shown: Sequence[Output], everything: bool) -> None:
    columns = 4 if any(row.suggested for row in shown) else 3
    rows = cells(shown, float("inf") if everything else _ROWS // len(shown) // 2)
    heads = ["  output", "max abs", "rel L2", "suggested"]
    screen.table(heads[:columns], [([f"  {name}", *rest][:columns], "") for name, *rest in rows])


def _left_out(screen: Screen, rows: Sequence[Output]) -> None:
    if state := [row for row in rows if row.state]:
        worst = max(state, key=lambda row: row.rel_l2 or 0)
        furthest = f"{worst.name} is furthest off, by {figure(worst.rel_l2)}" if worst.rel_l2 else "they are identical"
        screen.line(f"  … and the state in {count(len(state), 'output')} (--all): {furthest}", "dim")
    if len(rows) > len(state):
        screen.line(f"  … {len(rows) - len(state)} more (--all)", "dim")


def sentences(report: Report, shown: Sequence[Output]) -> Iterator[str]:
    worst, steps = report.worst, steps_of(report)
    if worst and worst.error and (report.samples > 1 or worst.part):
        past = sample_names(report.past_limit, report.samples, steps, 6)
        if len(report.past_limit) == report.samples:
            past = f"every {'step' if steps else 'sample'}"
        beyond = f" Past the limit: {past}." if report.past_limit and report.samples > 1 else ""
        yield f"Worst: {worst_of(worst, report.samples, steps)}.{beyond}"
    is_decoder = report.generation is not None and report.generation.mean_kl is not None
    readings = defaultdict(list)
    for metric in () if is_decoder else report.other_metrics:  # a decoder's have a block of their own
        readings[metric.output].append(metric)
    for names, found in readings.items():
        if any(row.name in (names, *names.split(",")) for row in shown):
            yield f"{names}: {', '.join(map(words.reading_of, found))}, on {words.basis_of(found[0], bool(steps))}"
    if report.past_limit and report.other_metrics and not report.metrics and _is_only_too_coarse(report):
        names = listing(dict.fromkeys(each.name for each in report.other_metrics), last="or")
        yield f"If {names} is what counts, --require sets a limit on that instead."
    for row in shown:
        if new := [f"{number:,} new {what}" for number, what in ((row.new_nan, "NaN"), (row.new_inf, "Inf")) if number]:
            yield f"{row.name}: {', '.join(new)}"


def _is_only_too_coarse(report: Report) -> bool:
    causes = {finding.cause for finding in report.findings}
    return report.max_error is not None and bool(causes) and causes <= {Cause.AMPLIFIED, Cause.QUANTIZATION}


def worst_of(worst: Worst, samples: int, steps: int | None) -> str:
    where = f" in {sample_names([worst.sample], samples, steps)}" if samples > 1 else ""
    return f"{output_or_part(worst.output, worst.part)}{where}, off by {figure(worst.error)}"


def requirements(screen: Screen, metrics: Sequence[Metric], are_steps: bool) -> None:
    """Those that fail come first."""
    ranked = sorted(metrics, key=lambda each: bool(each.holds))
    for metric in ranked[:_ROWS]:
        mark, style = ("  ✓", "green") if metric.holds else ("  ✗", "red")
        screen.paragraph(words.outcome_of(metric, are_steps), mark, style, indent=4)
    if len(ranked) > _ROWS:
        screen.line(f"  … {len(ranked) - _ROWS} more {plural('requirement', len(ranked) - _ROWS)} (--json)", "dim")


def _checks(screen: Screen, shown: Sequence[Output], everything: bool) -> None:
    """A line for each tolerance, with all the outputs that it is for."""
    holders = defaultdict(list)
    for name, index, tolerance in _tolerances(shown):
        holders[index, tolerance.atol, tolerance.rtol].append(name)
    if holders:
        screen.paragraph("For Polygraphy, with a margin of at least 4. NumPy adds the two, which is looser:", indent=2)
    for (index, atol, rtol), names in list(holders.items())[: None if everything else _CHECKS]:
        check = f"np.allclose(candidate{index}, reference{index}, atol={atol:g}, rtol={rtol:g})"
        screen.line(f"  {check}  # for {listing(names, len(names) if everything else 3)}")


def _tolerances(shown: Sequence[Output]) -> Iterator[tuple[str, str, Tolerance]]:
    """An output's parts take its place, if NumPy can select them all."""
    for output in shown:
        parts = [
            (output.name, f"[{part.index}]", part.suggested) for part in output.parts if part.index and part.suggested
        ]
        if parts and len(parts) == len(output.parts) and len({tolerance.atol for *_, tolerance in parts}) > 1:
            yield from parts
        elif output.suggested:
            yield output.name, "", output.suggested
