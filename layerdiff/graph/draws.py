"""Random operators, and a graph in which they draw the same noise on every runtime."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.model import Model, Node, graphs
from layerdiff.graph.nested import nodes_within
from layerdiff.graph.operators import Trait
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.splice import with_nodes
from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.draws import DEFAULT_RATIO, POOL, pool_of

_FIRST_OPSET_WITH_OPEN_SLICE = 10
_FIRST_OPSET_WITH_ALLOWZERO = 14
_FIRST_OPSET_WITH_CASTLIKE = 15
_ADDED_TO_NAMES = re.compile(r"^cut\d+/|(__\d+)+$")  # by `side_by_side`, and by ONNX's inliner


def draws(model: Model, node: Node) -> bool:
    """Whether this node itself is random. A Dropout is, unless it is known not to be training."""
    if not node.standard:
        return False
    if node.op == "Dropout" and (mode := node.padded_inputs(3)[2]):
        training = None if isinstance(node, InnerNode) else model.value(mode)
        return training is None or bool(training)
    return node.has(Trait.RANDOM)


def random_nodes(model: Model) -> list[Node]:
    """The nodes of the main graph that are random, or that hold such a node in a subgraph or a function."""
    return [node for node in model.nodes if any(_draws_within(model, node))]


def _draws_within(model: Model, node: Node) -> Iterator[Node]:
    inner = list(nodes_within(model, node))
    never = {each.outputs[0] for each in inner if each.op == "Constant" and _is_false(each)}
    return (each for each in inner if draws(model, each) and each.padded_inputs(3)[2] not in never)


def _is_false(constant: Node) -> bool:
    value = constant.attributes.get("value")
    return bool(value and value.data_type == TensorProto.BOOL and not numpy_helper.to_array(value).any())


def ignores_values(node: Node) -> bool:
    """Whether a random node takes no more than a shape from its operands."""
    return node.standard and node.op.startswith("Random")


class Noise:
    """A pool of numbers for each random node of these models.

    A node is known by its result or else by its name, so it draws the same in a cut, a copy or a converted file.
    """

    def __init__(self, seed: int, models: Sequence[Model]) -> None:
        self._seed = seed
        self._by_result: dict[str, str] = {}
        self._by_name: dict[str, str] = {}
        for model in models:
            for node in (each for outer in model.nodes for each in _draws_within(model, outer)):
                key = self._by_result[_bare(node.outputs[0])] = self._key(node)
                if node.name:
                    self._by_name.setdefault(_bare(node.name), key)
            self._follow_calls(model)

    def _follow_calls(self, model: Model) -> None:
        """Once it is inlined, what a function returns has the name that its caller gave it."""
        returned = {(each.domain, each.name): each.output for each in model.proto.functions}
        for outer in model.nodes if returned else ():
            for call in reversed(list(nodes_within(model, outer))):
                for inside, outside in zip(returned.get((call.proto.domain, call.op), ()), call.outputs, strict=False):
                    if _bare(inside) in self._by_result:
                        self._by_result.setdefault(_bare(outside), self._by_result[_bare(inside)])

    def _key(self, node: Node) -> str:
        result = _bare(node.outputs[0])
        return self._by_result.get(result) or self._by_name.get(_bare(node.name), result)

    def pool(self, node: Node) -> Array:
        return pool_of(node.op, node.attributes, self._seed, self._key(node))

    def fixed_in(self, model: Model) -> Model:
        """The model with no random node left, and the same names for its tensors."""
        if not random_nodes(model):
            return model
        if holding := _functions_with_draws(model):  # only a caller knows their types and attributes
            model = model.derive(inliner.inline_selected_functions(model.proto, holding))
        if model.opset < _FIRST_OPSET_WITH_OPEN_SLICE:
            model = raise_opset(model, _FIRST_OPSET_WITH_OPEN_SLICE)
        types, fresh = _element_types(model), model.namer()

        def spelled(proto: onnx.NodeProto) -> list[onnx.NodeProto]:
            node = Node(proto)
            return (
                _Spelling(node, self.pool(node), model.opset, types, fresh).nodes() if draws(model, node) else [proto]
            )

        return model.derive(with_nodes(model, spelled))


def _bare(name: str) -> str:
    return _ADDED_TO_NAMES.sub("", name)


def _functions_with_draws(model: Model) -> list[tuple[str, str]]:
    return [
        (function.domain, function.name)
        for function in model.proto.functions
        if any(any(_draws_within(model, Node(node))) for node in function.node)
    ]


def _element_types(model: Model) -> dict[str, int]:
    """Of the tensors in all of its graphs, where they can be inferred."""
    types: dict[str, int] = {}
    if any(len(list(nodes_within(model, node))) > 1 for node in random_nodes(model)):
        for graph in graphs(onnx.shape_inference.infer_shapes(model.proto).graph):
            declared = (*graph.input, *graph.output, *graph.value_info)
            types |= {each.name: each.type.tensor_type.elem_type for each in declared}
            types |= {each.name: each.data_type for each in graph.initializer}
    known = {name: spec.dtype for name, spec in model.specs.items() if spec.dtype is not None}
    return types | {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in known.items()}


class _Spelling:
    """The nodes that stand for one random node.

    What decides is computed in doubles, which no conversion to FP16 touches, so that it falls the same way there.
    """

    def __init__(
        self, node: Node, pool: Array, opset: int, types: Mapping[str, int], fresh: Callable[[str], str]
    ) -> None:
        self.node, self.pool, self.opset, self.types, self.fresh = node, pool, opset, types, fresh
        self._nodes: list[onnx.NodeProto] = []

    def nodes(self) -> list[onnx.NodeProto]:
        spell = {"Bernoulli": self._bernoulli, "Dropout": self._dropout, "Multinomial": self._multinomial}
        spell.get(self.node.op, self._numbers)()
        last = self._nodes[-1]
        last.output[0], last.name = self.node.outputs[0], self.node.name
        return self._nodes

    def _add(self, op: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        result = result or self.fresh(f"{self.node.outputs[0]}.noise{len(self._nodes)}")
        self._nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def _constant(self, values: Any, dtype: type = np.int64) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def _double(self, name: str) -> str:
        return self._add("Cast", name, to=TensorProto.DOUBLE)

    def _in_result_type(self, name: str, default: int = TensorProto.FLOAT, *, like: str = "") -> str:
        element = self.node.attributes.get("dtype") or self.types.get(like)
        if not element and like and self.opset >= _FIRST_OPSET_WITH_CASTLIKE:
            return self._add("CastLike", name, like)
        return self._add("Cast", name, to=element or default)

    def _noise(self, shape: str, size: str) -> str:
        """The pool, repeated and cut to size. Its Cast keeps a conversion from narrowing it, as it would a weight."""
        pool = self._add("Cast", self._constant(self.pool, np.float32), to=TensorProto.FLOAT)
        repeats = self._add("Add", self._add("Div", size, self._constant([POOL])), self._constant([1]))
        flat = self._add("Slice", self._add("Tile", pool, repeats), self._constant([0]), size)
        zeros: dict[str, Any] = {"allowzero": 1} if self.opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}
        return self._add("Reshape", flat, shape, **zeros)

    def _noise_like(self, name: str) -> str:
        return self._noise(self._add("Shape", name), self._add("Reshape", self._add("Size", name), self._constant([1])))

    def _numbers(self) -> None:
        if self.node.inputs:
            self._in_result_type(self._noise_like(self.node.inputs[0]), like=self.node.inputs[0])
        else:
            shape = self.node.attributes.get("shape", [])
            self._in_result_type(self._noise(self._constant(shape), self._constant([math.prod(shape)])))

    def _bernoulli(self) -> None:
        chance = self.node.inputs[0]
        hit = self._add("Less", self._double(self._noise_like(chance)), self._double(chance))
        self._in_result_type(hit, like=chance)

    def _dropout(self) -> None:
        data, ratio, training = self.node.inputs
        ratio = self._add(
            "Mul", self._double(ratio or self._constant(DEFAULT_RATIO, np.float32)), self._double(training)
        )
        dropped = self._add("Less", self._double(self._noise_like(data)), ratio)
        kept = self._add("Not", dropped, result="".join(self.node.outputs[1:]))
        share = self._add("Sub", self._double(self._constant(1, np.float32)), ratio)
        self._add("Mul", data, self._in_result_type(self._add("Div", self._double(kept), share), like=data))

    def _multinomial(self) -> None:
        logits, sizes = self.node.inputs[0], self._add("Shape", self.node.inputs[0])
        rows, classes = (self._add("Gather", sizes, self._constant([axis])) for axis in (0, 1))
        picks = self._constant([self.node.attributes.get("sample_size", 1)])
        shape = self._add("Concat", rows, picks, classes, axis=0)
        noise = self._noise(shape, self._add("Mul", self._add("Mul", rows, picks), classes))
        spread = self._add("Reshape", self._double(logits), self._constant([0, 1, -1]))
        best = self._add("ArgMax", self._add("Add", spread, self._double(noise)), axis=2, keepdims=0)
        self._in_result_type(best, TensorProto.INT32)
