"""The nodes inside a node."""

from collections.abc import Iterator

from layerdiff.graph.model import Model, Node, subgraphs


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
