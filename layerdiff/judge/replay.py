"""Computing a stretch again, exactly."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import helper

from layerdiff.data.store import Store, as_array
from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.float_types import format_of
from layerdiff.graph.model import Node, subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.judge.control import NotFollowed, Step, Unrolling
from layerdiff.judge.evaluate import CannotReplay, Evaluator, Source, least_trusted
from layerdiff.judge.integers import with_integer_bias
from layerdiff.judge.judgement import Reason, Why
from layerdiff.judge.stretch import Stretch
from layerdiff.numerics.formats import (
    FP32,
    Array,
    Format,
    is_unquantized_float,
    storage,
)
from layerdiff.numerics.ops import CONTRIB
from layerdiff.numerics.ops.base import FP32_UNIT, Algorithm, Computed, Convention
from layerdiff.numerics.ops.ties import NEAR_TIE

_WHOLE_TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIqQ"}  # bool and the integers
FEW_CONSTANTS = 8  # up to this many are parameters, such as scales and sizes, which runtimes keep exact


def multiplies(node: Node) -> bool:
    """Whether a GPU may run some of this node in TF32."""
    is_unknown = not node.standard and (node.domain, node.op) not in CONTRIB
    return node.has(Trait.PRODUCT, Trait.HOLDS_PRODUCTS) or is_unknown or any(subgraphs(node.proto))


def asked_for(computed: Computed) -> Algorithm | None:
    """A coarse algorithm that the node's own attributes permit on any hardware, such as activations in INT8."""
    coarse = (each for each in computed.algorithms if each.coarse and each.on_cpu)
    return next((each for each in coarse if each.name != NEAR_TIE), None)


def decides(node: Node) -> bool:
    """Whether a small change to a float input can change this node's result by a whole step."""
    if node.op == "Cast":
        return node.attributes.get("to") in _WHOLE_TYPES
    return (
        node.has(Trait.RANKS, Trait.STEPS, Trait.QUANTIZES)
        or node.op in ("NonMaxSuppression", "EfficientNMS_TRT", "Multinomial", "QGemm")
        or node.op.startswith("QLinear")
    )


