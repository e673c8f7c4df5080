"""One node's exact result, from the best evaluator that has it, and second opinions from the others."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from layerdiff.core.errors import BackendError
from layerdiff.graph.cut import wrap_node
from layerdiff.graph.model import Model, Node, graphs, subgraphs
from layerdiff.graph.operators import Trait, traits_of
from layerdiff.judge.integers import unsigned_weights
from layerdiff.judge.judgement import Reason, Why
from layerdiff.numerics.formats import FP32, is_unquantized_float, widen
from layerdiff.numerics.ops import ANY_TYPE, CONTRIB, KERNELS
from layerdiff.numerics.ops.base import FP32_UNIT, Algorithm, Call, Computed, Kernel, Unsupported
from layerdiff.numerics.stats import rms

RunSmall = Callable[[onnx.ModelProto, Mapping[str, Any]], dict[str, Any]]
StandIn = Callable[[Node], Kernel | None]  # for a node that has no meaning of its own: a plugin, or a random one

_REFERENCE_FIRST = ("reference", "runtime")
_RUNTIME_FIRST = ("runtime", "reference")
_PLAIN_ARITHMETIC = ("Add", "Sub", "Mul")
_SMALL = 20_000  # elements; the rest of `onnx.reference` loops over them in Python


class CannotReplay(Exception):
    """No exact result can be had."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


def is_random(model: Model, node: Node) -> bool:
    inner = [each.op_type for graph in subgraphs(node.proto) for nested in graphs(graph) for each in nested.node]
    if node.op == "Dropout" and len(node.inputs) > 2 and node.inputs[2]:
        training = model.value(node.inputs[2])
        return training is None or bool(training)
    return any(Trait.RANDOM in traits_of(op) for op in (node.op, *inner))


def _quick_in_reference(node: Node) -> bool:
    """Whether `onnx.reference` computes it on whole arrays, and with at most one rounding."""
    return node.has(Trait.EXACT, Trait.ROUNDS_ONCE) and not node.has(Trait.SLOW_REFERENCE)


def _kernel_for(node: Node, values: Mapping[str, Any]) -> Kernel | None:
    if node.standard and node.op in KERNELS:
        return KERNELS[node.op] if node.op in ANY_TYPE or is_unquantized_float(values[node.inputs[0]]) else None
    return CONTRIB.get((node.domain, node.op))


class Evaluator:
    """layerdiff's float64 kernels come first, then `onnx.reference` where it is quick, then ONNX Runtime."""

    def __init__(self, model: Model, run_small: RunSmall, stand_in: StandIn = lambda _: None) -> None:
        self.model, self._run_small, self._stand_in = model, run_small, stand_in

    def call(self, node: Node, values: Mapping[str, Any]) -> Call:
        inputs = [widen(values[name]) if name else None for name in node.inputs]
        return Call(node.op, inputs, node.attributes, self.model.opset, len(node.outputs))

    def compute(self, node: Node, values: Mapping[str, Any]) -> tuple[Computed, str]:
        """The result, and which evaluator gave it."""
        if given := self._stand_in(node):
            return given(self.call(node, values)), "stand-in"
        if is_random(self.model, node):
            raise CannotReplay(Reason(Why.RANDOM))
        if kernel := _kernel_for(node, values):
            try:
                return kernel(self.call(node, values)), "kernel"
            except (Unsupported, ValueError, IndexError, TypeError, ZeroDivisionError):
                pass  # another evaluator has this form, or says what is wrong with it
        data = next((values[name] for name in node.reads), None)
        whole_arrays = _quick_in_reference(node) or (node.op in _PLAIN_ARITHMETIC and not is_unquantized_float(data))
        order = _REFERENCE_FIRST if node.standard and whole_arrays else _RUNTIME_FIRST
        for source in order:
            if (results := self.opinion(source, node, values)) is not None:
                return self._conditioned(node, values, results), source
        raise CannotReplay(Reason(Why.NO_EVALUATOR))

    def _conditioned(self, node: Node, values: Mapping[str, Any], results: list[Any]) -> Computed:
        y = results[0]
        if node.standard and node.has(Trait.EXACT):
            return Computed(results)
        if node.standard and node.has(Trait.ROUNDS_ONCE):
            spread = (lambda: 2 * np.abs(widen(y))) if is_unquantized_float(y) else None
            return Computed(results, spread, fp32_unit=FP32.unit if node.op == "Cast" else FP32_UNIT)
        computed = Computed(results, probe=any(map(is_unquantized_float, results)))
        if node.has(Trait.SAMPLES) and is_unquantized_float(
            y
        ):  # a position is an FP32 number too, and far ones are coarse
            x = values[node.inputs[0]]
            reach = FP32_UNIT * max(x.shape, default=1) / 2
            computed.algorithms.append(
                Algorithm("interpolation", lambda u: (4 * u + reach) * (np.abs(widen(y)) + rms(widen(x))))
            )
        return computed

    def opinion(
        self, source: str, node: Node, values: Mapping[str, Any], *, as_given: bool = False
    ) -> list[Any] | None:
        """The node's outputs by `onnx.reference` or by ONNX Runtime; None where that one cannot give them."""
        if source == "runtime" and not as_given:
            node, values = unsigned_weights(node, values) or (node, values)
        quick = node.standard and (_quick_in_reference(node) or node.op in _PLAIN_ARITHMETIC)
        if (
            source == "reference"
            and not quick
            and (
                node.op == "Loop"
                or sum(np.size(values[name]) for name in node.reads if _is_array(values[name])) > _SMALL
            )
        ):
            return None
        feeds = {name: values[name] for name in node.reads if values[name] is not None}
        takes_any_float = node.has(Trait.EXACT) and not node.has(Trait.SLOW_REFERENCE, Trait.QUANTIZES)
        if source == "reference" and takes_any_float:
            if len({value.dtype for value in feeds.values() if is_unquantized_float(value)}) > 1:
                feeds = {name: widen(value) for name, value in feeds.items()}
        else:
            feeds = {name: self._as_declared(node, name, value) for name, value in feeds.items()}
        proto = wrap_node(self.model, node, feeds)
        try:
            if source == "runtime":
                results = self._run_small(proto, feeds)
            else:
                feeds |= {name: None for name in node.reads if name not in feeds}
                results = dict(zip(node.writes, ReferenceEvaluator(proto).run(None, feeds), strict=True))
        except BackendError:
            return None
        except Exception:  # `onnx.reference` raises whatever NumPy raised
            if source == "runtime":
                raise
            return None
        return [np.asarray(x) if isinstance(x := results.get(name), np.generic) else x for name in node.outputs]

    def _as_declared(self, node: Node, name: str, value: Any) -> Any:
        """A float in the model's own type or, where nothing inside the node pins that, in at least FP32."""
        if isinstance(value, list):
            return [item.astype(np.float32) if getattr(item, "dtype", None) == np.float64 else item for item in value]
        if not is_unquantized_float(value):
            return value
        spec = self.model.specs.get(name)
        dtype = np.dtype(np.float32) if spec is None or spec.dtype is None else spec.dtype
        pinned = not node.standard or any(subgraphs(node.proto)) or node.op in ("CastLike", "BitCast")
        return np.asarray(value, dtype if pinned or dtype.itemsize > 2 else np.float32)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)
