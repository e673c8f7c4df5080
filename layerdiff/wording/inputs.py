"""What an application fed in place of the given inputs, and how to put that right."""

import math

from layerdiff.core.text import figure, listing, quoted, relative
from layerdiff.diagnosis.input_guesses import Guess, Misread, Mistake, Step
from layerdiff.diagnosis.rules.misfed import Fed, Misfed
from layerdiff.wording.phrases import joined
from layerdiff.wording.say import Words, explain, say

_IMAGENET, _HALVES = "ImageNet's mean and deviation", "a mean and deviation of 0.5"
_COLOURS = "swap red and blue before all else (OpenCV reads images as BGR)"
_DIVIDE = "divide the pixels by 255 before normalizing"
_DIVIDE_ONCE = "divide by 255 only once (ToTensor and the like do it already)"
_OR_A_LOST_OPERAND = "If that is these already, a node has lost its operand or its weights, which looks the same."
_OR_A_FIRST_NODE = "If that is these already, a first node makes the same change, which looks the same."
_MOST_LISTED = 8  # places of an order
# What was fed, and what the application should do.
_MISTAKES = {
    Mistake.NHWC: ("the input in NHWC order", "transpose the image to NCHW and copy it contiguously"),
    Mistake.NCHW: ("the input in NCHW order", "transpose the image to NHWC and copy it contiguously"),
    Mistake.WIDTH_FIRST: ("height and width swapped", "write the image row by row, with its height first"),
    Mistake.TRANSPOSED: ("the last two axes in the other order", "transpose them and copy the result contiguously"),
    Mistake.BGR: ("BGR", _COLOURS),
    Mistake.BGR_BEFORE_NORMALIZING: ("BGR before normalizing", _COLOURS),
    Mistake.TIMES_255: ("values not divided by 255", "divide by 255"),
    Mistake.OVER_255: ("values divided by 255 once too often", "leave out one division by 255"),
    Mistake.UNDIVIDED_BEFORE_IMAGENET: ("pixels not divided by 255 before normalizing", _DIVIDE),
    Mistake.DIVIDED_TWICE_BEFORE_IMAGENET: ("pixels divided by 255 twice before normalizing", _DIVIDE_ONCE),
    Mistake.UNDIVIDED_BEFORE_HALVES: ("pixels not divided by 255 before normalizing by 0.5", _DIVIDE),
    Mistake.DIVIDED_TWICE_BEFORE_HALVES: ("pixels divided by 255 twice before normalizing by 0.5", _DIVIDE_ONCE),
    Mistake.WITHOUT_IMAGENET: (
        f"pixels without {_IMAGENET}",
        "subtract the mean (0.485, 0.456, 0.406) from pixels in 0..1 and divide by the deviation (0.229, 0.224, 0.225)",
    ),
    Mistake.WITH_IMAGENET: (f"{_IMAGENET} applied", f"leave out {_IMAGENET}"),
    Mistake.IMAGENET_TWICE: (f"{_IMAGENET} applied twice", "normalize only once"),
    Mistake.WITHOUT_HALVES: (f"pixels without {_HALVES}", "take pixels in 0..1 to -1..1"),
    Mistake.WITH_HALVES: (f"{_HALVES} applied", "leave out the step to -1..1"),
    Mistake.HALVES_TWICE: (f"{_HALVES} applied twice", "normalize only once"),
    Mistake.TRUNCATED: ("values truncated to integers", "convert to float before any arithmetic, and keep it so"),
    Mistake.ZEROS: ("the input left as zeros", "bind its buffer, and let the copy into it finish before the run"),
    Mistake.SWAPPED: ("two inputs swapped", "bind the inputs by name, and not by position"),
    Mistake.SAMPLE_ORDER: ("the samples in another order", "save the outputs in the order of the inputs"),
    Mistake.ROW_ORDER: ("the rows of the batch in another order", "keep the batch in the order of the inputs"),
}


def _words(step: Step) -> tuple[str, str]:
    if isinstance(step, Misread):
        return f"{step.written} bytes read as {step.read}", f"convert the buffer to {step.read} before it is copied"
    return _MISTAKES[step]


def _change(guess: Guess, several_inputs: bool) -> str:
    text = ", then ".join(_words(step)[0] for step in guess.steps)
    if guess.orders:
        return text
    return f"{text} ({quoted(guess.inputs)})" if several_inputs else text


def _order(guess: Guess) -> str | None:
    moved = [order for order in guess.orders if list(order) != sorted(order)]
    return f"The order is {listing(map(str, moved[0]), _MOST_LISTED)}." if moved else None


@say.register
def _fed(fact: Fed) -> str:
    return ", or ".join(_change(guess, fact.several_inputs) for guess in fact.guesses)


@explain.register
def _misfed(finding: Misfed) -> Words:
    guesses = finding.as_if.guesses
    run = f"The {finding.side}'s unmarked run" if finding.only_plain else f"The {finding.side}"
    nearness = f"to within {figure(finding.left)}, which is rounding" if finding.left else "exactly"
    as_given = f"are off by {relative(finding.before)}" if math.isfinite(finding.before) else "give nothing like it"
    message = joined(
        f"{run} computes as if it was fed other inputs: {say(finding.as_if)}.",
        f"Changed so, the given ones reproduce its {quoted(finding.tensors)} {nearness}"
        + (f", in all {finding.samples} samples." if finding.samples > 1 else "."),
        f"Unchanged, they {as_given}.",
        _order(guesses[0]),
        "These results cannot tell those changes apart." if len(guesses) > 1 else None,
    )
    fixes = ", or ".join(dict.fromkeys("; ".join(_words(step)[1] for step in guess.steps) for guess in guesses))
    advice = joined(
        f"In the application, {fixes}. If it is right as it is, give what it feeds as --inputs.",
        _OR_A_LOST_OPERAND if guesses[0].steps == (Mistake.ZEROS,) else _OR_A_FIRST_NODE,
    )
    return Words(message, advice)
