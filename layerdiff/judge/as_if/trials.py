"""A wrong stretch on one sample, replayed with one change after another."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.cut import sources
from layerdiff.graph.model import Node
from layerdiff.judge.against import judge_against
from layerdiff.judge.as_if import changes
from layerdiff.judge.as_if.changes import Change
from layerdiff.judge.as_if.rewrite import Rewrite, Site
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.judgement import Judgement, Status
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import Stretch
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import distance

# The work of a replay is counted in elements that are read or written, so that an answer never depends on the clock.
_WORK_OF_A_NODE = 30_000  # Python's own
_PRODUCTS_PER_ELEMENT = 30  # that take as long as one element does
_MOST_WORK_KEPT = 2e7  # past this, the operands of a stretch's earlier nodes are too many to hold
_LONGER, _FEW_STEPS = 6, 200  # times the right replay's steps, and some more: twice the trips, each with more nodes
_SMALL_ERROR = 0.5  # relative; a result that is off by less has about the allowance of the right one
_SHOWS = 1e-6  # relative; a change that moves a node's result by less has not yet done anything


class Trials:
    """`sites` are the nodes that a change can be tried at, in the order in which they run."""

    def __init__(self, judged: JudgedTrace, name: str, sample: int) -> None:
        self.judged, self.name, self.sample = judged, name, sample
        self.right, self.observed = judged.replay(name, sample), judged.observed(name, sample)
        self.error = distance(self.right.exact(name), self.observed)
        self.work, self._steps = 0.0, 0  # of one replay
        self._sites: dict[int, Site] = {}
        self._blamable = {id(node.proto) for node in self.right.stretch.working}
        self.right.walk(self._visit)
        last, values = self.right.stretch.last, self.right.values
        observed = self.observed if name == last.outputs[0] else None
        self.last = Site(last, values, values[last.writes[0]], judged.model.opset, observed)
        self._sites[id(last.proto)] = self.last

    def _visit(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        computed = self.judged.evaluator.compute(node, operands)[0]
        result, read = computed.values[0], [] if node.op == "Gather" else operands.values()
        self._steps += 1
        self.work += _WORK_OF_A_NODE + sum(getattr(each, "size", 0) for each in read)
        self.work += getattr(result, "size", 0) * (1 + computed.terms / _PRODUCTS_PER_ELEMENT)
        is_blamable = id(node.proto) in self._blamable or isinstance(node, InnerNode)
        if is_blamable and node.reads and isinstance(result, np.ndarray) and self.work <= _MOST_WORK_KEPT:
            self._sites.setdefault(id(node.proto), Site(node, dict(operands), result, self.judged.model.opset))
        return computed.values

    @property
    def are_of_numbers(self) -> bool:
        """Not of text, complex numbers or a sequence."""
        results = (self.observed, self.right.values[self.name])
        return all(isinstance(each, np.ndarray) and each.dtype.kind not in "USOc" for each in results)

    @property
    def sites(self) -> list[Site]:
        # A loop that a runtime has to run may never end once anything before it is changed.
        is_risky = any(node.op == "Loop" for node in self.right.met)
        return [site for site in self._sites.values() if isinstance(site.result, np.ndarray) and not is_risky]

    def replay(self, change: Change) -> Replay | None:
        """None if the change makes no sense for these operands."""
        evaluator, stretch, node = self.judged.evaluator, self.right.stretch, change.node
        conventions = [change.convention] if isinstance(change, changes.OtherConvention) else []
        try:
            written = self.nodes_for(change)
            bodies = replace(evaluator.bodies, guessed_steps=_LONGER * self._steps + _FEW_STEPS)
            if isinstance(node, InnerNode):
                bodies = replace(bodies, rewritten=(node, written))
            else:
                stretch = self._with(node, [*map(Node, written)], change.opset_needed)
            replay = Replay(evaluator.otherwise(bodies, conventions), stretch, self.judged.inputs, self.sample)
        except Exception:  # a guess may be any nonsense, and each evaluator has its own way to say so
            return None
        return replay if self.name in replay.values and replay.exact(self.name).shape == self.observed.shape else None

    def nodes_for(self, change: Change) -> list[onnx.NodeProto]:
        """A node whose operands were not kept can still have a change that does not look at them."""
        node = change.node
        site = self._sites.get(id(node.proto)) or Site(node, {}, None, self.judged.model.opset)
        change.write(rewrite := Rewrite(site, f"{node.writes[0]}.patch"))
        return rewrite.nodes

    def _with(self, old: Node, new: list[Node], opset: int | None) -> Stretch:
        stretch = self.right.stretch
        for node in new:
            node.index, node.opset = old.index, opset
        nodes, working = (
            [each for node in listed for each in (new if node is old else [node])]
            for listed in (stretch.nodes, stretch.working)
        )
        targets = [name for name in stretch.targets if name in nodes[-1].writes]
        return replace(
            stretch, nodes=nodes, working=working, targets=targets, sources=sources(self.judged.model, nodes)
        )

    def left(self, replay: Replay | None) -> float:
        return math.inf if replay is None else distance(replay.exact(self.name), self.observed)

    def judgement(self, change: Change, replay: Replay) -> Judgement | None:
        """Of the observed result against the changed replay, if rounding explains all that is left of each result."""
        found = {name: self._sound(replay, name, replay.exact(name)) for name in replay.stretch.targets}
        # One more node makes the allowance a measured one, which knows nothing of the first node's algorithms.
        if not found[self.name] and isinstance(change, changes.Scaled | changes.Offset) and self.error < _SMALL_ERROR:
            found[self.name] = self._sound(self.right, self.name, replay.exact(self.name))
        return found[self.name] if all(found.values()) else None

    def _sound(self, replay: Replay, name: str, exact: Array) -> Judgement | None:
        observed = self.right.stretch.store.get(name, self.sample)
        try:
            judgement = judge_against(replay, name, observed, self.judged.assumed, exact)
        except CannotReplay:
            return None
        return judgement if judgement.status is Status.SOUND and not judgement.breaks_values else None

    def first_iteration(self, change: Change, replay: Replay) -> int | None:
        """In which a change inside a loop makes its node give something else."""
        [name, *_] = change.node.writes

        def results_in(each: Replay) -> list[tuple[int | None, Any]]:
            found = []

            def step(node: Node, operands: dict[str, Any]) -> list[Any]:
                values = each.evaluator.values(node, operands)
                if isinstance(node, InnerNode) and name in node.writes:
                    found.append((node.iteration, values[node.outputs.index(name)]))
                return values

            each.walk(step)
            return found

        pairs = zip(results_in(self.right), results_in(replay), strict=False)
        return next((at for (at, right), (_, changed) in pairs if not distance(changed, right) <= _SHOWS), None)
