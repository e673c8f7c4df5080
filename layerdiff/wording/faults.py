"""Wrong results, what to do about them, and inputs that may be to blame instead."""

from layerdiff.core.text import apart, capitalized, command, count, figure, listing, quoted, relative
from layerdiff.core.vocabulary import Check, Role
from layerdiff.diagnosis.rules import remedies
from layerdiff.diagnosis.rules.faults import Artifacts, DeadFault, Deviation, EmulationUnexplained, WrongResult
from layerdiff.diagnosis.rules.inputs import OtherInputs
from layerdiff.diagnosis.why import Within
from layerdiff.judge.as_if.search import AsIf
from layerdiff.wording import as_if
from layerdiff.wording.phrases import OR_OTHER_INPUTS, because, cost, joined, same_cause_in, stretch_of
from layerdiff.wording.places import place_of
from layerdiff.wording.say import Words, explain, say

_UNSHIPPED = "It is wrong again when it runs alone, but on these inputs the unmarked model's outputs do not show it."
_REPRODUCE = "layerdiff bisect --repro repro"
_BUG_REPORT = f"`{_REPRODUCE}` writes a bug report."
_SHAPES: dict[Check | None, str] = {
    Check.SCALE: "The error follows the result, as a wrong factor's does.",
    Check.OFFSET: "The error leans one way, as an offset does.",
    Check.TERM: "The error follows one term of its sum.",
}


@explain.register
def _wrong_result(fault: WrongResult) -> Words:
    sentences = ["The reference is the one that is wrong here."] if fault.side is Role.REFERENCE else []
    if isinstance(fault.symptom, Deviation):
        sentences += _deviation(stretch_of(fault.stretch), fault.symptom, is_explained=fault.as_if is not None)
    else:
        sentences.append(f'{stretch_of(fault.stretch)} is wrong: "{fault.tensor}" {because(fault.symptom)}.')
    if fault.handed_to:
        sentences.append(f"It ran in the {fault.handed_to} provider, and not in the one that was named.")
    if fault.within and fault.within.seen:
        sentences.append(_within(fault.within))
    if isinstance(fault.as_if, AsIf):
        sentences.append(as_if.sentence("that result", fault.as_if))
    sentences += [same_cause_in(fault.also_in), _UNSHIPPED if fault.unshipped else cost(fault.impact)]
    if fault.moved_by_marking:
        sentences.append(
            f"Marking moved the outputs by {figure(fault.moved_by_marking)}, "
            "so the unmarked model may not have this fault."
        )
    if fault.intermittent:
        sentences.append("A second build, with less marked, did not show it: the fault comes and goes.")
    advice = joined(OR_OTHER_INPUTS if fault.or_other_inputs else None, _advice(fault))
    return Words(joined(*sentences), advice, commands_of(fault.remedy))


def commands_of(remedy: object) -> list[str]:
    """Those that its sentence has."""
    if isinstance(remedy, remedies.MarkNarrower):
        return [_marking(remedy)]
    return [_REPRODUCE] if isinstance(remedy, remedies.RewriteNode) else []


def _marking(fact: remedies.MarkNarrower) -> str:
    return command("layerdiff", "mark", fact.model, "--from", fact.first, "--to", fact.last, "-o", "narrow.onnx")


def _within(within: Within) -> str:
    when = "" if within.iteration is None else f", first in iteration {within.iteration}"
    return f"With its body run alone, the node that is wrong is {within.node}{when}."


def _advice(fault: WrongResult) -> str:
    """What follows from the change, where the runtime is to blame. Another model or reference is simpler to change."""
    remedy = fault.remedy
    if not isinstance(fault.as_if, AsIf) or not isinstance(remedy, remedies.RewriteNode | remedies.MarkNarrower):
        return say(remedy)
    is_recorded = isinstance(remedy, remedies.MarkNarrower) or remedy.recorded
    return joined(
        "Check that the outputs came from this very model." if is_recorded else None,
        as_if.advice(fault.as_if.change),
        say(remedy) if isinstance(remedy, remedies.MarkNarrower) else _BUG_REPORT,
    )


