"""The choices that were made for the user."""

from collections.abc import Iterable

from layerdiff.backends.select import Lack, Substitute
from layerdiff.core.text import count, dims, listing, quoted
from layerdiff.session.choices import ComputedByFunction, FirstSampleOnly, FunctionsInlined, LayersOnFew, MatchedByPlace
from layerdiff.session.samples import MadeInputs, RandomInputs, StepsAndSamples, ZeroState
from layerdiff.session.stand_ins import SameNoise
from layerdiff.wording import departures, loaders  # noqa: F401  (registers their sentences)
from layerdiff.wording.phrases import named_samples
from layerdiff.wording.say import say

_LACKS = {
    Lack.NOT_INSTALLED: "TensorRT is not installed",
    Lack.NO_GPU: "There is no NVIDIA GPU",
    Lack.BROKEN: "TensorRT cannot be imported",
}


def sentences_for(choices: Iterable[object]) -> list[str]:
    return [say(choice) for choice in choices]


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
def _random_inputs(fact: RandomInputs) -> str:
    return f"The inputs are random (seed {fact.seed}). Real ones often err more: give them as --inputs."


@say.register
def _made_inputs(fact: MadeInputs) -> str:
    cache = [f"an empty cache of {count(len(fact.cache), 'input')}"] if fact.cache else []
    return f"Made to go with the tokens: {listing([*cache, *fact.others], 6)}."


@say.register
def _zero_state(fact: ZeroState) -> str:
    names = listing((f'"{name}" ({dims(shape)})' for name, shape in fact.shapes.items()), 3)
    return f"The state starts at zero: {names}."


@say.register
def _steps_and_samples(fact: StepsAndSamples) -> str:
    if fact.samples > fact.steps:
        return f"Of a stream's {count(fact.samples, 'sample')}, only the first {fact.steps} are used."
    return f"A stream has {count(fact.samples, 'sample')}, repeated to fill {count(fact.steps, 'step')}."


@say.register
def _layers_on_few(fact: LayersOnFew) -> str:
    numbering = fact.numbering
    chosen = named_samples(numbering.chosen or (), numbering)
    if numbering.steps:
        return (
            f"Each side carries its own state. Layers are judged on the first and the worst: {chosen} (--all-samples)."
        )
    return f"Outputs are compared on all samples, and layers on the worst and a typical one: {chosen} (--all-samples)."


@say.register
def _first_sample_only(fact: FirstSampleOnly) -> str:
    return f"Only the first sample was looked into, since the run on all of them failed: {fact.words}"


@say.register
def _inlined(_: FunctionsInlined) -> str:
    return "The model's functions are inlined, so that each call can have its own types."
