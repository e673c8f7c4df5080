"""A Python loop that the export unrolled for another count than the module now runs.

The graph suggests counts. One is believed only once the module, made to run that many steps, agrees with the file.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.backends.loops import LoopWatcher
from layerdiff.core.errors import RunFailure
from layerdiff.data.capture import Capture, Loop, LoopChange, Paired, Reassign, Recount
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import distance
from layerdiff.session.pairing import step_tolerance
from layerdiff.session.pairing_walk import Walk

_MOST_COUNTS = 6  # that are tried for one loop, the likeliest first
_MOST_TRIALS = 48  # passes of the module, so that a fault of another kind is not held up for long
_WHOLE_MODEL = 5  # times one operator's tolerance, for the roundings of all the steps
_CURED = 30  # times less error than the module has as it is; a loop that converges is close at any count


@dataclass(frozen=True)
class OtherCount(Fact):
    """How many steps of a loop the file has, and how many the module ran."""

    ours: int
    theirs: int


@dataclass(frozen=True, kw_only=True)
class Unrolled:
    """A loop with another count in the file, and the nodes of its last step there."""

    loop: Loop
    counts: OtherCount
    last_step: Sequence[Node]
    reproduced: bool  # the wrong result itself; else the file was only seen to be right on inputs of its own length
    follows_input: bool  # the count was seen to change with an input's size
    runs: bool  # the file, on the user's inputs
    others: Sequence[str]  # the lines of more loops that changed with it


@dataclass(frozen=True)
class _Trial:
    """A way to make the module's loop run another number of steps: other inputs, or else a change to the module."""

    feeds: Mapping[str, Array]
    change: LoopChange | None = None


def find_unrolled(evidence: Evidence, paired: Paired) -> Unrolled | None:
    module = evidence.reference.setup.source
    if not isinstance(module, LoopWatcher) or any(step.unstable for step in paired.capture.steps.values()):
        return None
    if evidence.stages and evidence.stages.export <= step_tolerance(evidence.session):
        return None
    return _Search(evidence, paired, module).run()


class _Search:
    """The experiments on one sample."""

    def __init__(self, evidence: Evidence, paired: Paired, module: LoopWatcher) -> None:
        self.session, self.model, self.module = evidence.session, evidence.model, module
        self.feeds = self.session.inputs.sample(paired.sample)
        self.keys = {name: paired.keys[name] for name in self.model.outputs if name in paired.keys}
        self.exported = paired.exported.sample(paired.sample) if paired.exported else None
        self.tolerance = step_tolerance(self.session)
        self.limit = _WHOLE_MODEL * self.tolerance
        self.loops: list[Loop] = []

    def run(self) -> Unrolled | None:
        if not self.keys or not (seen := self._pass(_Trial(self.feeds))):
            return None
        capture, outputs = seen
        self.loops = [loop for loop in capture.loops if _repeats_itself(loop, capture)]
        if self.exported is not None:
            self.limit = min(self.limit, _error(self.exported, outputs) / _CURED)
        unproven = None
        for count, trial in itertools.islice(self._trials(), _MOST_TRIALS):
            if unproven and (self.exported is None or count != unproven.counts.ours):
                break
            seen = self._pass(trial)
            loop = seen and next((each for each in self.loops if each.count != count == _count_in(seen[0], each)), None)
            if not seen or not loop:
                continue
            if self.exported is not None and _error(self.exported, seen[1]) <= self.limit:
                return self._described(trial, loop, reproduced=True)
            if not unproven and trial.change is None and self._file_agrees(trial.feeds, seen[1]):
                unproven = self._described(trial, loop, reproduced=False)
        return unproven

    def _trials(self) -> Iterator[tuple[int, _Trial]]:
        present = dict.fromkeys(loop.count for loop in self.loops)
        for wanted, count in itertools.product(likely_counts(self.model)[:_MOST_COUNTS], present):
            if wanted != count:
                yield from ((wanted, trial) for trial in self._ways(count, wanted))

    def _ways(self, count: int, wanted: int) -> Iterator[_Trial]:
        """All that may make a loop of `count` steps run `wanted`."""
        for keeps_end, axes in itertools.product((False, True), _open_axes(self.model, self.feeds, count)):
            yield _Trial(_resized(self.feeds, axes, count, wanted, keeps_end))
        if self.exported is None:  # on these inputs there is no result to reproduce
            return
        loops = [loop for loop in self.loops if loop.count == count]
        groups = [frozenset(loop.line for loop in loops), *(frozenset([loop.line]) for loop in loops)]
        for keeps_end, lines in itertools.product((False, True), dict.fromkeys(groups)):
            yield _Trial(self.feeds, Recount(lines, wanted, keeps_end))
        for module in dict.fromkeys(loop.module for loop in loops):
            yield _Trial(self.feeds, Reassign(module, count, wanted))

    def _pass(self, trial: _Trial) -> tuple[Capture, dict[str, Array]] | None:
        """What the module does, and its outputs. None if it does not take the change."""
        inputs = self.session.store(trial.feeds)
        try:
            capture, store = self.module.watch_loops(inputs, trial.change, every_value=False)
        except RunFailure:
            return None
        finally:
            self.session.scratch.discard(inputs.folder)
        if not all(key in store for key in self.keys.values()):
            return None
        return capture, {name: store.get(key) for name, key in self.keys.items()}

    def _file_agrees(self, feeds: Mapping[str, Array], outputs: Mapping[str, Array]) -> bool:
        try:
            ours = self.session.experiment(self.model, self.session.store(feeds))
        except RunFailure:
            return False
        return _error(ours.sample(0), outputs) <= self.limit

    def _described(self, trial: _Trial, theirs: Loop, *, reproduced: bool) -> Unrolled | None:
        """None unless the steps are really there as nodes: an ONNX Loop, say, is right for any count."""
        capture, store = self.module.watch_loops(self.session.store(trial.feeds), trial.change, every_value=True)
        loop = next(each for each in capture.loops if each.place == theirs.place)
        nodes = self._last_step(loop, capture, store, self.feeds if reproduced else trial.feeds)
        self.session.scratch.discard(store.folder)
        if not nodes or any(node.op in ("Loop", "Scan") for node in nodes):
            return None
        changed = [each.line for each in self.loops if _count_in(capture, each) != each.count]
        return Unrolled(
            loop=theirs,
            counts=OtherCount(loop.count, theirs.count),
            last_step=nodes,
            reproduced=reproduced,
            follows_input=trial.change is None,
            runs=self.exported is not None,
            others=[line for line in dict.fromkeys(changed) if line != loop.line],
        )

    def _last_step(self, loop: Loop, capture: Capture, store: Store, feeds: Mapping[str, Array]) -> list[Node]:
        model = self.model
        walk = Walk(self.session.evaluator(model), capture, store, 0, self.tolerance)
        walk.run(feeds, self.session.progress)
        last = set(loop.turns[-1])
        inside = {name for name, keys in walk.pairs.items() if keys[0] in last}
        nodes = model.behind(inside, lambda name: name in model.static or (name in walk.pairs and name not in inside))
        return [node for node in nodes if not model.static.issuperset(node.writes)]


