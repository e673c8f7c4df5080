"""The choices that were made for the user."""

from layerdiff.backends.select import Lack, Substitute
from layerdiff.core.text import count, listing, quoted
from layerdiff.session.samples import RandomInputs
from layerdiff.session.session import ComputedByFunction, MatchedByPlace
from layerdiff.session.stand_ins import SameNoise
from layerdiff.wording.say import say

_LACKS = {
    Lack.NOT_INSTALLED: "TensorRT is not installed",
    Lack.NO_GPU: "There is no NVIDIA GPU",
    Lack.BROKEN: "TensorRT cannot be imported",
}


@say.register
def _substitute(fact: Substitute) -> str:
    if not fact.emulated:
        return f"{_LACKS[fact.lack]}, so the candidate is ONNX Runtime with its optimizations."
    if fact.for_fp16_file:
        return (
            f"{_LACKS[fact.lack]}, and ONNX Runtime's CPU would compute this FP16 file in FP32, so the candidate is "
            "an emulation that rounds as a GPU does. It shows what that costs, not a GPU's faults."
        )
    return (
        f"{_LACKS[fact.lack]}, so the candidate is an emulation on the CPU. "
        "It shows what rounding costs, not TensorRT's faults."
    )


@say.register
def _matched_by_place(fact: MatchedByPlace) -> str:
    return (
        f"In {fact.model}, {count(len(fact.names), 'name')} ({quoted(fact.names, 2)}) stood for other tensors, "
        "so its tensors are paired by their places in the graph."
    )


@say.register
def _same_noise(fact: SameNoise) -> str:
    return (
        f"Both sides get the same noise (seed {fact.seed}) for {count(len(fact.nodes), 'random node')} "
        f"({quoted(fact.nodes, 2)}), so the runtimes' own generators are not tested."
    )


@say.register
def _computed_by_function(fact: ComputedByFunction) -> str:
    holders = f" It lies inside {quoted(fact.holders, 2)}, which the candidate did not run." if fact.holders else ""
    return (
        f"The candidate has no {listing(fact.operators)}, so both sides compute that with {listing(fact.files)}. "
        f"This tests the nodes around it, and no plugin.{holders}"
    )


@say.register
def random_inputs(fact: RandomInputs) -> str:
    return f"The inputs are random (seed {fact.seed}). Real ones often err more: give them as --inputs."
