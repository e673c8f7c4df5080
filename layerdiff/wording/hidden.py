"""Faults that marking hides."""

from layerdiff.core.text import count, figure, quoted, relative
from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.rules.hidden import HiddenFault, MarkingMovedOutputs, OnlyMarkedRun, Repeats, UnjudgedDrift
from layerdiff.wording.phrases import because, joined
from layerdiff.wording.say import Words, explain, say

_BISECT = "layerdiff bisect"


@explain.register
def _hidden(fault: HiddenFault) -> Words:
    marked = "" if fault.marked_error is None else f" ({figure(fault.marked_error)} at the output)"
    message = joined(
        "This is the reference's fault." if fault.side is Role.REFERENCE else None,
        f"Every node is right while its tensors are returned{marked}, but the unmarked model is off by "
        f'{relative(fault.plain_error)} at "{fault.tensor}", more than its arithmetic can cause.',
        "It may be a fusion that marking breaks, or an FP16 overflow that marking cures: see the note."
        if fault.may_be_overflow
        else "A fusion or another optimization is at fault, and marking breaks it.",
        f"It comes and goes: {_repeats(fault.repeats)}." if fault.repeats else None,
        f"It lies in {count(len(fault.nodes), 'node')}: {quoted(fault.nodes, 10)}." if fault.nodes else None,
    )
    return Words(message, _advice(fault), [_BISECT] if fault.live and not fault.workaround else [])


def _repeats(repeats: Repeats) -> str:
    if not repeats.racing:
        return f"a second build is off by only {figure(repeats.most)}"
    return (
        f"one engine, run {repeats.runs} times on one input, is off by {figure(repeats.least)} "
        f"to {figure(repeats.most)}, so a kernel races"
    )


def _advice(fault: HiddenFault) -> str:
    if workaround := fault.workaround:
        return joined(
            f"Returning {quoted(fault.cured_by_marking)} as an output cures it (was {figure(workaround.error)}).",
            f"{workaround.path} is that model." if workaround.path else None,
        )
    if not fault.live:
        return (
            "Mark fewer tensors, with --from and --to of `layerdiff mark`, to find where, "
            "or run `layerdiff bisect` on the device."
        )
    return joined(
        "Test each engine many times, under the load that it will see." if fault.repeats else None,
        f"`{_BISECT}` finds the region{' and the passes' if fault.has_passes else ''}.",
    )


@say.register
def _only_marked(_: OnlyMarkedRun) -> str:
    return (
        "Only the marked run was saved, and marking can hide a fault in a fusion. "
        "Give the unmarked model's outputs as --candidate-plain."
    )


@say.register
def _drift(fact: UnjudgedDrift) -> str:
    return (
        f'Unmarked, "{fact.output}" is off by {relative(fact.plain_error)}; marked, by {figure(fact.marked_error)}. '
        "Whether rounding can do that is not known: a node on the way could not be judged, "
        f"because {because(fact.reason)}."
    )


@say.register
def _moved(fact: MarkingMovedOutputs) -> str:
    return (
        f"Marking moved the outputs by {figure(fact.distance)}, as it changes fusions. "
        "The output errors are the unmarked model's."
    )
