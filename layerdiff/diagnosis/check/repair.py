"""The repairs that keep a model's meaning."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from layerdiff.diagnosis.check.problems import OtherOpset, WrongDeclaration
from layerdiff.diagnosis.check.validity import Validity
from layerdiff.graph.model import Model, graphs
from layerdiff.graph.opset import raise_opset

_HIDDEN = "layerdiff.newer"  # a domain that ONNX's converter does not know, and so leaves alone


@dataclass(frozen=True, kw_only=True)
class Repair:
    """A repaired model, and what was done to it."""

    model: Model
    sorted_nodes: bool
    renamed_nodes: bool
    corrected_declarations: bool
    imported_domains: bool
    opsets: tuple[int, int] | None  # from, to
    written_for: Mapping[str, int]  # by node: the later opset that it needed, and so has its meaning from

    @property
    def changed_anything(self) -> bool:
        done = self.sorted_nodes, self.renamed_nodes, self.corrected_declarations, self.imported_domains, self.opsets
        return any(done)


def repair(validity: Validity) -> Repair:
    """Loading has already sorted and named the nodes. Raises InputError if the opset cannot be converted."""
    model, proto = validity.model, validity.model.copy_proto()
    wrong = {each.defect.tensor for each in validity.problems if isinstance(each.defect, WrongDeclaration)}
    for value in (*proto.graph.value_info, *proto.graph.output):
        if value.name in wrong:
            value.type.CopyFrom(validity.types[value.name])
    domains = {node.domain for node in _every_node(proto)} - {"", "ai.onnx", *model.opsets}
    proto.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
    newer = {
        each.node.name: each.defect.opset
        for each in validity.problems
        if each.node and isinstance(each.defect, OtherOpset) and each.defect.opset > model.opset
    }
    return Repair(
        model=model.derive(_converted(validity, proto, newer) if newer else proto),
        sorted_nodes=model.misplaced is not None,
        renamed_nodes=bool(model.namesakes),
        corrected_declarations=bool(wrong),
        imported_domains=bool(domains),
        opsets=(model.opset, max(newer.values())) if newer else None,
        written_for=newer,
    )


def _every_node(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in graphs(proto.graph) for node in graph.node]


def _converted(validity: Validity, proto: onnx.ModelProto, newer: Mapping[str, int]) -> onnx.ModelProto:
    """The converter must leave a node alone until the opset that it was written for, and needs the types past it."""
    declared = {value.name for value in (*proto.graph.value_info, *proto.graph.output)}
    known = [name for name in validity.model.tensors if name in validity.types and name not in declared]
    proto.graph.value_info.extend(helper.make_value_info(name, validity.types[name]) for name in known)
    for opset in sorted(set(newer.values())):
        proto.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
        for node in _every_node(proto):
            node.domain = _HIDDEN if newer.get(node.name, 0) >= opset else node.domain
        proto = raise_opset(validity.model.derive(proto), opset).copy_proto()
        for node in _every_node(proto):
            node.domain = "" if node.domain == _HIDDEN else node.domain
        proto.opset_import.remove(next(entry for entry in proto.opset_import if entry.domain == _HIDDEN))
    return proto