def _error(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> float:
    return max(distance(ours[name], value) for name, value in theirs.items())


def _count_in(capture: Capture, loop: Loop) -> int | None:
    return next((each.count for each in capture.loops if each.place == loop.place), None)


def _repeats_itself(loop: Loop, capture: Capture) -> bool:
    """False for a walk through a list of layers, in which each turn has weights of its own."""
    weights = [{name for key in turn for name in capture.steps[key].weights} for turn in loop.turns]
    turns_with = Counter(name for names in weights for name in names)
    return loop.count == 1 or not turns_with or max(turns_with.values()) > 1


def likely_counts(model: Model) -> list[int]:
    """How often the graph repeats an operator, a tensor's reader or a list's part; the likeliest count first."""
    nodes = [node for node in model.nodes if not model.static.issuperset(node.writes)]
    operators = Counter(node.op for node in nodes)
    readers = Counter((name, node.op) for node in nodes for name in set(node.reads))
    parts = [len(node.inputs if node.op == "Concat" else node.outputs) for node in nodes]
    votes: Counter[int] = Counter()
    for count in (*operators.values(), *readers.values(), *parts):
        if count > 1:
            # The first step may be folded away, and an operator may serve outside the loop too, or twice within it.
            votes.update({count: 4, count + 1: 2, count - 1: 1})
            votes.update(count // times for times in (2, 3) if count % times == 0)
    likeliest = [count for count, _ in votes.most_common() if count > 1]
    # An example of one step leaves no repeats to be seen.
    return [*likeliest[:3], 1, *likeliest[3:]] if len(likeliest) > 1 else [1, 2]


def _open_axes(model: Model, feeds: Mapping[str, Array], count: int) -> list[dict[str, int]]:
    """The axes that may set a loop's count, the nearest in size first, each with its like in the other inputs."""
    axes = [
        (spec.name, axis, size)
        for spec in model.inputs
        if spec.name in feeds
        for axis, size in enumerate(feeds[spec.name].shape)
        if size >= count and not (spec.shape and isinstance(spec.shape[axis], int))
    ]
    found: list[dict[str, int]] = []
    for name, axis, size in sorted(axes, key=lambda each: each[2]):
        alike = [(other, at) for other, at, length in axes if length == size]
        together = dict(alike) | {other: at for other, at in alike if at == axis}
        found += [each for each in (together, {name: axis}) if each not in found][: len(together)]
    return found


def _resized(
    feeds: Mapping[str, Array], axes: Mapping[str, int], count: int, wanted: int, keeps_end: bool
) -> dict[str, Array]:
    """The inputs with as much cut off, or repeated, as turns `count` steps into `wanted`."""
    resized = dict(feeds)
    for name, axis in axes.items():
        size = feeds[name].shape[axis]
        stride = size // count if size % count == 0 else 1
        length = size + (wanted - count) * stride
        start = size - length if keeps_end else 0
        resized[name] = np.take(feeds[name], np.arange(start, start + length), axis, mode="wrap")
    return resized
