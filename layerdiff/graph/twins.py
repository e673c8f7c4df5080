"""Which tensor of one model is which of another, by its place in the graph. Converters reuse and renumber names."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from layerdiff.graph.model import Model, Node
from layerdiff.graph.surgery import Surgery

_TELLING = 16  # elements of a weight that tell its node from any other
_TRANSPARENT = ("Cast", "Identity")  # a converter adds these, and they keep their operand's meaning


class _Signatures:
    """What a node is apart from its names: its operator, and its constant operands."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.constant = functools.cache(self._constant)

    def _constant(self, name: str) -> tuple[tuple[int, ...], bytes] | None:
        """In FP16, so that a converted weight is the same one."""
        value = self.model.value(name) if name in self.model.static else None
        if value is None:
            return None
        first = value.reshape(-1)[:_TELLING]
        with np.errstate(all="ignore"):
            return value.shape, (first.astype(np.float16) if "float" in first.dtype.name else first).tobytes()

    def of(self, node: Node) -> Hashable:
        attributes = sorted(each.SerializeToString() for each in node.proto.attribute if each.name != "to")
        return node.op, tuple(map(self.constant, node.inputs)), tuple(attributes), len(node.outputs)

    def operands(self, node: Node) -> dict[int, str]:
        return {at: name for at, name in enumerate(node.inputs) if name and self.constant(name) is None}

    def is_telling(self, node: Node) -> bool:
        return any(np.prod(constant[0]) >= _TELLING for constant in map(self.constant, node.inputs) if constant)


def misleading_names(model: Model, other: Model) -> tuple[list[str], dict[str, str]]:
    """The names that mean another tensor in `other` than in `model`; and for `other`'s tensors, what they mean."""
    ours, theirs = _Signatures(model), _Signatures(other)
    backward = _from_the_outputs(ours, theirs)
    forward = _from_the_inputs(ours, theirs, backward)
    meanings = backward | forward | {name: name for name, meant in backward.items() if name == meant}
    meanings = {name: meanings[name] for name in other.tensors if meanings.get(name) in model.producer}

    def misleads(name: str, meant: str) -> bool:
        """Its node must be like that of what it means, and unlike its namesake. A walk can slip along a row of Adds."""
        node, namesake = other.producer[name], model.producer.get(name)
        if (
            namesake is None
            or meant == name
            or name in other.pinned
            or theirs.of(node) != ours.of(model.producer[meant])
        ):
            return False
        return theirs.of(node) != ours.of(namesake) or name in forward

    return [name for name, meant in meanings.items() if misleads(name, meant)], meanings


def _from_the_inputs(ours: _Signatures, theirs: _Signatures, known: Mapping[str, str]) -> dict[str, str]:
    """Like nodes on like operands give like results. Past a difference it goes by `known`, a name or a weight."""
    by_signature: dict[Hashable, list[Node]] = defaultdict(list)
    for node in ours.model.nodes:
        by_signature[ours.of(node)].append(node)
    meanings: dict[str, str] = {}
    passed = dict(known)
    for node in theirs.model.nodes:
        operands = {at: meanings.get(name) or passed.get(name, name) for at, name in theirs.operands(node).items()}
        signature = theirs.of(node)
        readers = ours.model.consumers.get(next(iter(operands.values()), ""), ())
        alike = [each for each in readers if ours.operands(each) == operands and ours.of(each) == signature]
        if not alike and theirs.is_telling(node) and len(by_signature[signature]) == 1:
            alike = by_signature[signature]
        if alike:
            twin = next((each for each in alike if each.outputs == node.outputs), alike[0])
            meanings |= zip(node.outputs, twin.outputs, strict=True)
            for at in set(range(len(node.inputs))) - set(operands):
                meanings.setdefault(node.inputs[at], twin.inputs[at])
        elif node.op in _TRANSPARENT and operands:
            passed[node.outputs[0]] = operands[0]
    return meanings


def _from_the_outputs(ours: _Signatures, theirs: _Signatures) -> dict[str, str]:
    """Like nodes with like results have like operands."""
    meanings = {name: name for name in theirs.model.outputs}
    for node in reversed(theirs.model.nodes):
        meant = next((meanings[name] for name in node.writes if name in meanings), "")
        twin = ours.model.producer.get(meant)
        if twin and ours.of(twin) == theirs.of(node):
            for at, name in theirs.operands(node).items():
                meanings.setdefault(name, twin.inputs[at])
        elif twin and node.op in _TRANSPARENT:
            meanings.setdefault(node.inputs[0], meant)
    return meanings


def with_names_of(other: Model, meanings: Mapping[str, str]) -> Model:
    """`other` with each tensor under the name of what it means. Of two that mean one, the later is what is read."""
    fixed = other.pinned | set(other.initializers) | {spec.name for spec in other.inputs}
    holders = {meant: name for name, meant in meanings.items() if name not in fixed and meant not in fixed}
    surgery = Surgery(other)
    tensors = {name: surgery.tensor(name) for name in other.tensors if name not in fixed}
    for name, tensor in tensors.items():
        if holders.get(meanings.get(name, "")) == name:
            tensor.name = meanings[name]
        elif name in holders or name in meanings:
            tensor.name = surgery.fresh(f"{name}.own")
    return surgery.finish()
