"""The same place in each repeat of a block, found by the graph around it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.model import Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.origin import module_of, pattern_of

_FURTHEST = 12  # nodes; from the start of a spelled-out norm to the products after it, with Casts between
Neighbours = Callable[[Node], list[Node]]


@dataclass(frozen=True)
class _Surroundings:
    """On each side of a node: its neighbours' operators, and the nearest products, which tell two norms apart."""

    before: Hashable
    after: Hashable

    def is_like(self, other: "_Surroundings") -> bool:
        """One side is enough, since the first repeat begins otherwise, and the last ends otherwise."""
        return self.before == other.before or self.after == other.after


def repeats_of(graphs: AllGraphs, tensors: Iterable[str]) -> dict[str, str]:
    """The other tensors that have the place of one of these, each with the first such one."""
    places, given = _Places(graphs), dict.fromkeys(tensors)
    wanted: dict[Hashable, dict[_Surroundings, str]] = {}
    for name in given:
        for node in places.working(graphs.writers.get(name, ())):
            wanted.setdefault((places.kind(node), node.outputs.index(name)), {}).setdefault(places.around(node), name)
    found = {}
    for node in places.working(graphs.nodes) if wanted else ():
        for position, name in enumerate(node.outputs):
            if name and name not in given and (known := wanted.get((places.kind(node), position))):
                here = places.around(node)
                if like := next((tensor for there, tensor in known.items() if here.is_like(there)), None):
                    found[name] = like
    return found


def multiplies(node: Node) -> bool:
    return node.has(Trait.PRODUCT, Trait.HOLDS_PRODUCTS)


class _Places:
    def __init__(self, graphs: AllGraphs) -> None:
        self.graphs = graphs

    def working(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if not self.graphs.is_static(node)]

    def kind(self, node: Node) -> Hashable:
        """Queries, keys and values have weights of one shape, so only a module's name can tell those apart."""
        attributes = sorted(
            (key, str(x)) for key, x in node.attributes.items() if isinstance(x, int | float | str | list)
        )
        module = module_of(node) if multiplies(node) else None
        operands = tuple((name in self.graphs.static, self.graphs.stored_shape(name)) for name in node.inputs)
        return node.op, tuple(attributes), operands, pattern_of(module or "")

    def around(self, node: Node) -> _Surroundings:
        return _Surroundings(self._side(node, self._feeders), self._side(node, self._readers))

    def _feeders(self, node: Node) -> list[Node]:
        return self.working(each for name in node.inputs for each in self.graphs.writers.get(name, ()))

    def _readers(self, node: Node) -> list[Node]:
        return self.working(each for name in node.writes for each in self.graphs.readers.get(name, ()))

    def _side(self, node: Node, neighbours: Neighbours) -> Hashable:
        level: Sequence[Node] = list(dict.fromkeys(neighbours(node)))
        ops = tuple(sorted(each.op for each in level))
        for _ in range(_FURTHEST):
            if any(map(multiplies, level)):
                break
            level = list(dict.fromkeys(further for each in level for further in neighbours(each)))
        return ops, tuple(sorted(str(self.kind(each)) for each in level if multiplies(each)))
