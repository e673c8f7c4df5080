"""Whether each node that a new opset touches still computes what it did. The whole original need not load for that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.backends.capabilities import Oracle
from layerdiff.core.errors import RunFailure
from layerdiff.data.store import as_array
from layerdiff.diagnosis.check.repair import Repair
from layerdiff.graph.cut import wrap_node
from layerdiff.graph.draws import random_nodes
from layerdiff.graph.model import Model, Node
from layerdiff.graph.nested import nodes_within
from layerdiff.graph.schema_types import schema_of
from layerdiff.numerics.stats import distance

SAME = 1e-4  # relative L2; a converted node may order its FP32 sums differently


@dataclass(frozen=True)
class Doubt:
    """Converted, this node `differs` from its meaning under `opset`, or else cannot be run to show that it does not."""

    node: Node
    opset: int
    differs: bool


class Conversion:
    """The original's nodes whose operators have another version in the copy.

    Most such versions only add types. The nodes that are `rewritten` have other operands or attributes too.
    """

    def __init__(self, model: Model, repair: Repair) -> None:
        self._model, self._copy, self._written_for = model, repair.model, repair.written_for
        random = random_nodes(model) if repair.opsets else model.nodes
        nodes = [node for node in model.nodes if node not in random and node.index in model.live]
        self._touched = [node for node in nodes if any(map(self._has_other_version, nodes_within(model, node)))]
        self.rewritten = [node for node in self._touched if any(map(self._has_other_form, nodes_within(model, node)))]
        used = dict.fromkeys(name for node in self._touched for name in (*node.reads, *self._results(node)))
        self.marks = [name for name in used if name in self._copy.producer and self._copy.specs[name].tensor]

    def first_doubt(self, oracle: Oracle, seen: Mapping[str, Any]) -> Doubt | None:
        """Each node runs alone under its old opset, on the operands that it had in a run of the copy."""
        for node in self._touched:
            try:
                if not self._is_same(oracle, node, seen):
                    return Doubt(node, self._opset_of(node), differs=True)
            except (RunFailure, KeyError):
                if node in self.rewritten:
                    return Doubt(node, self._opset_of(node), differs=False)
        return None

    def _is_same(self, oracle: Oracle, node: Node, seen: Mapping[str, Any]) -> bool:
        def operands(model: Model, each: Node) -> dict[str, Any]:
            return {name: seen[name] if name in seen else model.weight(name) for name in each.reads}

        def as_before(values: Mapping[str, Any]) -> dict[str, Any]:
            alone = wrap_node(self._model, node, values)
            for entry in (each for each in alone.opset_import if each.domain in ("", "ai.onnx")):
                entry.version = self._opset_of(node)
            return oracle.evaluate(alone, values)

        pairs = [(seen, as_before(operands(self._model, node)))]
        if node.op == "If" and node in self.rewritten:  # the run took one branch only
            twin, other_way = self._copy.producer[node.writes[0]], {node.inputs[0]: np.asarray(~seen[node.inputs[0]])}
            values = operands(self._copy, twin) | other_way
            converted = oracle.evaluate(wrap_node(self._copy, twin, values), values)
            pairs.append((converted, as_before(operands(self._model, node) | other_way)))
        results = self._results(node)
        return all(distance(as_array(new[name]), as_array(old[name])) <= SAME for new, old in pairs for name in results)

    def _results(self, node: Node) -> list[str]:
        return [name for name in node.writes if name in self._model.consumers or name in self._model.outputs]

    def _opset_of(self, node: Node) -> int:
        return self._written_for.get(node.name, self._model.opset)

    def _schemas(self, node: Node) -> list[Any]:
        """The old one and the new one, or none for an operator that lacks either."""
        both = [schema_of(node.op, opset) for opset in (self._opset_of(node), self._copy.opset)]
        return both if node.standard and all(both) else []

    def _has_other_version(self, node: Node) -> bool:
        return len({schema.since_version for schema in self._schemas(node)}) > 1

    def _has_other_form(self, node: Node) -> bool:
        def form(schema: Any) -> tuple[object, ...]:
            defaults = sorted((name, str(each.default_value)) for name, each in schema.attributes.items())
            return schema.deprecated, len(schema.inputs), *defaults

        return len(set(map(form, self._schemas(node)))) > 1
