"""An edit of a whole model, made in the bodies of its If, Loop and Scan nodes too."""

from collections.abc import Callable, Mapping

import onnx

from layerdiff.graph import weights
from layerdiff.graph.bodies import Body
from layerdiff.graph.cut import declare_tensor
from layerdiff.graph.lift import taken_from_outside
from layerdiff.graph.model import Model, graphs, subgraphs

Edit = Callable[[Model], Model]


def everywhere(model: Model, edit: Edit) -> Model:
    """`edit` gets each body as a model, and last the model itself. It must keep their inputs and outputs."""
    if not any(any(subgraphs(node.proto)) for node in model.nodes):
        return edit(model)
    proto, fresh = model.copy_proto(), model.namer()
    for node in proto.graph.node:
        for graph in subgraphs(node):
            if (alone := as_model(model, graph)) is not None:
                _put_back(graph, everywhere(alone, edit), fresh)
    return edit(Model(proto, model.folder, model.label))


def as_model(model: Model, graph: onnx.GraphProto) -> Model | None:
    """A body of one of the model's nodes. What it takes from outside becomes further inputs.

    None if the type of one is not known, or if it returns what is not its own.
    """
    proto = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4), graph=graph, opset_import=model.proto.opset_import
    )
    for name in taken_from_outside(Body.of(graph)):
        spec = model.specs.get(name)
        if spec is None or spec.dtype is None or not spec.tensor or spec.optional:
            return None
        sizes = None if spec.shape is None else [size if isinstance(size, int) else None for size in spec.shape]
        proto.graph.input.append(declare_tensor(name, spec.dtype, sizes))
    own = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    return Model(proto, model.folder, model.label) if own.issuperset(each.name for each in graph.output) else None


def _put_back(graph: onnx.GraphProto, edited: Model, fresh: Callable[[str], str]) -> None:
    """A name that the edit made up may be in use in a graph around this one."""
    before = _defined(graph)
    new = edited.copy_proto().graph
    _rename(new, {name: fresh(name) for name in _defined(new) if name not in before})
    for tensor in filter(weights.is_external, new.initializer):
        weights.take_in(tensor, edited.folder)
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(new, field))


def _defined(graph: onnx.GraphProto) -> dict[str, None]:
    stored = (tensor.name for each in graphs(graph) for tensor in each.initializer)
    written = (name for each in graphs(graph) for node in each.node for name in node.output)
    return dict.fromkeys(filter(None, (*stored, *written)))


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for each in graphs(graph):
        for value in (*each.initializer, *each.value_info, *each.output):
            value.name = names.get(value.name, value.name)
        for node in each.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
