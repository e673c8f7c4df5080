"""The nodes inside a node."""

from collections.abc import Iterator

from layerdiff.graph.model import Model, Node, subgraphs


def nodes_within(model: Model, node: Node) -> Iterator[Node]:
    """The node itself, and then all in its subgraphs and in the model's functions that it calls, however deep."""
    uncalled = {(each.domain, each.name, each.overload): each for each in model.proto.functions}
    pending = [node]
    while pending:
        yield (each := pending.pop())
        pending += [Node(inner) for graph in subgraphs(each.proto) for inner in graph.node]
        if function := uncalled.pop((each.proto.domain, each.op, each.proto.overload), None):
            pending += map(Node, function.node)
