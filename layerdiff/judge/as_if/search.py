"""Trying guesses until one reproduces a wrong result within rounding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from layerdiff.graph.bodies import InnerNode
from layerdiff.judge.as_if import changes, guesses, results
from layerdiff.judge.as_if.changes import Change
from layerdiff.judge.as_if.guesses import Fitted, Guess
from layerdiff.judge.as_if.trials import Trials
from layerdiff.judge.control import Unrolling
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.judgement import Status
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import LONG_STRETCH
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import FP32, Array, is_unquantized_float, varied, widen
from layerdiff.numerics.stats import squares

_NEARER = 2  # times less error; a wide allowance may also hold a change that explains nothing
_NEARER_BY_SIZE_ALONE = 10  # where only its size suggests the arithmetic of what is left
_DECISIVE = 30  # times less error; no later guess is tried then
_CLEARLY_BETTER = 1.3  # times, for a later guess to take the place of an earlier one
_FEWEST = 4  # elements; fewer agree by chance, unless they do so to many digits
_MANY_DIGITS = 1e-4
_MOST_SAMPLES = 8  # that a change is checked on, beside the one that it was found in
_MOST_ALIKE = 64  # tensors that the wrong one is compared with; a deep model has thousands of one shape
_FIT_ROUNDS = 8
_PROMISING = 0.5  # of the squared error is left, as the first step of a fit predicts it; else it is not followed
_SAME_FIT = 1.1  # times the error of the best fit, which a rounder number may leave
_WORK_OF_A_RUN = 1e9  # see `Trials.work`; a few seconds
_LEAST_TRIALS = 120  # for a short stretch, however large: about all the guesses for a Conv
_MOST_GIVEN_THE_LEAST = 4  # findings


@dataclass(frozen=True)
class AsIf:
    """A change that was seen to reproduce a result, to within `left`."""

    change: Change
    nodes: Sequence[onnx.NodeProto]  # that compute so, in place of the change's node
    left: float
    among_several: bool  # the stretch has other nodes, so the changed one has to be named
    is_decisive: bool  # it leaves so small a part of the error that no rounding can have been that error
    iteration: int | None = None  # inside a loop, the first that it changes


class Search:
    """For the wrong tensors of one run, which share a limit of work."""

    def __init__(self) -> None:
        self._work, self._searches = _WORK_OF_A_RUN, 0
        self._trials_left = 0

    def find(self, judged: JudgedTrace, name: str, known: Iterable[Change] = ()) -> AsIf | None:
        """`known` are guesses to try first, which come from something else than the numbers."""
        try:
            with np.errstate(all="ignore"):
                trials = Trials(judged, name, judged.judgements[name].sample)
                return self._within_its_share(trials, known) if trials.are_of_numbers else None
        except CannotReplay:
            return None

    def _within_its_share(self, trials: Trials, known: Iterable[Change]) -> AsIf | None:
        """Half of the work that is left. If that is not even one trial for each node, it would be wasted."""
        length, self._searches = trials.right.stretch.length, self._searches + 1
        is_first = self._searches <= _MOST_GIVEN_THE_LEAST and length < LONG_STRETCH
        allowed = max(int(self._work / 2 / max(trials.work, 1)), _LEAST_TRIALS if is_first else 0)
        allowed = self._trials_left = allowed if allowed >= length else 0
        best = self._best(trials, known)
        self._work -= (allowed - self._trials_left) * trials.work
        return best

    def _best(self, trials: Trials, known: Iterable[Change]) -> AsIf | None:
        best: AsIf | None = None
        for guess in self._guesses(trials, known):
            change = self._fit(trials, guess) if isinstance(guess, Fitted) else guess
            replay = self._replay(trials, change) if change else None
            left = trials.left(replay)
            if not change or not replay or (best and not _CLEARLY_BETTER * left < best.left):
                continue
            if _reproduces(trials, change, replay) and _holds_elsewhere(trials, change):
                is_inner = isinstance(change.node, InnerNode)
                iteration = trials.first_iteration(change, replay) if is_inner else None
                among_several = is_inner or len(trials.right.stretch.working) > 1
                is_decisive = _DECISIVE * left <= min(trials.error, 1.0)
                best = AsIf(change, trials.nodes_for(change), left, among_several, is_decisive, iteration)
                if is_decisive:
                    break
        return best

    def _guesses(self, trials: Trials, known: Iterable[Change]) -> Iterator[Guess]:
        """Those that are read off the result, or that something speaks for, are tried whatever they cost."""

        def affordable(*groups: Iterable[Guess]) -> Iterator[Guess]:
            return itertools.takewhile(lambda _: self._trials_left > 0, itertools.chain(*groups))

        last, stretch = trials.last, trials.right.stretch
        for convention, node in trials.right.conventions.items():
            yield changes.OtherConvention(node, convention)
        yield from known
        # A body has many nodes that only count or move values, and a wrong one of those seldom leaves a shape intact.
        likely = [site for site in trials.sites if site is last or guesses.computes(site)]
        unlikely = [site for site in trials.sites if site is not last and not guesses.computes(site)]
        unseen = [site for site in (*likely, *unlikely) if site.node.writes[0] not in stretch.targets]
        yield from affordable(*map(guesses.of_settings, likely))
        yield from results.copies(last, trials.judged.model, _alike(trials))
        yield from affordable(_trip_counts(trials), *map(guesses.of_meaning, likely))
        yield from results.of_result(last)
        yield from affordable(*map(guesses.of_settings, unlikely), *map(guesses.of_meaning, unlikely))
        yield from affordable(*map(guesses.of_constants, unseen), *map(guesses.of_unseen_result, unseen))
        yield from affordable(*map(guesses.of_operands, (*likely, *unlikely)))

    def _replay(self, trials: Trials, change: Change) -> Replay | None:
        self._trials_left -= 1
        return trials.replay(change)

    def _fit(self, trials: Trials, fitted: Fitted) -> Change | None:
        """By least squares, along the secant through the last two values."""
        observed = widen(trials.observed)
        if not is_unquantized_float(observed) or not varied(trials.observed):  # a number fits any few values
            return None

        def error_at(value: float) -> Array | None:
            replay = self._replay(trials, fitted.change(value)) if math.isfinite(value) else None
            return None if replay is None else np.nan_to_num(replay.exact(trials.name) - observed, posinf=0, neginf=0)

        right = trials.right.exact(trials.name)
        if right.shape != observed.shape:
            return None
        before, error_before = fitted.start, np.nan_to_num(right - observed, posinf=0, neginf=0)
        value, tried = fitted.start + fitted.step, {}
        for number in range(_FIT_ROUNDS):
            if (error := error_at(value)) is None or not (change := error - error_before).any():
                break
            tried[value], share = squares(error), float(np.vdot(error, change)) / squares(change)
            promised = squares(error - share * change)
            if promised > (_PROMISING * squares(error_before) if number == 0 else tried[value] / _SAME_FIT):
                break
            before, error_before, value = value, error, value - share * (value - before)
        best = min(tried, key=tried.__getitem__, default=None)
        if best is None or not _NEARER**2 * tried[best] < squares(np.nan_to_num(right - observed, posinf=0, neginf=0)):
            return None
        as_good = _SAME_FIT**2 * tried[best] + FP32.unit**2 * squares(np.nan_to_num(observed, posinf=0, neginf=0))
        for rounder in dict.fromkeys([fitted.nothing, *(float(f"{best:.{digits}g}") for digits in range(1, 8))]):
            if (error := error_at(rounder)) is not None and squares(error) <= as_good:
                return fitted.change(rounder)
        return fitted.change(best)


def _alike(trials: Trials) -> dict[str, Array]:
    """The other observed tensors of the wrong one's shape, the nearest in the graph first."""
    store, model, at = trials.right.stretch.store, trials.judged.model, trials.last.node.index
    names = [name for name in store.names if store.shape(name, trials.sample) == trials.observed.shape]
    names = sorted((name for name in names if name in model.producer), key=lambda n: abs(model.producer[n].index - at))
    return {name: store.get(name, trials.sample) for name in names[:_MOST_ALIKE]}


