"""The outputs' part of a screen: their errors, the worst, the metrics, and tolerances to copy."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from layerdiff.core.report import Difference, Metric, Output, Report, Tolerance, Worst
from layerdiff.core.text import count, figure, listing, relative, sample_names, samples_or_steps
from layerdiff.core.vocabulary import Cause
from layerdiff.views.nodes import largest_difference
from layerdiff.views.room import Room
from layerdiff.views.screen import Screen
from layerdiff.wording import metrics as words
from layerdiff.wording.phrases import output_or_part

MARGIN = "The margin is at least 4. NumPy adds atol and rtol, which is looser:"


def flags(tolerance: Tolerance | None) -> str:
    return "-" if tolerance is None else f"--atol {tolerance.atol:g} --rtol {tolerance.rtol:g}"


def steps_of(report: Report) -> int | None:
    return report.generation.steps if report.generation else None


def size_of(report: Report) -> str:
    return samples_or_steps(report.samples, steps_of(report))


def show(screen: Screen, report: Report, room: Room) -> None:
    ranked = by_importance(report)
    shown = ranked if room.everything else [row for row in ranked if not row.state][: room.outputs] or ranked[:1]
    _table(screen, shown, room)
    _left_out(screen, ranked[len(shown) :])
    is_told_by_step = report.generation is not None and room.extras < Room.extras
    for sentence in [*([] if is_told_by_step else worst_sentence(report)), *sentences(report, shown)]:
        screen.paragraph(sentence, indent=2)
    requirements(screen, report.metrics, bool(report.generation), room.outputs)
    _checks(screen, shown, room, is_only_output=len(ranked) == 1)
    if report.emulated and room.extras >= Room.extras:
        costs = ", ".join(f"{figure(cost)} in {name.upper()}" for name, cost in report.emulated.items())
        screen.paragraph(f"Rounding to nearest, emulated on the CPU, costs {costs}.", indent=2)
    if report.stages:
        stages = ", ".join(f"{name} {figure(cost)}" for name, cost in report.stages.items())
        screen.paragraph(f"Lost in each stage: {stages}.", indent=2)
    screen.line()


def by_importance(report: Report) -> list[Output]:
    """Results before a cache. First those that fail, then those that are measured, and then the furthest off."""

    def covered(metrics: Iterable[Metric]) -> set[str]:
        return {name for each in metrics for name in (each.output, *each.output.split(","))}

    failing = covered(each for each in report.metrics if each.holds is False)
    measured = covered((*report.metrics, *report.other_metrics))
    worst = report.worst.output if report.worst and report.past_limit else None

    def rank(row: Output) -> tuple[bool, bool, bool, bool, float]:
        return row.state, row.name not in failing, row.name != worst, row.name not in measured, -size_of_error(row)

    return sorted(report.outputs, key=rank)


def size_of_error(row: Difference) -> float:
    """To sort by, with NaN as the largest."""
    return math.inf if math.isnan(row.rel_l2 or 0) else row.rel_l2 or 0


def cells(shown: Sequence[Output], most_parts: float) -> Iterator[list[str]]:
    """A row for each output, with its parts below it. Of too many, the furthest off."""
    for output in shown:
        yield [output.name, figure(output.rel_l2), largest_difference(output), flags(output.suggested)]
        ranked = sorted(output.parts, key=lambda part: -size_of_error(part))
        for part in (each for each in output.parts if ranked.index(each) < most_parts):
            name = f"  [{part.index}] {part.name}" if part.index else f"  {part.name}"
            yield [name, figure(part.rel_l2), largest_difference(part), flags(part.suggested)]


def _table(screen: Screen, shown: Sequence[Output], room: Room) -> None:
    columns = 4 if any(row.suggested for row in shown) else 3
    rows = cells(shown, max(room.outputs // 2, 2) // len(shown))
    heads = ["  output", "rel. error", "largest diff", "suggested"]
    screen.table(heads[:columns], [([f"  {name}", *rest][:columns], "") for name, *rest in rows])


def _left_out(screen: Screen, rows: Sequence[Output]) -> None:
    results, state = [row for row in rows if not row.state], [row for row in rows if row.state]
    if results:
        screen.paragraph(f"… {count(len(results), 'more output')}, {_at_worst(results)} (--all)", indent=2, quiet=True)
    if state:
        what = f"the state in {count(len(state), 'output')}"
        screen.paragraph(f"… {what}, {_at_worst(state)} (--all)", indent=2, quiet=True)


def _at_worst(rows: Sequence[Output]) -> str:
    worst = max(rows, key=size_of_error)
    return f"up to {figure(worst.rel_l2)} in {worst.name}" if worst.rel_l2 else "all identical"


def worst_sentence(report: Report) -> Iterator[str]:
    """None if there is just one sample, and it has no parts."""
    worst, steps = report.worst, steps_of(report)
    if worst and worst.error and (report.samples > 1 or worst.part):
        past = sample_names(report.past_limit, report.samples, steps, 6)
        if len(report.past_limit) == report.samples:
            past = f"every {'step' if steps else 'sample'}"
        beyond = f" Past the limit: {past}." if report.past_limit and report.samples > 1 else ""
        yield f"Worst: {worst_of(worst, report.samples, steps)}.{beyond}"


def sentences(report: Report, shown: Sequence[Output], *, readings: bool = True) -> Iterator[str]:
    steps = steps_of(report)
    is_decoder = report.generation is not None and report.generation.mean_kl is not None
    by_output = defaultdict(list)
    for metric in report.other_metrics if readings and not is_decoder else ():  # a decoder's have their own block
        by_output[metric.output].append(metric)
    for names, found in by_output.items():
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
    return f"{output_or_part(worst.output, worst.part)}{where}, off by {relative(worst.error)}"


def requirements(screen: Screen, metrics: Sequence[Metric], are_steps: bool, most: int = Room.outputs) -> None:
    """Those that fail come first."""
    ranked = sorted(metrics, key=lambda each: bool(each.holds))
    for metric in ranked[:most]:
        mark, style = ("  ✓", "green") if metric.holds else ("  ✗", "red")
        screen.paragraph(words.outcome_of(metric, are_steps), mark, style, indent=4)
    if len(ranked) > most:
        screen.line(f"  … {count(len(ranked) - most, 'more requirement')} (--json)", "dim")


def numpy_checks(shown: Sequence[Output]) -> list[tuple[str, list[str]]]:
    """A line for each tolerance, with all the outputs that it is for."""
    holders = defaultdict(list)
    for name, index, tolerance in _tolerances(shown):
        arguments = f"candidate{index}, reference{index}, atol={tolerance.atol:g}, rtol={tolerance.rtol:g}"
        holders[f"np.allclose({arguments})"].append(name)
    return list(holders.items())


def _checks(screen: Screen, shown: Sequence[Output], room: Room, *, is_only_output: bool) -> None:
    every = numpy_checks(shown)
    checks = every[: room.checks]
    if checks and room.extras >= Room.extras:
        screen.paragraph(MARGIN, indent=2, quiet=True)
    for check, names in checks:
        comment = f"# for {listing(names, len(names) if room.everything else 3)}"
        if len(line := f"  {check}  {comment}") <= screen.width or room.everything:
            screen.line(line)
            continue
        if not is_only_output:
            screen.line(f"  {comment}", "dim")
        screen.line(f"  {check}")
    if checks and len(every) > len(checks):
        screen.line(f"  … {len(every) - len(checks)} more (--all)", "dim")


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
