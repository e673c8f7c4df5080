"""How `fix` ended, and how far its result reaches."""

from collections.abc import Iterator, Mapping, Sequence

from layerdiff.core.answers import FixReport
from layerdiff.core.report import Metric
from layerdiff.core.text import capitalized, count, figure, listing, percent, quoted, relative, samples_or_steps
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision, VariationKind
from layerdiff.diagnosis.facts import Limit
from layerdiff.diagnosis.fix.floor import Floor
from layerdiff.diagnosis.fix.reasons import Pattern
from layerdiff.diagnosis.fix.written import Contents
from layerdiff.diagnosis.limit import Gap
from layerdiff.graph.model import Node
from layerdiff.wording.kept import VARIATIONS, place_of, reason_of
from layerdiff.wording.metrics import failures_among
from layerdiff.wording.phrases import joined, limit_of

_MOSTLY = 0.9  # of the multiply-accumulates. With the rest at half the speed, a model still gains four fifths
SEARCHED_AGAIN = "The first cure did too poorly on the held-back samples, so the search was repeated on all."
KEPT_FOR_ROOM = (
    "The samples meet the limit with fewer nodes kept, but too narrowly for other inputs to meet it too. "
    "More samples, a higher --max-error or a --require on what counts would let fewer do."
)
NEEDS_PINS = (
    "This TensorRT does not keep a model's types, so the cure was verified with its FP32 layers pinned. "
    "Build it so too, with the command above or under --all."
)
STOPPED_EARLY = "The search was stopped early, so fewer may do. Raise --max-builds to go on."
NO_FASTER = "It is no faster than FP32 at these shapes. `inspect --profile` shows why."
VERIFIED_WITH_TF32 = "Products that are kept in FP32 may run in TF32, the default. The cure was verified that way."
VERIFIED_WITHOUT_TF32 = (
    "Products are kept in FP32, and were verified without TF32. Build with --noTF32, or verify on the GPU."
)


def from_converted(model: str) -> str:
    return (
        f"{model} has 16-bit types already, so the reference is that file computed in FP32. "
        "What its weights lost when they were rounded is not measured."
    )


def output_too_large(output: str) -> str:
    return (
        f'Even computed in FP32, the output "{output}" has NaN or does not fit its FP16 type. '
        "Convert the model again with FP32 outputs, or give the FP32 model."
    )


def _misses(error: float, metrics: Sequence[Metric], limit: Limit) -> str:
    if failures := failures_among(metrics):
        return f"misses a requirement: {failures}"
    return f"is off by {relative(error)}, past {limit_of(limit)}"


def tf32_is_too_coarse(floor: Floor, limit: Limit) -> str:
    assert floor.with_tf32
    return (
        f"TF32 alone is too coarse: with it, the model all in FP32 "
        f"{_misses(floor.with_tf32.error, floor.with_tf32.metrics, limit)}. "
        f"So everything here ran without TF32. Build with `{floor.tf32_switch}`."
    )


def floor_misses(report: FixReport, floor: Floor, quantized: str, limit: Limit) -> str:
    assert floor.outcome
    misses = _misses(floor.outcome.error, floor.outcome.metrics, limit)
    also = ", and without TF32" if floor.with_tf32 else ""
    if report.precision in SIXTEEN_BIT:
        return (
            f"Even all in FP32{also}, {report.model} {misses}, so no mix was tried. "
            "`run --precision fp32` shows why. Nothing was written."
        )
    return (
        f"Even with every known quantizer taken out{also}, {quantized} {misses}. It differs from {report.model} in "
        "something else, or the runtime is wrong: `layerdiff run` shows which. Nothing was written."
    )


def reach_of_verification(report: FixReport, limit: Limit, *, has_room: bool) -> Iterator[str]:
    if report.samples == 1:
        yield "Nothing was held back: the search saw the only sample. Give more, of each kind that is in use."
    elif not report.held_back:
        yield f"Nothing was held back: the search saw all {samples_or_steps(report.samples, report.steps)}."
    if not has_room:
        yield f"The error is so near {limit_of(limit)} that other inputs may pass it."


