"""Gathering the evidence: observe both sides, judge their nodes, compare their tensors."""

import dataclasses
import functools
import importlib
from collections.abc import Iterable
from concurrent.futures import Future, wait
from types import MappingProxyType

from layerdiff.backends.capabilities import EngineBuilder, HandsOver
from layerdiff.core.background import in_background
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Precision, Role
from layerdiff.data.calibration import read_scales
from layerdiff.diagnosis.evidence import Evidence, SideEvidence, Testimony, compare_tensor, incoming_error
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.witnesses import hear
from layerdiff.graph.float_types import narrow_formats, narrow_formats_in
from layerdiff.graph.model import Model
from layerdiff.judge.as_if.doubts import settle_doubts
from layerdiff.judge.judgement import Assumptions, Judgement, Status
from layerdiff.judge.stretch import Stretch
from layerdiff.judge.trace import JudgedTrace, TraceJudge
from layerdiff.numerics import parallel
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import Tally
from layerdiff.session.emulation import Emulations
from layerdiff.session.observe import Observer
from layerdiff.session.placement import ran_on_cpu
from layerdiff.session.room import check_disk
from layerdiff.session.session import Session, SideSetup


def judge_for(session: Session, side: SideSetup, model: Model) -> TraceJudge:
    """`model` says what each of the side's nodes should compute."""
    traits, cache = side.traits, session.options.calibration_cache
    assumed = Assumptions(
        formats=traits.formats,
        typed=functools.partial(_typed_formats, model, side.model),
        gpu=traits.gpu is not False,
        recomputes=traits.recomputes or traits.gpu is not False,
        # A node whose types are unknown cannot be emulated, and is left to a runtime that fuses.
        fuses=not traits.rounds_once or any(spec.dtype is None for spec in side.model.specs.values()),
        shader=traits.shader,
        may_be_shader=traits.gpu is None,
        same_model=side.live and side.model is model,
        resolution=traits.resolution,
        is_evaluator=traits.oracle_kernels,
        scales=read_scales(cache) if cache and side.role is Role.CANDIDATE else {},
        on_cpu=lambda stretch: ran_on_cpu(side.source, stretch),
        cpu_formats=side.source.formats_on_cpu(side.model) if isinstance(side.source, HandsOver) else frozenset(),
    )
    return TraceJudge(
        session.evaluator(model),
        session.inputs,
        assumed,
        may_presume=traits.unknown_formats or (not side.live and traits.gpu is not False),
        memory=session.workspace.memory // 2,  # the runtimes may still be at work
        progress=session.progress,
        activity=f"Replaying the {side.role}'s nodes",
        misleading=side.misleading,
    )


def _typed_formats(model: Model, own: Model, stretch: Stretch) -> frozenset[Precision]:
    """By the types of the stretch's nodes, and of those that stand for them in the side's `own` model."""
    formats = narrow_formats_in(model, stretch.nodes)
    if own is model or not narrow_formats(own):
        return formats
    return formats | narrow_formats_in(own, own.behind(stretch.targets, stretch.sources.__contains__))


def _share_a_gpu(one: SideSetup, other: SideSetup) -> bool:
    """Runs that do can race, so they take turns."""
    return one.source.host is other.source.host and all(side.traits.gpu for side in (one, other))


