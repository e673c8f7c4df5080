"""A run that leaves some nodes out. Their results are known beforehand, or computed here between pieces."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import ValueInfoProto

from layerdiff.backends.base import Request
from layerdiff.core.errors import RunFailure
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph.cut import cut, declare_tensor, sources
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array

Run = Callable[[Request], Store]
Compute = Callable[[Model, Node, Mapping[str, Array]], Sequence[Any]]


class RunAround:
    """One request. The nodes in `computed` go to `compute`. Of those in `skipped`, `lent` has what results there are.

    What follows from a result that nobody has is left out of the answer.
    """

    def __init__(
        self,
        request: Request,
        run: Run,
        scratch: Scratch,
        computed: Sequence[Node],
        compute: Compute,
        skipped: Sequence[Node],
        lent: Store | None,
    ) -> None:
        self._request, self._model, self._run, self._scratch = request, request.model, run, scratch
        self._computed, self._compute = computed, compute
        self._outside = {name for node in (*computed, *skipped) for name in node.writes}
        self._holders = dict.fromkeys(request.inputs.names, request.inputs)
        results = [name for node in skipped for name in node.writes]
        self._holders |= {name: lent for name in results if lent is not None and name in lent}
        self._lost = self._below([name for name in results if name not in self._holders])
        self._made: list[Store] = []

    def result(self) -> Store:
        model = self._model
        wanted = [name for name in dict.fromkeys((*model.outputs, *self._request.marks)) if name not in self._lost]
        for nodes, targets, then in self._plan(wanted):
            if targets:
                self._run_piece(nodes, targets)
            for node in then:
                self._compute_node(node)
        store = self._gather([name for name in wanted if name in self._holders or name in model.initializers])
        for each in self._made:
            self._scratch.discard(each.folder)
        return store

    def _below(self, missing: Collection[str]) -> set[str]:
        lost = set(missing)
        for node in self._model.nodes:
            if not lost.isdisjoint(node.reads):
                lost.update(name for name in node.writes if name not in self._holders)
        return lost

    def _stages(self) -> dict[str, int]:
        """For each result, how many computed nodes in a row come before it. Constants have none: -1."""
        stages = dict.fromkeys(self._model.initializers, -1)
        for node in self._model.nodes:
            stage = max((stages.get(name, 0) for name in node.reads), default=-1)
            if node in self._computed:
                stage = max(stage, 0) + 1
            elif not self._outside.isdisjoint(node.writes):
                stage = 0
            stages |= dict.fromkeys(node.writes, stage)
        return stages

    def _plan(self, wanted: Sequence[str]) -> list[tuple[list[Node], list[str], list[Node]]]:
        """For each piece: its nodes, what it must return, and the nodes to compute after it."""
        model, stages, plan = self._model, self._stages(), []
        needed = set(wanted)
        for stage in reversed(range(max([0, *stages.values()]) + 1)):
            then = [each for each in self._computed if any(stages[x] == stage + 1 for x in needed & {*each.writes})]
            needed.update(name for node in then for name in node.reads)
            targets = [name for name in model.tensors if name in needed and max(stages[name], 0) == stage]
            targets = [name for name in targets if name not in self._outside]

            # Constants stay constants, and a store holds no sequence, so each piece makes those for itself.
            def is_given(name: str, stage: int = stage) -> bool:
                return name in self._outside or (0 <= stages.get(name, 0) < stage and model.specs[name].tensor)

            nodes = model.behind(targets, is_given)
            needed.update(sources(model, nodes))
            plan.append((nodes, targets, then))
        return plan[::-1]

    def _run_piece(self, nodes: Sequence[Node], targets: Sequence[str]) -> None:
        model, edge = self._model, sources(self._model, nodes)
        own = {each.name: each for each in (*model.proto.graph.output, *model.proto.graph.input)}
        inputs = self._gather([name for name in edge if name in self._holders])
        self._made.append(inputs)
        declared = [
            declare_tensor(name, inputs.get(name).dtype, _common_shape(inputs, name))
            if name in model.producer
            else own[name]
            for name in edge
        ]
        inside = set(nodes)
        # Only outputs are sure to come back in their own types, which the next piece needs.
        outputs = [name for name in targets if name in own or self._is_read_outside(name, inside)] or targets[-1:]
        piece = cut(model, nodes, declared, [own.get(name, ValueInfoProto(name=name)) for name in outputs])
        self._keep(self._run(replace(self._request, model=piece, inputs=inputs, marks=targets, is_part=True)))

    def _is_read_outside(self, name: str, nodes: Collection[Node]) -> bool:
        return any(reader not in nodes for reader in self._model.consumers.get(name, ()))

    def _compute_node(self, node: Node) -> None:
        if unknown := [name for name in node.reads if name not in {*self._holders, *self._model.initializers}]:
            raise RunFailure(f'{node} cannot be computed: the run gave no "{unknown[0]}".')

        def results(sample: int) -> Iterator[tuple[str, Any]]:
            operands = {name: self._value(name, sample) for name in node.reads}
            values = self._compute(self._model, node, operands)
            return ((name, value) for name, value in zip(node.outputs, values, strict=False) if name)

        self._keep(Store.write(self._scratch.new("tensors"), map(results, range(len(self._request.inputs)))))

    def _keep(self, store: Store) -> None:
        self._made.append(store)
        self._holders |= dict.fromkeys(store.names, store)

    def _value(self, name: str, sample: int) -> Array:
        return self._holders[name].get(name, sample) if name in self._holders else self._model.weight(name)

    def _gather(self, names: Sequence[str]) -> Store:
        samples = range(len(self._request.inputs))
        values = (((name, self._value(name, sample)) for name in names) for sample in samples)
        return Store.write(self._scratch.new("tensors"), values)


def _common_shape(store: Store, name: str) -> list[int | None] | None:
    ranks = {len(store.shape(name, sample)) for sample in range(len(store))}
    return store.common_shape(name) if len(ranks) == 1 else None
