"""The nodes inside a node."""

from collections.abc import Iterable, Iterator

from layerdiff.graph.model import Model, Node, subgraphs

_MOST_TRIPS = 100_000  # exporters give a while loop the largest count that there is


def nodes_within(model: Model, node: Node) -> Iterator[Node]:
    """The node itself, and then all in its subgraphs and in the model's functions that it calls, however deep."""
    pending, called = [node], set()
    while pending:
        yield (each := pending.pop())
        pending += [Node(inner) for graph in subgraphs(each.proto) for inner in graph.node]
        if (function := model.function_of(each)) and id(function) not in called:
            called.add(id(function))
            pending += map(Node, function.node)


def count_nodes(model: Model, node: Node) -> int:
    """Those inside a node or, if it has none, itself."""
    return max(sum(1 for _ in nodes_within(model, node)) - 1, 1)


def may_never_end(model: Model) -> bool:
    """Whether it has a Loop that other values in its inputs could keep going."""

    def is_bounded(loop: Node) -> bool:
        count = loop.inputs[0]
        if loop.name not in model.by_name or count not in model.static:
            return False
        value = model.value(count)  # None if it follows from a shape
        return value is None or value.item() <= _MOST_TRIPS

    inner = (each for node in model.nodes for each in nodes_within(model, node))
    return any(each.op == "Loop" and not is_bounded(each) for each in inner)


def holders_of(model: Model, inner: Node, nodes: Iterable[Node]) -> list[Node]:
    """Those of these nodes that are this one, or have it inside."""
    return [node for node in nodes if any(each.writes == inner.writes for each in nodes_within(model, node))]
