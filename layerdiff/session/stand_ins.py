"""What takes the place of the nodes that cannot simply be run: random ones, and operators that the oracle lacks."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
from onnx import helper

from layerdiff.backends.capabilities import Oracle
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.graph.cut import declare_tensor
from layerdiff.graph.draws import Noise, draws, random_nodes
from layerdiff.graph.mark import likely_type
from layerdiff.graph.model import Model, Node
from layerdiff.graph.nested import nodes_within
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.judgement import Reason, Why
from layerdiff.numerics.formats import is_unquantized_float, widen
from layerdiff.numerics.ops.base import Call, Computed, Kernel
from layerdiff.numerics.ops.draws import draw
from layerdiff.session.functions import SHIPPED, Function, load_functions


@dataclass(frozen=True)
class SameNoise:
    """These nodes are random, or hold random ones, and both sides were given the same noise for them."""

    nodes: Sequence[str]
    seed: int


class StandIns:
    """For the models of one session, and all that are made from them.

    `both_live` says that both sides run here, and so can be given the same noise.
    """

    def __init__(
        self, models: Sequence[Model], options: Options, oracle: Callable[[], Oracle], *, both_live: bool
    ) -> None:
        self.random = random_nodes(models[0])
        self._fixed: weakref.WeakKeyDictionary[Model, Model | None] = weakref.WeakKeyDictionary()
        self._noise = Noise(options.seed, models) if any(map(random_nodes, models)) else None
        try:
            for model in models:
                self.with_fixed_noise(model)
        except InputError:  # its opset is too old to say that in, and cannot be raised
            self._noise = None
        self.same_noise = both_live and self._noise is not None

        self.offered = load_functions([each for each in options.ops if each not in options.op_libraries])
        self._lacking = {kind for model in models for kind in _lacking_operators(model, oracle)}
        known = load_functions([str(SHIPPED)]) | self.offered if self._lacking else {}
        self._functions = {kind: known[kind[1]] for kind in self._lacking if kind[1] in known}
        self.any_custom, self.any_functions = bool(self._lacking), bool(self._functions)

    def with_fixed_noise(self, model: Model) -> Model:
        if self._noise is None:
            return model
        if model not in self._fixed:
            fixed = self._noise.fixed_in(model)
            self._fixed[model] = None if fixed is model else fixed  # a key that is its own value would never go
        return self._fixed[model] or model

    def small_with_fixed_noise(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """For a graph that an evaluator made."""
        return self._noise.fixed_in(Model(proto, Path(), "a node")).proto if self._noise else proto

    def function_for(self, node: Node) -> Function | None:
        return self._functions.get((node.domain, node.op))

    def custom_operators(self, model: Model, node: Node) -> list[Node]:
        """This node, or those inside it, as far as the oracle lacks their operators."""
        inner = nodes_within(model, node) if self._lacking else ()
        return [each for each in inner if (each.domain, each.op) in self._lacking]

    def computed(self, model: Model) -> list[Node]:
        """The nodes that a function computes, or whose bodies need no more than such functions."""
        custom = ((node, self.custom_operators(model, node)) for node in model.nodes if self._functions)
        return [node for node, inner in custom if inner and all(map(self.function_for, inner))]

    def opaque(self, model: Model) -> list[Node]:
        """The nodes that neither the oracle nor a function can run."""
        return [node for node in model.nodes if not all(map(self.function_for, self.custom_operators(model, node)))]

    def kernel(self, model: Model, node: Node) -> Kernel | None:
        """For the evaluator."""
        if function := self.function_for(node):
            return partial(_by_function, function, model, node)
        if node.standard and (node.domain, node.op) in self._lacking:  # a later opset's namesake may be another thing
            return partial(_unknowable, Why.NO_EVALUATOR)
        if self._noise and self.same_noise and draws(model, node):
            dtype = helper.tensor_dtype_to_np_dtype(asked) if (asked := node.attributes.get("dtype")) else None
            return partial(draw, pool=self._noise.pool(node), dtype=dtype)
        return partial(_unknowable, Why.RANDOM) if not self.same_noise and node in self.random else None


def _by_function(function: Function, model: Model, node: Node, call: Call) -> Computed:
    results = [widen(each) for each in function.compute(model, node, call.inputs)]
    return Computed(results, probe=any(map(is_unquantized_float, results)))


def _unknowable(why: Why, call: Call) -> Computed:
    raise CannotReplay(Reason(why))


def _lacking_operators(model: Model, oracle: Callable[[], Oracle]) -> list[tuple[str, str]]:
    """By domain and name. The oracle is asked only about those that are neither ONNX's nor the model's own."""
    kinds: Mapping[tuple[str, str], Node] = {
        (each.domain, each.op): each for node in model.nodes for each in nodes_within(model, node)
    }
    return [
        kind
        for kind, node in kinds.items()
        if model.function_of(node) is None
        and not onnx.defs.has(node.op, model.opsets.get(node.domain, 1), node.domain)
        and oracle().lacks(_alone(model, node))
    ]


def _alone(model: Model, node: Node) -> onnx.ModelProto:
    types = {name: likely_type(model, name) for name in node.reads if name in model.specs}
    unknown = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT)
    inputs = [declare_tensor(name, types.get(name, unknown), None) for name in node.reads]
    graph = helper.make_graph([node.proto], "alone", inputs, [onnx.ValueInfoProto(name=name) for name in node.writes])
    opsets = [helper.make_opsetid(*each) for each in ({node.domain: 1} | model.opsets).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=max(model.proto.ir_version, 4))
