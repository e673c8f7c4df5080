"""Computing a stretch again, exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from layerdiff.data.store import Store, as_array
from layerdiff.graph.float_types import format_of
from layerdiff.graph.model import Node, subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.judge.evaluate import CannotReplay, Evaluator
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
from layerdiff.numerics.ops.base import FP32_UNIT, Computed

_WHOLE_TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIqQ"}  # bool and the integers
FEW_CONSTANTS = 8  # up to this many are parameters, such as scales and sizes, which runtimes keep exact


def multiplies(node: Node) -> bool:
    """Whether a GPU may run some of this node in TF32."""
    return node.has(Trait.PRODUCT, Trait.HOLDS_PRODUCTS) or not node.standard or any(subgraphs(node.proto))


def decides(node: Node) -> bool:
    """Whether a small change to a float input can change this node's result by a whole step."""
    if node.op == "Cast":
        return node.attributes.get("to") in _WHOLE_TYPES
    return (
        node.has(Trait.RANKS, Trait.STEPS, Trait.QUANTIZES)
        or node.op in ("NonMaxSuppression", "QGemm")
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
        results = self.evaluator.compute(node, operands)[0].values
        return [
            np.asarray(value, np.float32) if is_unquantized_float(value) and format_of(self.model, name) else value
            for name, value in zip(node.outputs, results, strict=False)
        ]

    def walk(self, step: Callable[[Node, dict[str, Any]], list[Any]], *, folding: bool = True) -> dict[str, Any]:
        """The last node's operands and results, with `step` computing each node that is not `folded`."""
        values, nodes = dict(self.feeds), self.stretch.nodes
        last_read = {name: node.index for node in nodes for name in node.reads}
        for node in nodes:
            if unknown := [name for name in node.reads if name not in values and name not in self.model.initializers]:
                raise CannotReplay(Reason(Why.UNKNOWN_INPUT, unknown[0]))
            operands = {name: values[name] if name in values else self.model.weight(name) for name in node.reads}
            operands = with_integer_bias(self.model, node, operands) if self.integer_bias else operands
            compute = self._fold if folding and node.index in self.folded else step
            results = dict(zip(node.outputs, compute(node, operands), strict=False))
            values |= results
            for name in (*node.reads, *node.outputs):
                if last_read.get(name, -1) <= node.index:
                    values.pop(name, None)
        return operands | results

    def _exactly(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        self.computed, self.source = self.evaluator.compute(node, operands)
        if self.computed.spread or self.computed.probe:
            self.fp32_unit = max(self.fp32_unit, self.computed.fp32_unit)
        if node is not self.stretch.last:
            deciding = decides(node) and (
                any(map(is_unquantized_float, operands.values())) or node.has(Trait.QUANTIZED)
            )
            if deciding:
                self.decided[node.index] = self.computed.values
            rounds = self.computed.spread or self.computed.probe
            if deciding or (rounds and not self._is_plain_constant(node, self.computed)):
                self.single = False
            if rounds and self._is_plain_constant(node, self.computed):  # its rounding comes on top
                self.fp32_unit = FP32_UNIT
        return self.computed.values

    def _is_plain_constant(self, node: Node, computed: Computed) -> bool:
        """A weight that is cast, or a few numbers. A table that is computed, such as of sines, errs like any result."""
        if not self.model.static.issuperset(node.writes):
            return False
        return node.has(Trait.ROUNDS_ONCE) or as_array(computed.values[0]).size <= FEW_CONSTANTS

    def exact(self, name: str) -> Array:
        return as_array(self.values[name])

    def with_operands(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        return self.walk(lambda node, operands: self.evaluator.compute(node, change(operands))[0].values)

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
