"""The choices that were made for the user."""

from layerdiff.backends.select import Lack, Substitute
from layerdiff.session.samples import RandomInputs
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
    return (
        f"{_LACKS[fact.lack]}, so the candidate is an emulation on the CPU. "
        "It shows what rounding costs, not TensorRT's faults."
    )


@say.register
def random_inputs(fact: RandomInputs) -> str:
    return f"The inputs are random (seed {fact.seed}). Real ones often err more: give them as --inputs."