def _deviation(subject: str, deviation: Deviation, *, is_explained: bool) -> list[str]:
    """The error's place and shape are clues to its cause, and not needed once that is known."""
    sentences = [
        f"{subject} does not compute what the model says: on the inputs that it was given, {_size(deviation)}."
    ]
    if deviation.places and not is_explained:
        sentences.append(f"The error lies {listing(map(place_of, deviation.places))}.")
    if deviation.check in _SHAPES and not is_explained:
        sentences.append(_SHAPES[deviation.check])
    if breach := deviation.breach:
        given, right = apart(breach.candidate, breach.reference)
        sentences.append(f"At {breach.index} it gives {given} for {right}.")
    if deviation.same_in_reference:
        sentences.append("The reference gives the same wrong values.")
    return sentences


def _size(deviation: Deviation) -> str:
    if deviation.steps:
        steps = "steps" if deviation.steps > 1.5 else "step"
        return f"it is off by up to {deviation.steps:.3g} quantization {steps}, and not only at near-ties"
    if deviation.differing:
        differing, total = deviation.differing
        return f"{differing:,} of its {total:,} values differ, and no near-tie explains that"
    if deviation.non_finite:
        return "it gives NaN or infinity where its inputs give a number, or the reverse"
    return f"it is off by {relative(deviation.own_error)}, which no rounding explains"


@say.register
def _dead(fact: DeadFault) -> str:
    reach = "it reaches only outputs that --only leaves out" if fact.left_out else "no output depends on it"
    return f"{fact.node} computes a wrong result, but {reach}."


@say.register
def _artifacts(fact: Artifacts) -> str:
    names = [node.name for node in fact.nodes]
    subject = f"{fact.nodes[0]} looks" if len(names) == 1 else f"{count(len(names), 'node')} ({quoted(names, 2)}) look"
    why = "Run alone, the result is right, and the" if fact.right_alone else "The"
    return f"{subject} wrong only while tensors are returned. {why} outputs that ship do not show it."


@say.register
def _emulation_unexplained(fact: EmulationUnexplained) -> str:
    return (
        f"The emulation of {fact.node} errs by more than rounding, so it says nothing about a real runtime there. "
        "Run the model in one: --candidate ort, or trt on a GPU."
    )


@say.register
def _other_inputs(fact: OtherInputs) -> str:
    below = f", and all is right in {count(fact.sound, 'node')} below" if fact.sound else ""
    doubt = (
        f'Every node that reads the input "{fact.input}" is wrong{below}, so the inputs probably differ from those '
        f"that the {fact.side}'s outputs were made from. Give those as --inputs. If they are the same, "
        f"the fault is in {quoted(fact.nodes)}."
    )
    return joined(doubt, say(fact.narrowing) if fact.narrowing else None)


@say.register
def _another_reference(_: remedies.ChooseAnotherReference) -> str:
    return "Choose another --reference, or another version of it."


@say.register
def _operator(fact: remedies.RestoreOperator) -> str:
    return f"In {fact.model} it is a {fact.op}. Undo that change."


@say.register
def _attributes(fact: remedies.RestoreAttributes) -> str:
    return f"In {fact.model} it has another {listing(fact.attributes)}. Undo that change."


@say.register
def _weights(fact: remedies.RestoreWeights) -> str:
    return f"{fact.model} holds other values for {quoted(fact.weights)}. Restore them."


@say.register
def _compare(fact: remedies.CompareModels) -> str:
    return f"Compare this place in {fact.model} with {fact.original}."


@say.register
def _mark_narrower(fact: remedies.MarkNarrower) -> str:
    return f"To narrow it down, run again with `{_marking(fact)}`."


@say.register
def _rewrite(fact: remedies.RewriteNode) -> str:
    advice = f"rewrite the node with other operators, or try another version of the runtime. {_BUG_REPORT}"
    return f"Check that the outputs came from this very model. Then {advice}" if fact.recorded else capitalized(advice)
