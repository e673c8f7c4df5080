"""The repairs that keep a model's meaning."""

from onnx import helper

from layerdiff.analysis.check.validity import Validity
from layerdiff.graph.model import Model, graphs
from layerdiff.graph.opset import raise_opset

_HIDDEN = "layerdiff.newer"


def repair(validity: Validity) -> tuple[Model, list[str]]:
    """The repaired model, and what was done. Loading has already sorted and named the nodes."""
    model, done = validity.model, []
    proto = model.copy_proto()
    if model.misplaced:
        done.append("sorted the nodes")
    if model.namesakes:
        done.append("gave the nodes unique names")
    if wrong := {problem.tensor for problem in validity.problems if problem.tensor}:
        done.append("corrected the declared types and shapes")
        for value in (*proto.graph.value_info, *proto.graph.output):
            if value.name in wrong:
                value.type.CopyFrom(validity.types[value.name])
    domains = {node.domain for graph in graphs(proto.graph) for node in graph.node} - {"", "ai.onnx", *model.opsets}
    if domains:
        done.append("imported the missing domains")
        proto.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
    newer = {problem.node: problem.opset for problem in validity.problems if problem.opset}
    if not newer:
        return model.derive(proto), done
    # The converter must leave a node alone until the opset that it was written for, and needs the types past it.
    declared = {value.name for value in (*proto.graph.value_info, *proto.graph.output)}
    known = [name for name in model.tensors if name in validity.types and name not in declared]
    proto.graph.value_info.extend(helper.make_value_info(name, validity.types[name]) for name in known)
    for opset in sorted(set(newer.values())):
        proto.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
        for node in (node for graph in graphs(proto.graph) for node in graph.node):
            node.domain = _HIDDEN if newer.get(node.name, 0) >= opset else node.domain
        proto = raise_opset(model.derive(proto), opset).proto
        for node in (node for graph in graphs(proto.graph) for node in graph.node if node.domain == _HIDDEN):
            node.domain = ""
        proto.opset_import.remove(next(entry for entry in proto.opset_import if entry.domain == _HIDDEN))
    return model.derive(proto), [*done, f"converted opset {model.opset} to {max(newer.values())}"]