def _trip_counts(trials: Trials) -> Iterator[Change]:
    site, evaluator, entries = trials.last, trials.judged.evaluator, []
    if site.node.op != "Loop" or not evaluator.bodies.of(site.node):
        return
    unrolling = Unrolling(evaluator.bodies, evaluator.values, lambda body, _: entries.append(body))
    unrolling.results(site.node, {name: site.operands[name] for name in site.node.reads})
    stretch = trials.right.stretch
    lengths = [length for name in stretch.targets for length in stretch.store.shape(name, trials.sample)[:1]]
    yield from guesses.of_trip_count(site, len(entries), lengths)


def _reproduces(trials: Trials, change: Change, replay: Replay) -> bool:
    left, error = trials.left(replay), min(trials.error, 1.0)
    if not _NEARER * left < error:
        return False
    is_telling = trials.observed.size >= _FEWEST or (is_unquantized_float(trials.observed) and left < _MANY_DIGITS)
    if not is_telling and not isinstance(change, changes.OtherBranch | changes.OtherTripCount | changes.UndefinedCast):
        return False
    judgement = trials.judgement(change, replay)
    return judgement is not None and (not judgement.presumed or _NEARER_BY_SIZE_ALONE * left < error)


def _holds_elsewhere(trials: Trials, change: Change) -> bool:
    """In the other samples in which the node is wrong. A branch or a count may well differ with the sample."""
    judged, name = trials.judged, trials.name
    if isinstance(change, changes.OtherTripCount):
        return True
    for sample in [each for each in range(len(judged.inputs)) if each != trials.sample][:_MOST_SAMPLES]:
        if judged.on_sample(name, sample).status is Status.FAULT:
            other = Trials(judged, name, sample)
            if not (replay := other.replay(change)) or not other.judgement(change, replay):
                return False
    return True
