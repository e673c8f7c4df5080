"""An ONNX model, indexed. Large weights stay on disk, so that copies of the graph are cheap."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from layerdiff.core.errors import InputError
from layerdiff.data.spec import Spec
from layerdiff.graph import weights
from layerdiff.graph.contrib import signature_of
from layerdiff.graph.operators import Trait, traits_of
from layerdiff.graph.schema_types import complete_types
from layerdiff.numerics.formats import Array


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            yield attribute.g


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all that are nested in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def captured(node: onnx.NodeProto) -> list[str]:
    """The outer tensors that an If, a Loop or a Scan reads without listing them."""
    names = []
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *captured(inner))]
        names += [name for name in (*read, *(value.name for value in graph.output)) if name and name not in own]
    return names


def spec_of(value: onnx.ValueInfoProto, optional: bool = False) -> Spec:
    kind = value.type
    if kind.HasField("optional_type"):
        kind, optional = kind.optional_type.elem_type, True
    tensor = kind.tensor_type
    known = tensor.elem_type in helper.get_all_tensor_dtypes()
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Spec(
        value.name,
        helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None,
        shape if tensor.HasField("shape") else None,
        optional,
        kind.WhichOneof("value") in ("tensor_type", None),
    )


def drop_inputs(proto: onnx.ModelProto, names: Container[str]) -> None:
    _drop_named(proto.graph.input, names)


def drop_initializers(proto: onnx.ModelProto, names: Container[str]) -> None:
    _drop_named(proto.graph.initializer, names)


def _drop_named(values: Any, names: Container[str]) -> None:
    for index in reversed(range(len(values))):
        if values[index].name in names:
            del values[index]


class Node:
    """A node, for reading. `inputs` and `outputs` are positional, with "" for those that are left out.

    `reads` and `writes` name only real tensors, and `reads` has those too that a subgraph takes from outside.
    """

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        self.index = 0
        self.opset: int | None = None  # set only where it is not the model's
        self.name: str = proto.name
        self.op: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
        self.standard = not self.domain
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        self.writes = [name for name in self.outputs if name]
        self.reads = list(dict.fromkeys(name for name in (*self.inputs, *captured(proto)) if name))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [plain(item) for item in value]
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {item.name: plain(helper.get_attribute_value(item)) for item in self.proto.attribute if item.type}

    def has(self, *traits: Trait) -> bool:
        """Whether its operator has any of these traits."""
        return not traits_of(self.op).isdisjoint(traits)

    def padded_inputs(self, least: int) -> list[str]:
        """With optional inputs at the end spelled out as "", up to this length."""
        return self.inputs + [""] * (least - len(self.inputs))

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    def __str__(self) -> str:
        return f'{self.op} "{self.name}"'


class Model:
    """An ONNX model with indexes to read it by. It never changes: each edit gives a new one.

    It takes `proto` over, and gives its nodes unique names and an order in which they can run. External weights lie
    under `folder`. `label` is what messages call it.
    """

    def __init__(self, proto: onnx.ModelProto, folder: Path, label: str) -> None:
        self.proto, self.folder, self.label = proto, folder, label
        graph = proto.graph
        renamed = {name for each in graphs(graph) for name in name_nodes(each)}
        self.nodes = [Node(node) for node in graph.node]
        self.namesakes = [node for node in self.nodes if node.name in renamed]  # in the file, they shared a name
        self.misplaced: Node | None = None  # in the file, the first to come before a node that it reads from
        self.producer = {name: node for node in self.nodes for name in node.writes}
        self._sort()
        self.consumers: dict[str, list[Node]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            node.index = index
            for name in node.reads:
                self.consumers[name].append(node)
        self.by_name = {node.name: node for node in self.nodes}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [spec_of(value, value.name in self.initializers) for value in graph.input]
        self.outputs = list(dict.fromkeys(value.name for value in graph.output))
        self.opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}
        self.opset = self.opsets.get("", 1)

    def _sort(self) -> None:
        """As near to the file's order as can be. Graphsurgeon's sort recurses, and overflows on a long chain."""
        position = {id(node): index for index, node in enumerate(self.nodes)}
        sources = [{position[id(self.producer[n])] for n in node.reads if n in self.producer} for node in self.nodes]
        early = (self.nodes[index] for index, needed in enumerate(sources) if max(needed, default=-1) >= index)
        self.misplaced = next(early, None)
        if self.misplaced is None:
            return
        readers = defaultdict(list)
        for index, needed in enumerate(sources):
            for source in needed:
                readers[source].append(index)
        ready, order = [index for index, needed in enumerate(sources) if not needed], []
        while ready:
            index = heapq.heappop(ready)
            order.append(index)
            for reader in readers[index]:
                sources[reader].remove(index)
                if not sources[reader]:
                    heapq.heappush(ready, reader)
        if len(order) < len(self.nodes):
            stuck = next(node for node, needed in zip(self.nodes, sources, strict=True) if needed)
            raise InputError(f"{self.label} has a cycle at or above {stuck}. Export it again.")
        ordered = onnx.GraphProto(node=[self.nodes[index].proto for index in order])
        del self.proto.graph.node[:]
        self.proto.graph.node.extend(ordered.node)
        self.nodes = [Node(node) for node in self.proto.graph.node]
        self.producer = {name: node for node in self.nodes for name in node.writes}

    def copy_proto(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    def derive(self, proto: onnx.ModelProto) -> "Model":
        """A model made from this one, over the same weight files."""
        if proto.ir_version < 4:  # before that, every initializer had to be an input too
            proto.ir_version = 4
            drop_inputs(proto, self.initializers)
        return Model(proto, self.folder, self.label)

    def with_fed_initializers(self, fed: Container[str]) -> "Model":
        """An initializer that the samples override is an input like any other."""
        if not any(name in fed for name in self.initializers):
            return self
        proto = self.copy_proto()
        drop_initializers(proto, fed)
        return Model(proto, self.folder, self.label)

    def only_reader(self, name: str, op: str) -> Node | None:
        """The node that reads this tensor, if it is the only one and has this operator."""
        readers = self.consumers.get(name, [])
        return readers[0] if len(readers) == 1 and readers[0].op == op else None

    def function_of(self, node: Node) -> Any:
        """The model's own function that this node calls, or None."""
        return self._functions.get((node.proto.domain, node.op, node.proto.overload))

    @cached_property
    def _functions(self) -> dict[tuple[str, str, str], onnx.FunctionProto]:
        return {(each.domain, each.name, each.overload): each for each in self.proto.functions}

    def weight(self, name: str) -> Array:
        return weights.read(self.initializers[name], self.folder)

    def value(self, name: str) -> Array | None:
        """The value of an initializer or a Constant, seen through Identity nodes."""
        while (node := self.producer.get(name)) and node.op == "Identity":
            name = node.inputs[0]
        if name in self.initializers:
            return self.weight(name)
        if node and node.op == "Constant":
            tensor = weights.of_constant(node.proto)
            return None if tensor is None else numpy_helper.to_array(tensor)
        return None

    @cached_property
    def tensors(self) -> list[str]:
        return [name for node in self.nodes for name in node.writes]

    @cached_property
    def static(self) -> set[str]:
        """Tensors that depend on no input's values: weights, shapes, and what is computed from them."""
        names = set(self.initializers)
        for node in self.nodes:
            if node.has(Trait.READS_SHAPE) or (not node.has(Trait.RANDOM) and names.issuperset(node.reads)):
                names.update(node.writes)
        return names

    @cached_property
    def pinned(self) -> set[str]:
        """Tensors that an edit must leave their names and types: the outputs, and what subgraphs read."""
        return {*self.outputs, *(name for node in self.nodes for name in captured(node.proto))}

    @cached_property
    def live(self) -> set[int]:
        """The indices of the nodes that some output depends on."""
        return {node.index for node in self.behind(self.outputs)}

    @cached_property
    def declared_types(self) -> set[int]:
        """The element types of the inputs, the outputs, the initializers and the Casts, those inside bodies too."""
        types, nodes = set[int](), [node for function in self.proto.functions for node in function.node]
        for graph in graphs(self.proto.graph):
            types.update(tensor.data_type for tensor in graph.initializer)
            types.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
            nodes += graph.node
        types.update(item.i for node in nodes if node.op_type == "Cast" for item in node.attribute if item.name == "to")
        return types

    def hides_types(self, node: Node) -> bool:
        """Whether its results' types may be known only from a declaration. No conversion changes them."""
        if any(subgraphs(node.proto)):
            return True
        is_described = node.standard and onnx.defs.has(node.op)
        return not is_described and signature_of(node.proto) is None and self.function_of(node) is None

    def declared_results(self, graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        """For a graph that was made from this one: the declared types of what such nodes still write in it."""
        declared = {value.name: value.type.tensor_type.elem_type for value in self.proto.graph.value_info}
        outputs = {value.name for value in graph.output}
        return [
            helper.make_tensor_value_info(name, declared[name], None)
            for node in (graph.node if declared else ())
            for name in node.output
            if declared.get(name) and name not in outputs and name in self.producer
            if self.producer[name].op == node.op_type and self.hides_types(self.producer[name])
        ]

    @cached_property
    def specs(self) -> dict[str, Spec]:
        return self.infer()

    def infer(self, shapes: dict[str, tuple[int, ...]] | None = None) -> dict[str, Spec]:
        """Every tensor's type and shape, as far as ONNX can infer them from these input shapes."""
        proto = self.copy_proto()
        for value in proto.graph.input:
            if shapes and value.name in shapes and value.type.HasField("tensor_type"):
                value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name]))
        try:
            graph = onnx.shape_inference.infer_shapes(proto, data_prop=bool(shapes)).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            graph = proto.graph
        specs = dict.fromkeys(self.tensors, Spec("", None, None))
        specs |= {value.name: spec_of(value) for value in (*graph.output, *graph.value_info, *graph.input)}
        for name, tensor in self.initializers.items():
            specs[name] = Spec(name, helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))
        complete_types((node.proto for node in self.nodes), self.opset, specs)
        return specs

    def behind(self, tensors: Iterable[str], known: Callable[[str], bool] = lambda _: False) -> list[Node]:
        """The nodes that compute `tensors` from those that are `known`, in graph order."""
        found: dict[int, Node] = {}
        pending = list(tensors)
        while pending:
            node = self.producer.get(pending.pop())
            if node and node.index not in found:
                found[node.index] = node
                pending += [name for name in node.reads if not known(name)]
        return [found[index] for index in sorted(found)]

    def reach(self, tensors: Iterable[str]) -> set[str]:
        """These tensors, and all that depend on them."""
        found = set(tensors)
        pending = list(found)
        while pending:
            for node in self.consumers.get(pending.pop(), ()):
                new = [name for name in node.writes if name not in found]
                pending += new
                found.update(new)
        return found

    @cached_property
    def ranked(self) -> set[str]:
        """The tensors whose rows a near-tie can put in another order."""
        return self.reach(name for node in self.nodes if node.has(Trait.REORDERS) for name in node.writes)

    def namer(self) -> Callable[[str], str]:
        """A source of names that nothing in this model has."""
        taken = set(self.by_name)
        for graph in graphs(self.proto.graph):
            taken.update(value.name for value in (*graph.input, *graph.initializer))
            taken.update(name for node in graph.node for name in node.output)

        def fresh(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        return fresh


def name_nodes(graph: onnx.GraphProto) -> Iterator[str]:
    """Yields the new names of the nodes that had one already."""
    uses = Counter(node.name for node in graph.node)
    taken = set(uses)
    for node in graph.node:
        if not node.name or uses[node.name] > 1:
            name = f"node_of_{next(filter(None, node.output), node.op_type)}"
            while name in taken:
                name += "_"
            taken.add(name)
            if node.name:
                yield name
            node.name = name


def trivial_model() -> Model:
    """One node that every runtime has, to see whether one starts."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "trivial", [x], [y])
    return Model(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), Path.cwd(), "a Relu"
    )
