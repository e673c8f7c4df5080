"""The steps of a bisection, and what only it finds."""

from layerdiff.core.errors import Failure, RunFailure
from layerdiff.core.text import count, figure, listing, quoted
from layerdiff.diagnosis.bisect import confirm, hidden, inside, layers, passes, reference, refusal
from layerdiff.diagnosis.bisect.narrowing import Stopped
from layerdiff.diagnosis.bisect.reproducer import NothingToReproduce
from layerdiff.diagnosis.facts import PassCure
from layerdiff.wording.phrases import joined
from layerdiff.wording.say import Words, explain, say


def code_of(cure: PassCure) -> list[str]:
    return [cure.passes_code, cure.lower_level_code] if cure.passes else [cure.lower_level_code]


def advice_for(cure: PassCure) -> str:
    if not cure.passes:
        return f"Set `{cure.lower_level_code}`."
    return f"Switch off {listing(cure.passes)}: `{cure.passes_code}`. Or set `{cure.lower_level_code}`."


@say.register
def _stopped(fact: Stopped) -> str:
    how = "Interrupted." if fact.budget is None else f"Stopped at --max-builds {fact.budget}."
    return f"{how} This is the best result so far."


@say.register
def _reference_in_turn(_: reference.ReferenceInTurn) -> str:
    return "The reference has a fault, so the next steps run it against unoptimized ONNX Runtime."


@say.register
def _window(fact: layers.Window) -> str:
    failures = {"outside the tolerance": fact.outside, "faulty": fact.faulty}
    found = ", ".join(f"{number} {how}" for how, number in failures.items() if number)
    found += ", none faulty" if fact.outside and not fact.faulty else ""
    return f"Tensors {fact.tensors.start + 1} to {fact.tensors.stop} of {fact.total}: {found or 'all pass'}."


@say.register
def _nothing_so_far(fact: layers.NothingSoFar) -> str:
    return f"No fault in the first {count(fact.tensors, 'tensor')}; the rest were not looked at."


@say.register
def _confirmation_failed(_: confirm.ConfirmationFailed) -> str:
    return "The build that was to confirm this failed."


@say.register
def _alone(fact: confirm.FirstDivergenceAlone) -> str:
    if fact.repeats:
        return f"With only {fact.node} marked, its inputs are within the tolerance, and its output is not."
    return f"With only {fact.node} marked, this does not repeat: it depends on what else is marked."


@say.register
def _repeats(fact: confirm.FaultRepeats) -> str:
    return f"A second build shows the same fault at {fact.node}."


@say.register
def _unoptimized(fact: passes.FailsUnoptimized) -> str:
    return f"It fails with {fact.runtime}'s optimizations off too, so the provider itself is at fault."


@say.register
def _level(fact: passes.LowestFailingLevel) -> str:
    return f"The lowest optimization level that fails is {fact.level}."


@say.register
def _right_without(fact: passes.RightWithout) -> str:
    return f"With {listing(fact.passes)} off, it is right."


@say.register
def _no_cure(_: hidden.MarkingDoesNotCure) -> str:
    return "Marking every tensor at once does not cure the fault, so no region can be named."


@say.register
def _second_build(fact: hidden.SecondBuild) -> str:
    result = "fails too" if fact.fails else "is right, so the region is less sure"
    return f"A second build of the unmarked model {result}."


@say.register
def _probed(fact: hidden.Probed) -> str:
    return f'With {fact.probes} tensors marked it still fails, first at "{fact.tensor}".'


@say.register
def _needs_unobserved(fact: hidden.NeedsUnobserved) -> str:
    return f"It needs {count(fact.tensors, 'tensor')} unobserved, and still fails with all others marked."


@say.register
def _region(fact: hidden.RegionFound) -> str:
    return f"An optimization is wrong in {quoted(fact.nodes)}."


@say.register
def _not_shown(_: inside.InsideNotShown) -> str:
    return "The engine did not build with its unfused tensors exposed."


@say.register
def _inside(fact: inside.Inside) -> str:
    return joined(
        f"Inside the unmarked engine, {count(fact.tensors, 'tensor')} can be named for certain: "
        f'the largest relative error is {figure(fact.worst.rel_l2)}, at "{fact.worst.node}".',
        f'It first goes wrong at or before "{fact.departed.node}".' if fact.departed else None,
    )


def _fails_on(failure: RunFailure) -> str:
    return "The candidate crashes on" if failure.kind is Failure.CRASHED else "The candidate refuses"


@explain.register
def _refusal(finding: refusal.Refusal) -> Words:
    failure, nodes = finding.failure, finding.nodes
    message = joined(
        f"{_fails_on(failure)} {count(len(nodes), 'node')} that the reference runs: {quoted(nodes, 10)}.",
        f"It says: {failure.words.splitlines()[0]}" if failure.words else None,
    )
    return Words(message, "Rewrite those nodes with other operators, or try another version of the runtime.")


@say.register
def _refuses(fact: refusal.Refuses) -> str:
    return f"{_fails_on(fact.failure)} {quoted(fact.nodes)}."


@say.register
def _fail_alone(fact: refusal.FailAlone) -> str:
    return f"Of {count(fact.total, 'node')}, {fact.nodes} fail the same way on their own."


@say.register
def _nothing_to_reproduce(_: NothingToReproduce) -> str:
    return "There is no finding, so no reproducer was written."
