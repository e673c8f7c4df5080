"""A model's own graph and the bodies of its nodes, read as one."""

from collections import defaultdict
from functools import cached_property

from layerdiff.core.vocabulary import Precision
from layerdiff.graph.float_types import convertible, format_of
from layerdiff.graph.model import Model, Node, subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.graph.within import as_model
from layerdiff.numerics.formats import Array


class AllGraphs:
    """Two bodies may use one name for their own tensors or nodes. Here such a name stands for both.

    `closed` are the nodes with a body that cannot be read as a model, and so cannot be converted either.
    """

    def __init__(self, model: Model) -> None:
        self.models, self.closed = [model], list[Node]()
        for graph in self.models:  # it grows meanwhile
            for node in graph.nodes:
                bodies = [as_model(graph, body) for body in subgraphs(node.proto)]
                self.models += filter(None, bodies)
                self.closed += [] if all(bodies) else [node]
        self.nodes = [node for graph in self.models for node in graph.nodes]
        self.writers: dict[str, list[Node]] = defaultdict(list)
        self.readers: dict[str, list[Node]] = defaultdict(list)  # a body's own nodes, and not the one around it
        self._homes: dict[str, Model] = {}
        for graph in self.models:
            self._homes |= dict.fromkeys((*graph.initializers, *graph.tensors), graph)
        for node in self.nodes:
            for name in node.writes:
                self.writers[name].append(node)
            for name in dict.fromkeys(filter(None, node.inputs)):
                self.readers[name].append(node)

    def value(self, name: str) -> Array | None:
        """Of an initializer or a Constant, seen through nodes that only cast or move it."""
        while (nodes := self.writers.get(name)) and nodes[0].op in ("Cast", "CastLike", "Identity", "Expand"):
            name = nodes[0].inputs[0]
        return self._homes[name].value(name) if name in self._homes else None

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Of an initializer."""
        home = self._homes.get(name)
        return tuple(home.initializers[name].dims) if home and name in home.initializers else None

    @cached_property
    def static(self) -> set[str]:
        """As a model's, and what bodies compute from those alone."""
        names = {name for graph in self.models for name in graph.static}
        for node in self.nodes:
            if not node.has(Trait.RANDOM) and names.issuperset(node.reads):
                names.update(node.writes)
        return names

    def is_static(self, node: Node) -> bool:
        return self.static.issuperset(node.writes)

    def convertible(self, precision: Precision) -> dict[str, Node]:
        """By name."""
        return {node.name: node for graph in self.models for node in convertible(graph, precision)}

    @cached_property
    def formats(self) -> dict[str, Precision]:
        """By name, what each node that writes or reads floats computes in."""
        found = {}
        for graph in self.models:
            for node in graph.nodes:
                formats = (format_of(graph, name) for name in (*node.writes[:1], *node.inputs))
                if precision := next(filter(None, formats), None):
                    found[node.name] = precision
        return found

    def unconvertible(self, precision: Precision) -> list[Node]:
        """The nodes that may compute in floats, and that a conversion to this format passes over."""
        chosen = self.convertible(precision)

        def computes(graph: Model, node: Node) -> bool:
            if node.has(Trait.READS_SHAPE, Trait.FIXED_TYPES, Trait.QUANTIZED) or any(subgraphs(node.proto)):
                return node in self.closed
            specs = [graph.specs[name] for name in node.writes]
            is_untyped = any(spec.tensor and spec.dtype is None for spec in specs)
            return is_untyped or (self.formats.get(node.name, precision) is not precision and specs[0].tensor)

        return [
            node
            for graph in self.models
            for node in graph.nodes
            if node.name not in chosen and not self.is_static(node) and computes(graph, node)
        ]