class Replay:
    """One stretch on one sample, in float64. `walk` goes through it again in any other way."""

    def __init__(
        self, evaluator: Evaluator, stretch: Stretch, inputs: Store, sample: int, integer_bias: bool = False
    ) -> None:
        self.integer_bias = integer_bias
        self.evaluator, self.model, self.stretch = evaluator, evaluator.model, stretch
        self.feeds = {name: self._observed(name, inputs, sample) for name in stretch.sources}
        self.values: dict[str, Any] = {}  # the last node's inputs and outputs
        self.single = True  # only the last node can round
        self.fp32_unit = FP32.unit  # of the operator that FP32 kernels compute least closely
        self._inputs, self._sample = inputs, sample
        self.decided: dict[int, list[Any]] = {}  # the exact results of the decisions before the last node
        self.computed, self.source = Computed([]), Source.KERNEL  # of the last node
        self.by_runtime: dict[int, str] = {}  # the names of the nodes that ONNX Runtime evaluated, by their indices
        self.conventions: dict[Convention, Node] = {}  # those that would give another result, with the first such node
        self.asked: Algorithm | None = None  # by some node before the last
        self._met: dict[int, Node] = {}
        self._around = stretch.last  # the stretch's own node that is being computed
        self.folded = self._behind_constant_decisions()
        self.values = self.walk(self._exactly)

    def _observed(self, name: str, inputs: Store, sample: int) -> Any:
        store = inputs if name in inputs else self.stretch.store
        spec = self.model.specs.get(name)
        if name not in store:
            if spec and spec.optional:
                return None
            raise CannotReplay(Reason(Why.UNKNOWN_INPUT, name))
        value = store.get(name, sample)
        # Files and older engines hand integers back in other types.
        if spec and spec.dtype is not None and spec.dtype != value.dtype and spec.dtype.kind not in "OUS":
            return value if is_unquantized_float(np.zeros((), spec.dtype)) else value.astype(spec.dtype)
        return value

    def _behind_constant_decisions(self) -> set[int]:
        """A table of position buckets is full of exact ties. They fall as in FP32, in which a build folds it."""
        model, nodes = self.model, self.stretch.nodes[:-1]
        deciding = [node for node in nodes if decides(node) and not node.has(Trait.QUANTIZED)]
        results = [name for node in deciding if model.static.issuperset(node.writes) for name in node.writes]
        behind = model.behind(results, lambda name: name in self.feeds or name not in model.static)
        return {node.index for node in behind}

    def _fold(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        results = self.evaluator.values(node, operands)
        return [
            np.asarray(value, np.float32) if is_unquantized_float(value) and format_of(self.model, name) else value
            for name, value in zip(node.outputs, results, strict=False)
        ]

    def walk(self, step: Step, *, folding: bool = True) -> dict[str, Any]:
        """The last node's operands and results, with `step` computing each node that is not `folded`.

        It gets the nodes inside an If, a Loop, a Scan or a function in place of that node.
        """
        values, nodes = dict(self.feeds), self.stretch.nodes
        last_read = {name: position for position, node in enumerate(nodes) for name in node.reads}
        for position, node in enumerate(nodes):
            if unknown := [name for name in node.reads if name not in values and name not in self.model.initializers]:
                raise CannotReplay(Reason(Why.UNKNOWN_INPUT, unknown[0]))
            operands = {name: values[name] if name in values else self.model.weight(name) for name in node.reads}
            operands = with_integer_bias(self.model, node, operands) if self.integer_bias else operands
            if folding and node.index in self.folded:
                computed = self._fold(node, operands)
            else:
                computed = self._unrolled(step, node, operands)
            results = dict(zip(node.outputs, computed, strict=False))
            values |= results
            for name in (*node.reads, *node.outputs):
                if last_read.get(name, -1) <= position:
                    values.pop(name, None)
        return operands | results

    def _unrolled(self, step: Step, node: Node, operands: dict[str, Any]) -> list[Any]:
        bodies, self._around = self.evaluator.bodies, node
        if not bodies.of(node):
            return step(node, operands)
        try:
            return Unrolling(bodies, step).results(node, operands)
        except (NotFollowed, CannotReplay):
            if self.values or bodies.guessed_steps:  # the exact pass went through, so this one has changed a decision
                raise CannotReplay(Reason(Why.UNSEEN_TIE)) from None
        bodies.give_up(node)
        self.decided = {index: results for index, results in self.decided.items() if index >= 0}
        return step(node, operands)

    def _exactly(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        computed, source = self.evaluator.compute(node, operands)
        self._note(node, computed, source)
        rounds = computed.spread or computed.probe
        if rounds:
            self.fp32_unit = max(self.fp32_unit, computed.fp32_unit)
        if node is self.stretch.last:
            self.computed, self.source = computed, source
            return computed.values
        self.asked = self.asked or asked_for(computed)
        deciding = decides(node) and (any(map(is_unquantized_float, operands.values())) or node.has(Trait.QUANTIZED))
        if deciding:
            self.decided[node.index] = computed.values
        if deciding or (rounds and not self._is_plain_constant(node, computed)):
            self.single = False
        if rounds and self._is_plain_constant(node, computed):  # its rounding comes on top
            self.fp32_unit = FP32_UNIT
        return computed.values

    def _note(self, node: Node, computed: Computed, source: Source) -> None:
        self._met[id(node.proto)] = node
        self.conventions = dict.fromkeys(computed.conventions, node) | self.conventions
        if source is Source.RUNTIME:
            self.by_runtime[self._around.index] = self._around.name
        if isinstance(node, InnerNode):
            self.source = least_trusted(node, source, self.source)

    @property
    def met(self) -> Iterable[Node]:
        """The nodes that were computed, each once: those inside a body, and not the one around it."""
        return self._met.values()

    def _is_plain_constant(self, node: Node, computed: Computed) -> bool:
        """A weight that is cast, or a few numbers. A table that is computed, such as of sines, errs like any result."""
        if not self.model.static.issuperset(node.writes):
            return False
        return node.has(Trait.ROUNDS_ONCE) or as_array(computed.values[0]).size <= FEW_CONSTANTS

    def exact(self, name: str) -> Array:
        return as_array(self.values[name])

    def with_operands(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        return self.walk(lambda node, operands: self.evaluator.values(node, change(operands)))

    def may_read_otherwise(self, fmt: Format, fuses: bool) -> bool:
        """Whether the last node can have read other values than those that were seen, by a rounding to `fmt`.

        An operand may be rounded for it, or, on a side that `fuses`, reach it unrounded.
        """
        floats = [name for name in self.stretch.last.reads if is_unquantized_float(self.values[name])]
        if not self.single or (fuses and any(self._was_rounded(name, fmt) for name in floats)):
            return True
        return any(fmt not in storage(self.values[name]) for name in floats)

    def _was_rounded(self, name: str, fmt: Format) -> bool:
        """False only for an input that the format holds, and for what is picked from one."""
        while (node := self.model.producer.get(name)) is not None:
            if len(node.reads) != 1 or not (node.has(Trait.EXACT, Trait.CLAMPS) or node.op == "Cast"):
                return True
            [name] = node.reads
        value = self._inputs.get(name, self._sample) if name in self._inputs else None
        return not is_unquantized_float(value) or fmt not in storage(as_array(value))