def on_variations(gaps: Mapping[VariationKind, Gap], limit: Limit) -> Iterator[str]:
    past = [f"{figure(gap.error)} {VARIATIONS[kind]}" for kind, gap in gaps.items() if gap.past and not gap.is_noise]
    if past:
        yield (
            f"Made-up inputs take it past {limit_of(limit)}: {listing(past)}. If you have such inputs, add some to "
            "the samples."
        )


def on_contents(contents: Contents, patterns: Sequence[Pattern], precision: Precision) -> Iterator[str]:
    label = precision.upper()
    if nodes := contents.unconverted:
        share = sum(contents.shares.get(node.name, 0) for node in nodes)
        yield joined(
            f"{count(len(nodes), 'node')} ({listing(dict.fromkeys(node.op for node in nodes), 3)}) could not be "
            f"converted: the operator has no {label}, or its types are not known.",
            f"That is {percent(share)} of the multiply-accumulates." if share else None,
        )
    if contents.low_share is not None and contents.low_share < _MOSTLY:
        costs = [(sum(contents.shares.get(part.node, 0) for part in each.parts), each) for each in patterns]
        share, costliest = max(costs, key=lambda pair: pair[0], default=(0.0, None))
        if costliest and share:
            yield (
                f"Only {percent(contents.low_share)} of the multiply-accumulates are in {label}. The largest part in "
                f"FP32, {percent(share)}, is {place_of(costliest)}: {reason_of(costliest)}."
            )
    if nodes := contents.not_run:
        yield (
            f"{count(len(nodes), 'node')} ({quoted((node.name for node in nodes), 2)}) did not run on any sample, so "
            "their conversion is not verified. Add a sample that takes that branch."
        )


def unsteady_length(node: Node) -> str:
    return (
        f"{capitalized(str(node))} rounds the data to a length, so on some inputs the outputs will have another shape. "
        "Only FP32 for most of the model would prevent that."
    )


def not_shown_in_fp32(nodes: Sequence[str]) -> str:
    return f"The engine does not show that {quoted(nodes)} ran in FP32, though it meets the target."


def not_kept_by_the_engine(nodes: Sequence[str]) -> str:
    return f"The engine ran {quoted(nodes)} in 16 bits all the same, though it meets the target."


def did_not_hold(error: float) -> str:
    return f"The cure did not hold in a second build ({figure(error)}). Nothing was written."


def none_found(report: FixReport, limit: Limit, *, stopped: bool) -> str:
    if report.precision not in SIXTEEN_BIT:
        best = f"{count(len(report.kept), 'quantizer')} taken out"
    else:
        best = f"{count(len(report.kept), 'node')} in FP32"
    tried = " that was tried" if stopped else ""
    if failures := failures_among(report.metrics):
        return (
            f"No mix with {report.precision.upper()}{tried} meets the requirements. In the best, with {best}, "
            f"{failures}. Nothing was written."
        )
    return (
        f"No mix with {report.precision.upper()}{tried} meets {limit_of(limit)}. The best "
        f"reached {figure(report.error_after)}, with {best}. Nothing was written."
    )


def nothing_left(report: FixReport) -> str:
    return (
        f"Every node has to stay in FP32 for its range or a guard, so none would be in {report.precision.upper()}. "
        "Use the model as it is, or --precision bf16. Nothing was written."
    )


def fixed(report: FixReport, *, lifted: bool) -> str:
    required = "Every requirement holds, and its" if report.metrics else "Its"
    return (
        f"{report.output} {_what_it_holds(report, lifted)}. "
        f"{required} error is {figure(report.error_after)}, verified by {report.candidate.title}."
    )


def _what_it_holds(report: FixReport, lifted: bool) -> str:
    label, kept, share = report.precision.upper(), len(report.kept), report.low_precision_share
    if report.precision not in SIXTEEN_BIT:
        return f"has {count(kept, 'quantizer')} taken out" if kept else "keeps every quantizer"
    rest = "" if share is None else f"{percent(share)} of its multiply-accumulates in {label}"
    if lifted:
        lifts = f"lifts {count(kept, 'node')} back to FP32" if kept else "needs no more nodes in FP32"
        return ", and has ".join(filter(None, (lifts, rest)))
    if in_fp32 := kept + len(report.unconverted):
        return ", and ".join(filter(None, (f"keeps {count(in_fp32, 'node')} in FP32", rest)))
    return f"is converted whole to {label}" if share in (None, 1) else f"has {rest}"
