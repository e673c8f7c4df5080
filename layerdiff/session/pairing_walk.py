"""Pairing ONNX tensors with a module's, by values. Names only break ties, since exporters mislabel what they fold.

The ONNX graph is evaluated node by node, going on from PyTorch's value wherever the two agree. Past a wrong node
nothing agrees. Then a pair is guessed, and kept only if the nodes after it turn that guess into PyTorch's next values.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from layerdiff.core.progress import Progress
from layerdiff.data.capture import Capture
from layerdiff.data.store import Store
from layerdiff.graph.model import Node
from layerdiff.graph.origin import module_of
from layerdiff.judge.evaluate import CannotReplay, Evaluator
from layerdiff.numerics.formats import Array, is_float, is_unquantized_float
from layerdiff.numerics.stats import distance

_LOST_AFTER = 16  # nodes without a pair; exporters spell no one operator in more
_GUESSES = 5  # of PyTorch's tensors, for one of ONNX's
_MOST_FAILURES = 3  # guesses in a row that found nothing; after that the two have parted for good
_FORGET_EVERY = 64  # nodes; dropping old values at each one would cost more than it frees
_PROBE_SIZE = 257  # elements compared before a whole tensor is read; a prime, so that it follows no axis


class Walk:
    """One pass over the ONNX graph on one sample. After `run`, `pairs` holds only pairs that values bore out."""

    def __init__(self, evaluator: Evaluator, capture: Capture, store: Store, sample: int, tolerance: float) -> None:
        self.evaluator, self.model, self.steps = evaluator, evaluator.model, capture.steps
        self.store, self.sample, self.tolerance = store, sample, tolerance
        self.pairs: dict[str, list[str]] = {}  # ONNX tensor to the steps that hold its values, the likeliest first
        self.claimed: dict[str, str] = {}  # step to ONNX tensor
        self.stuck: Node | None = None  # the first node that cannot run on its inputs
        self.values: dict[str, Any] = {}
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for key in self.steps:
            self._by_shape[store.shape(key, sample)].append(key)
        self._probes: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array], progress: Progress) -> None:
        model, failures, index = self.model, 0, 0
        self.values = dict(inputs)
        depth: dict[str, int] = {}
        last_read = {name: node.index for node in model.nodes for name in node.reads}
        while index < len(model.nodes):
            progress("Pairing PyTorch's tensors with ONNX's", index, len(model.nodes))
            node = model.nodes[index]
            index += 1
            results = self._compute(node, self.values)
            self.values |= results
            if not results and self.stuck is None and node.standard and self._ready(node, self.values):
                self.stuck = node
            for name in results:
                if name not in self.pairs and (keys := self._matches(node, name)):
                    self._pair(node, name, keys)
                elif name in self.pairs:
                    self.values[name] = self._value(self.pairs[name][0])
                settled = name in self.pairs or name in model.static
                depth[name] = 0 if settled else 1 + max((depth.get(each, 0) for each in node.reads), default=0)
                if depth[name] > (0 if name in model.outputs else _LOST_AFTER) and failures < _MOST_FAILURES:
                    anchor = self._anchor(name, depth)
                    depth[name] = 0
                    if anchor:
                        failures, index = 0, min(index, anchor.index)  # go over the nodes after it again
                    else:
                        failures += 1
            if index % _FORGET_EVERY == 0:
                old = index - 32 * _LOST_AFTER
                self.values = {name: x for name, x in self.values.items() if last_read.get(name, index) >= old}

    def _value(self, key: str) -> Array:
        return self.store.get(key, self.sample)

    def _ready(self, node: Node, values: Mapping[str, Any]) -> bool:
        return all(name in values or name in self.model.initializers for name in node.reads)

    def _compute(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self._ready(node, values):
            return {}
        operands = {name: values[name] if name in values else self.model.weight(name) for name in node.reads}
        try:
            with np.errstate(all="ignore"):
                results = self.evaluator.values(node, operands)
                return {
                    name: x.astype(np.float32) if is_unquantized_float(x) else x
                    for name, x in zip(node.outputs, results, strict=False)
                    if name
                }
        except CannotReplay:
            return {}

    def _equal(self, value: Any) -> Iterator[str]:
        """The steps that hold this value. One that says nothing, such as all zeros, has none."""
        if not isinstance(value, np.ndarray) or value.dtype.kind in "USO" or not value.size:
            return
        if (value == value.flat[0]).all() and (value.size > 1 or not is_float(value)):
            return
        stride = 1 + value.size // _PROBE_SIZE
        probe = value.reshape(-1)[::stride]
        for key in self._by_shape.get(value.shape, ()):
            if key not in self._probes:
                self._probes[key] = self._value(key).reshape(-1)[::stride].copy()
            if (
                is_float(self._probes[key]) == is_float(value)
                and distance(probe, self._probes[key]) <= 30 * self.tolerance
            ) and distance(value, self._value(key)) <= self.tolerance:
                yield key

    def _matches(self, node: Node, name: str) -> list[str]:
        value = self.values[name]
        producer = self.model.producer.get(node.inputs[0]) if node.inputs else None
        while node.op == "DequantizeLinear" and producer and producer.op in ("Clip", "Cast"):
            producer = self.model.producer.get(producer.inputs[0])
        if node.op == "DequantizeLinear" and producer and producer.op == "QuantizeLinear":
            # Two quantizers are the same one if they are given the same values, whatever they make of them.
            source = producer.inputs[0]
            given = self.values[source] if source in self.values else self.model.weight(source)
            keys = [
                key
                for key in self._by_shape.get(value.shape, ())
                if self.steps[key].quantizes and distance(given, self._value(f"{key}.in")) <= self.tolerance
            ]
            if keys:
                return [min(keys, key=lambda key: (distance(value, self._value(key)), key in self.claimed))]
        # A node that changes little, such as a fresh batch norm, is not the step before it.
        equal = () if name in self.model.static else self._equal(value)
        return [key for key in equal if key not in self.claimed or np.array_equal(value, self._value(key))]

    def _pair(self, node: Node, name: str, keys: list[str]) -> None:
        label = module_of(node)
        keys.sort(
            key=lambda key: (key in self.claimed or self.steps[key].op == "output", self.steps[key].module != label)
        )
        self.pairs[name], self.values[name] = keys, self._value(keys[0])
        self.claimed.setdefault(keys[0], name)

    def _frontier(self, sources: list[str]) -> dict[str, set[str]]:
        """The unpaired steps shortly after these ONNX tensors, each with the ones before it."""
        known = {key for keys in self.pairs.values() for key in keys}
        starts = {key for name in sources for key in self.pairs.get(name, ())}
        from_inputs = any(name not in self.model.producer for name in sources)
        found: dict[str, set[str]] = {}
        for key, step in self.steps.items():
            follows = any(parent in starts or parent in found for parent in step.parents)
            if key not in known and (follows or (from_inputs and known.isdisjoint(step.parents) and not found)):
                found[key] = set().union(*({parent, *found[parent]} for parent in step.parents if parent in found))
            if len(found) > 16 * _LOST_AFTER:
                break
        return found

    def _anchor(self, lost: str, depth: Mapping[str, int]) -> Node | None:
        """Pair the earliest tensor behind `lost` whose replacement puts the nodes after it right."""
        nodes = self.model.behind([lost], lambda name: not depth.get(name))
        sources = [
            name for node in nodes for name in node.reads if not depth.get(name) and name not in self.model.static
        ]
        frontier = self._frontier(sources)
        for at, node in enumerate(nodes):
            for name in (name for name in node.writes if is_unquantized_float(self.values.get(name))):
                shaped = [key for key in self._by_shape.get(self.values[name].shape, ()) if key in frontier]
                for key in shaped[:_GUESSES]:
                    if self._confirmed(name, key, nodes[at + 1 :], frontier):
                        self._pair(node, name, [key])
                        return node
        return None

    def _confirmed(self, name: str, key: str, after: list[Node], frontier: Mapping[str, set[str]]) -> bool:
        guess = self._value(key)
        values, changed = self.values | {name: guess}, {name}
        for node in after:
            if not changed.isdisjoint(node.reads):
                results = self._compute(node, values)
                values |= results
                changed.update(results)
                for value in results.values():
                    if any(key in frontier.get(each, ()) for each in self._equal(value)) and not _rearranged(
                        value, guess
                    ):
                        return True
        return False


def _rearranged(one: Array, other: Array) -> bool:
    """A Reshape of a wrong guess matches PyTorch's view of it, and proves nothing."""
    return one.size == other.size and np.array_equal(np.sort(one, None), np.sort(other, None))
