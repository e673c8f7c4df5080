"""What can be judged on its own."""

from collections.abc import Container
from dataclasses import dataclass

from layerdiff.data.store import Store
from layerdiff.graph.cut import sources
from layerdiff.graph.model import Model, Node
from layerdiff.graph.nested import count_nodes

LONG_STRETCH = 5  # nodes; a shorter one is about what a runtime fuses anyway, such as a Conv, a norm and a Relu


@dataclass(frozen=True)
class Stretch:
    """A node, with the unobserved nodes before it. Mostly there are none, and it is that node alone.

    `store` holds its targets and, but for the model's inputs, its sources, all from one build.
    """

    nodes: list[Node]
    targets: list[str]  # observed outputs of the last node
    sources: list[str]
    store: Store
    working: list[Node]  # the nodes that act on the inputs' values, and could be blamed
    length: int  # of those, with each body counted by its nodes

    @classmethod
    def of(cls, model: Model, targets: list[str], store: Store, known: Container[str]) -> "Stretch":
        def usable(name: str) -> bool:  # a sequence is stored flat, so nothing can be computed from it
            return name in known and (name not in model.outputs or model.specs[name].tensor)

        nodes = model.behind(targets, usable)
        live = [node for node in nodes[:-1] if not model.static.issuperset(node.writes)]
        working = [*live, nodes[-1]]
        return cls(nodes, targets, sources(model, nodes), store, working, sum(count_nodes(model, n) for n in working))

    @property
    def names(self) -> list[str]:
        """Of the nodes that could be blamed."""
        return [node.name for node in self.working]

    @property
    def last(self) -> Node:
        return self.nodes[-1]