class Collector:
    """Evidence in the making, all at once or a few tensors at a time. `evidence` gives what there is so far.

    `screened` is how the outputs stand on all samples, if the session holds only a few of them.
    """

    def __init__(self, session: Session, screened: Standing | None = None) -> None:
        self.session, self._screened = session, screened
        self.candidate = Observer(session, session.candidate)
        self.reference = Observer(session, session.reference)
        self.emulations = Emulations(session)
        # A quantized form is meant to compute something else, so it answers to its own graph.
        meant = session.candidate.model if session.quantized else session.model
        self._candidate_judge = judge_for(session, session.candidate, meant)
        self._reference_judge = judge_for(session, session.reference, session.model)
        self._totals: dict[str, Tally] = {}
        self._settled: dict[str, Judgement] = {}  # the candidate's tensors that a change has shown to be wrong
        self._testimony: dict[Role, dict[str, Testimony]] = {role: {} for role in Role}

    def evidence(self, *, complete: bool = True) -> Evidence:
        def side(observer: Observer, judge: TraceJudge) -> SideEvidence:
            judged, heard = judge.result(), dict(self._testimony[observer.side.role])
            if observer is self.candidate:
                judged = dataclasses.replace(judged, judgements={**judged.judgements, **self._settled})
            cleared = {
                name: dataclasses.replace(judgement, status=Status.CLEARED, coarse=False)
                for name, judgement in judged.judgements.items()
                if judgement.status is Status.FAULT and name in heard and heard[name].cleared_by
            }
            judged = dataclasses.replace(judged, judgements=MappingProxyType({**judged.judgements, **cleared}))
            return SideEvidence(
                **vars(judged), setup=observer.side, seen=observer.result(), testimony=MappingProxyType(heard)
            )

        ours, theirs = side(self.candidate, self._candidate_judge), side(self.reference, self._reference_judge)
        totals = MappingProxyType(dict(self._totals))
        return Evidence(self.session, ours, theirs, totals, complete, self.emulations, self._screened)

    def confirm(self) -> None:
        """Hear the witnesses on each suspect that an output depends on. Without a suspect this costs nothing."""
        self._settled |= settle_doubts(self.evidence().candidate)
        evidence = self.evidence()
        # Against a framework's module, a suspect is a matter of the export, and no runtime can speak to it.
        for side in (each for each in evidence.sides if each.seen.paired is None):
            suspects = [name for name in side.with_status(Status.FAULT) if name not in side.testimony]
            live = self.session.live(side.model)
            suspects = [name for name in suspects if side.node(name).index in live]
            if side.role is Role.REFERENCE:
                suspects = [name for name in suspects if not evidence.is_shared(name)]
            if suspects:
                self._testimony[side.role] |= hear(evidence, side, suspects)

    def gather(self) -> Evidence:
        """Everything, with the runs and the judging side by side where they can be."""
        reference = self.start_reference()
        self.session.progress("Running both sides with their tensors marked")
        try:
            self.candidate.build_ahead()
            self.candidate.observe()
        except RunFailure:
            reference.result()  # a model that nothing can run is the model's problem
            raise
        trace = self.candidate.result().trace
        plain = in_background(self.candidate.run_plain)
        self._candidate_judge.judge(trace)  # needs nothing of the reference
        reference.result()
        self.measure()
        self.session.progress("Running the unmarked model")
        plain.result()
        self.confirm()
        return self.evidence()

    def start_reference(self) -> "Future[None]":
        """The reference runs in the background, while the candidate builds, unless they share a GPU."""
        session = self.session
        in_turn = _share_a_gpu(session.candidate, session.reference)
        is_building = isinstance(session.candidate.source, EngineBuilder) and not in_turn  # then cores are idle
        check_disk(session)

        def work() -> None:
            self.reference.observe()
            # With no optimization to break, the marked run is the plain one; but FP16 outputs make it round more.
            if not session.reference.traits.literal or narrow_formats(session.model):
                self.reference.run_plain()
            if is_building:
                self.emulations.for_report(session.options.precision or Precision.TF32)

        if is_building:
            session.candidate.runtime.prepared(session.candidate.model)  # on all cores, since the build waits for it
            session.workspace.meanwhile(lambda: importlib.import_module("scipy.special"))  # most replays need it
        reference = in_background(work)
        session.workspace.meanwhile(lambda: (reference.result(), session.padding))  # the rules will ask for it
        if in_turn:
            session.progress("Running the reference")
            wait([reference])
        return reference

    def measure(self, tensors: Iterable[str] | None = None) -> None:
        """Judge and compare these tensors, or all that were observed."""
        session, ours, theirs = self.session, self.candidate.result().trace, self.reference.result().trace
        names = list(ours.owners if tensors is None else tensors)
        self._candidate_judge.judge(ours, names)
        shared = [name for name in names if name in ours and name in theirs and name not in self._totals]
        tallies = parallel.each(
            shared,
            lambda name: compare_tensor(session, name, ours, theirs),
            lambda name: 2 * ours.owners[name].nbytes(name),
            session.workspace.memory // 2,
            session.progress,
            "Comparing tensors",
        )
        self._totals |= zip(shared, tallies, strict=True)
        judged = self._candidate_judge.result()
        doubted = [name for name in shared if self._jumps(judged, name)] if session.reference.traits.literal else None
        self._reference_judge.judge(theirs, doubted)
        for name in (*judged.mismatched, *self._reference_judge.result().mismatched):
            self._totals.pop(name, None)

    def _jumps(self, candidate: JudgedTrace, name: str) -> bool:
        """Whether the difference grows here by more than the candidate's own error: the reference may be to blame."""
        judgement, total = candidate.judgements.get(name), self._totals[name].rel_l2
        if judgement is None:
            return False
        accounted = incoming_error(candidate, self._totals, name) + (judgement.own_error or 0.0)
        return judgement.status is Status.FAULT or total > 2 * accounted + 4 * FP32_UNIT
