"""With many samples or steps: the outputs on all of them, and the few whose layers are worth judging."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from layerdiff.core.background import in_background
from layerdiff.data.feedback import Feedback, feeds_of
from layerdiff.data.store import Store
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import Gap, Standing
from layerdiff.numerics.formats import is_float
from layerdiff.numerics.stats import distance
from layerdiff.session.choices import LayersOnFew
from layerdiff.session.excerpts import excerpt, shipped_outputs
from layerdiff.session.observe import lender_in
from layerdiff.session.room import disk_for
from layerdiff.session.session import Session

MOST_JUDGED = 32  # samples; the layers of each take seconds and many megabytes
_MOST_BYTES = 16 << 30  # of the judged samples' tensors; more takes many minutes, and fills a small disk
_WORST = 3  # samples; the very worst alone may have another cause than the next
_MOST_CHOSEN = 8  # with those that the worst of other outputs and requirements add
_JUMP = 10  # times the error of the step before. Rounding adds up far more slowly
_FP32_NOISE = 1e-6  # an error below this is no base to compare another with


def most_judged(session: Session) -> int:
    """Up to so many samples, the layers are judged on all. Where they are large, it is as few as would be chosen."""
    count = min(len(session.inputs), MOST_JUDGED)
    return _MOST_CHOSEN if count > _MOST_CHOSEN and disk_for(session, count) > _MOST_BYTES else MOST_JUDGED


def needs_screening(session: Session) -> bool:
    """A side that takes over the other's inner results needs them for every sample anyway."""
    if session.feedback is not None:
        return True
    return not session.options.all_samples and len(session.inputs) > most_judged(session) and lender_in(session) is None


def screen(session: Session) -> tuple[Session, Standing]:
    """A session with the samples to judge, and how the outputs stand on all. The candidate is built once."""
    session.progress(f"Running all {len(session.inputs):,} {'steps' if session.feedback else 'samples'}")
    reference = in_background(lambda: shipped_outputs(session, session.reference))
    try:
        ours, plain = shipped_outputs(session, session.candidate)
    finally:
        theirs, _ = reference.result()  # a model that nothing can run is the model's problem
    session.progress("Comparing the outputs")
    overall = Standing(Layout(session), ours, theirs)
    if session.feedback is None:
        few = excerpt(session, _samples_to_judge(overall), plain)
    else:
        # A step is judged on the state that the candidate had then, so its tensors are those of the run that drifted.
        results = ours.stores[0]
        numbers = _steps_to_judge(overall, session.feedback, results)
        feeds = (feed for at, feed in enumerate(feeds_of(session.inputs, results, session.feedback)) if at in numbers)
        inputs = Store.write(session.scratch.new("inputs"), (feed.items() for feed in feeds))
        few = excerpt(session, numbers, plain, inputs)
    return few if len(few.inputs) == len(session.inputs) else few.with_choice(LayersOnFew(few.numbering)), overall


def worst_first(overall: Standing) -> list[int]:
    """All samples. Among equals, the earlier comes first."""
    worst = overall.by_sample
    return sorted(overall.samples, key=lambda at: (-worst[at].past, -worst[at].error) if at in worst else (1, 0.0))


def _samples_to_judge(overall: Standing) -> list[int]:
    ranked = worst_first(overall)
    wanted = [
        ranked[len(ranked) // 2],
        *ranked[:_WORST],
        *_failing(overall),
        *_outliers(overall.gaps),
        *_blank(overall),
    ]
    return sorted(list(dict.fromkeys(wanted))[:_MOST_CHOSEN])


def _failing(overall: Standing) -> Iterator[int]:
    yield from (metric.sample for metric in overall.metrics if metric.holds is False)
    yield from (gap.sample for gap in overall.misses(coarse=True).values())


def _outliers(gaps: Sequence[Gap]) -> list[int]:
    """The sample that is furthest above what is usual for its output, which a noisier output may hide."""
    errors = defaultdict(list)
    for gap in gaps:
        errors[gap.output, gap.part].append(gap.error)
    usual = {key: max(statistics.median(found), _FP32_NOISE) for key, found in errors.items()}
    far = [gap for gap in gaps if gap.error > _JUMP * usual[gap.output, gap.part]]
    return [max(far, key=lambda gap: gap.error / usual[gap.output, gap.part]).sample] if far else []


def _blank(overall: Standing) -> list[int]:
    """The first sample in which an output is NaN on both sides. It has no error, and nothing was compared in it."""
    for gap in (each for each in overall.gaps if not each.error and each.part is None):
        values = overall.expected.get(gap.output, gap.sample)
        if is_float(values) and values.size and np.isnan(values).all():
            return [gap.sample]
    return []


def _steps_to_judge(overall: Standing, feedback: Feedback, results: Store) -> list[int]:
    """The worst first step, the worst later one, and any at which the state's error jumps.

    A step that starts from a broken state shows nothing of its own.
    """
    state = [_state_error(overall, feedback, results, step) for step in overall.samples]
    later = [step for step in overall.samples if step % feedback.steps and math.isfinite(state[step - 1])]
    firsts = overall.samples[:: feedback.steps]
    if overall.session.options.all_samples:
        return sorted([*firsts, *later])
    ranked, eligible = worst_first(overall), set(later)
    chosen = {next(step for step in ranked if step in firsts), *[step for step in ranked if step in eligible][:1]}
    growth = {step: state[step] / max(state[step - 1], _FP32_NOISE) for step in later}
    if growth and growth[steepest := max(growth, key=growth.__getitem__)] > _JUMP:
        chosen.add(steepest)
    return sorted(chosen.union(step for step in _blank(overall) if step in eligible))


def _state_error(overall: Standing, feedback: Feedback, results: Store, step: int) -> float:
    pairs = ((results.get(name, step), overall.expected.get(name, step)) for name in feedback.state.values())
    return max((distance(*pair) for pair in pairs), default=0.0)


def spread(overall: Standing, most: int) -> list[int]:
    """Up to so many samples: half of them the worst, and the others at even distances from the first."""
    samples = overall.samples
    if len(samples) <= most:
        return list(samples)
    worst = worst_first(overall)[: most // 2]
    others = [each for each in samples if each not in worst]
    wanted = most - len(worst)
    return sorted([*worst, *(others[number * len(others) // wanted] for number in range(wanted))])
