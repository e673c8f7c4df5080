"""`layerdiff fix`: search on some samples, verify on all, say what it costs, and write the file."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerdiff.backends import registry
from layerdiff.backends.capabilities import EngineBuilder, EngineFacts, Measures
from layerdiff.backends.tensorrt.commands import pinning_commands
from layerdiff.core.answers import FixReport
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.vocabulary import Precision, Verdict
from layerdiff.data.store import Store
from layerdiff.diagnosis.facts import Limit
from layerdiff.diagnosis.fix import engine
from layerdiff.diagnosis.fix.floats import FloatSearch
from layerdiff.diagnosis.fix.integers import QuantizerSearch
from layerdiff.diagnosis.fix.trials import FixSearch, Outcome
from layerdiff.diagnosis.layout import Layout, Outputs
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.rules.overall import NothingToMeasure
from layerdiff.diagnosis.rules.summary import Unmet
from layerdiff.diagnosis.screening import MOST_JUDGED
from layerdiff.graph import files
from layerdiff.graph.model import Model
from layerdiff.session.excerpts import excerpt, shipped_outputs
from layerdiff.session.opening import open_session
from layerdiff.session.session import BudgetSpent, Session
from layerdiff.wording import fix as words
from layerdiff.wording.report import choices_of
from layerdiff.wording.say import say

_HELD_BACK = 4  # one sample in so many is kept from the search, to show whether its result holds beyond them


def fix(model: Any, inputs: Any, options: Options, target: Path, progress: Progress) -> FixReport:
    precision = options.precision
    assert precision is not None, "the command line requires one"
    _check(options, precision)
    # Every trial has its types set already, so the backend must not convert anything itself.
    floats = Precision.FP32 if precision is Precision.INT8 else precision
    options = dataclasses.replace(options, precision=None)
    with open_session(model, inputs, options, progress, converted_to=floats) as session:
        files.check_output(target, session.implied_files)
        if precision is Precision.INT8 and not session.quantized:
            raise InputError("--precision int8 needs a float MODEL, and its quantized form as --candidate-model.")
        report = FixReport(
            command="fix",
            model=session.model.label,
            precision=precision,
            candidate=session.candidate.traits.side,
            setup=choices_of(session),
            samples=len(session.inputs),
            steps=session.numbering.steps,
        )
        held_back = max(report.samples // _HELD_BACK, 1) if report.samples > 1 else 0
        reference = _reference_outputs(session)
        if not _attempt(session, reference, report, target, held_back):
            report.notes.append(words.SEARCHED_AGAIN)
            _attempt(session, reference, report, target, 0)
        report.builds = session.builds
        return report


def _check(options: Options, precision: Precision) -> None:
    if options.candidate is not None and not registry.is_name(options.candidate):
        raise InputError(f"`fix` builds new models, so --candidate must be one of {', '.join(registry.names())}.")
    if precision is Precision.INT8:
        return
    if options.candidate is not None and not (runtime := registry.load(options.candidate)).honours_types:
        raise InputError(
            f"{runtime.label} does not round as {precision.upper()} does, so it cannot verify a cure. "
            "Use --candidate emulate."
        )
    if options.candidate_model is not None:
        raise InputError("--candidate-model goes with --precision int8. For FP16 or BF16, give the FP32 model alone.")


def _reference_outputs(session: Session) -> Outputs:
    """Raises InputError if they give a requirement nothing to measure, or fail it themselves."""
    session.progress("Running the reference")
    reference, _ = shipped_outputs(session, session.reference)
    if missing := [name for name in session.scope.outputs if name not in reference]:
        raise InputError(f'The reference cannot compute "{missing[0]}". Give its custom operators with --ops.')
    for metric in Standing(Layout(session), reference, reference).metrics:
        if metric.value is None:
            raise InputError(say(NothingToMeasure(metric)))
        if not metric.holds:
            raise InputError(say(Unmet([metric], unreachable=True, beside_allowed=False)))
    return reference


def _attempt(session: Session, reference: Outputs, report: FixReport, target: Path, held_back: int) -> bool:
    """False if a fix was found that fails on the samples that the search did not see."""
    searched = report.samples - held_back
    layout = Layout(session)
    if held_back and any(
        each.value is None for each in Standing(layout, reference, reference, range(searched)).metrics
    ):
        searched, held_back = report.samples, 0
    search = _prepare_search(session, reference, report.precision, searched)
    kept = None
    with contextlib.suppress(BudgetSpent):
        report.error_before = search.outcome([]).error
        kept = search.search()
    if search.stopped:
        report.notes.append(words.STOPPED_EARLY)
    if kept is None:
        best, miss = search.best_miss()
        _note_outcome(report, miss)
        report.verdict, report.kept = Verdict.FAILED, words.kept_rows(search.describe(best))
        report.summary = words.none_found(report, Limit.of(session.options), stopped=search.stopped)
        return True

    model = search.make(kept)
    results, built = _build_again(session, model)
    whole = Outcome.of(Standing(layout, results, reference))
    held = Outcome.of(Standing(layout, results, reference, session.samples[searched:])) if held_back else None
    if held and not whole.meets:
        return False
    _note_outcome(report, whole)
    report.kept = words.kept_rows(search.describe(kept))
    if not whole.meets:
        report.verdict, report.summary = Verdict.FAILED, words.did_not_hold(whole.error)
        return True

    report.held_back, report.error_held_back = held_back, held.error if held else None
    if isinstance(search, FloatSearch):
        _describe_mix(session, report, search, kept, on_engine=built is not None)
    if built is not None:
        _measure_engine(session, report, model, built, search.make([]) if kept else None)
    files.save(model, target)
    report.verdict, report.output = Verdict.FIXED, str(target)
    report.summary = words.fixed(report)
    return True


def _note_outcome(report: FixReport, outcome: Outcome | None) -> None:
    if outcome:
        report.error_after, report.worst, report.metrics = outcome.error, outcome.worst, list(outcome.metrics)


def _prepare_search(whole: Session, reference: Outputs, precision: Precision, samples: int) -> FixSearch:
    """On the first so many samples, and within --max-builds."""
    session = whole.with_budget(whole.options.max_builds)
    if samples < len(whole.inputs):
        session = session.with_inputs(whole.inputs.select(whole.scratch.new("inputs"), range(samples)))
    if precision is Precision.INT8:
        return QuantizerSearch(session, reference)
    return FloatSearch(session, reference, precision)


def _build_again(session: Session, model: Model) -> tuple[Store, EngineFacts | None]:
    session.progress("Verifying the cure")
    runtime = session.candidate.runtime
    if not isinstance(runtime, EngineBuilder):
        return session.build(model=model), None
    run = engine.measured(session, runtime, model, Measures(layers=True, latency=True))
    return run.outputs, run.facts


def _describe_mix(
    session: Session, report: FixReport, search: FloatSearch, kept: Sequence[str], *, on_engine: bool
) -> None:
    report.low_precision_share = search.converted_share(kept)
    report.flags = pinning_commands(session.model, report.precision, kept)
    if any(search.work.get(name) for name in kept):
        report.notes.append(words.VERIFIED_WITH_TF32 if on_engine else words.VERIFIED_WITHOUT_TF32)


def _measure_engine(
    session: Session, report: FixReport, fixed: Model, built: EngineFacts, unfixed: Model | None
) -> None:
    """`unfixed` has nothing kept, if that is another model than `fixed`."""
    runtime, latency = session.candidate.runtime, built.latency or 0.0
    assert isinstance(runtime, EngineBuilder)
    rivals = {Precision.FP32: session.model, report.precision: unfixed} if unfixed else {Precision.FP32: session.model}
    report.latency_ms = {"fixed": latency} | engine.latencies(session, runtime, rivals)
    if unfixed is None:
        report.latency_ms[report.precision] = latency
    if latency >= report.latency_ms.get(Precision.FP32, math.inf):
        report.notes.append(words.NO_FASTER)
    if report.precision is Precision.INT8:
        return
    arithmetic = engine.arithmetic_of(
        excerpt(session, session.samples[:MOST_JUDGED]), fixed, built, [each.node for each in report.kept]
    )
    for each in report.kept:
        each.ran_in = arithmetic[each.node]
    if doubtful := [each.node for each in report.kept if each.ran_in not in (Precision.FP32, Precision.TF32)]:
        report.notes.append(words.not_shown_in_fp32(doubtful))
