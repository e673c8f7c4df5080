"""Why a tensor is wrong: the place inside its node, and the change that reproduces it."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.inner import body_holder, look_inside
from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.judge.as_if.changes import Change, OfOneTensor, OtherAttributes, OtherOperator, OtherTensor, Zeros
from layerdiff.judge.as_if.search import AsIf, Search
from layerdiff.judge.trace import JudgedTrace
from layerdiff.session.session import Session

_MOST_LIFTED = 4  # bodies in one run, each of which costs a build


@dataclass(frozen=True)
class Within:
    """The node inside a body that is wrong first. `seen` says that its own result was, in the body run alone."""

    node: Node
    iteration: int | None
    seen: bool


@dataclass(frozen=True)
class Explanation:
    """Each part is None where nothing was found."""

    as_if: AsIf | None = None
    within: Within | None = None

    @property
    def is_the_nodes_own(self) -> bool:
        """Whether the change is one that no other values in the node's operands would amount to."""
        if self.as_if is None:
            return False
        return self.within is not None or not isinstance(self.as_if.change, OfOneTensor | OtherTensor | Zeros)


class Explainer:
    """For the wrong tensors of one side."""

    def __init__(self, session: Session, side: SideEvidence) -> None:
        self._session, self._side, self._search, self._lifted = session, side, Search(), 0
        self.explain = functools.cache(self._explain)

    def _explain(self, name: str) -> Explanation:
        side = self._side
        if body_holder(side, name) and self._lifted < _MOST_LIFTED:
            self._lifted += 1
            if inner := look_inside(self._session, side.setup, side, name):
                as_if = self._search.find(inner.judged, inner.name, _differences(inner.judged, inner.name, inner.own))
                return Explanation(as_if, Within(inner.judged.node(inner.name), inner.iteration, seen=True))
        self._session.progress("Searching for what the wrong nodes computed")
        as_if = self._search.find(side, name, _differences(side, name, side.setup.model))
        if as_if and isinstance(as_if.change.node, InnerNode):
            return Explanation(as_if, Within(as_if.change.node, as_if.iteration, seen=False))
        return Explanation(as_if)


_explainers: "weakref.WeakKeyDictionary[Evidence, dict[Role, Explainer]]" = weakref.WeakKeyDictionary()


def explain(evidence: Evidence, side: SideEvidence, name: str) -> Explanation:
    """Several rules ask, and each tensor is searched once."""
    if evidence not in _explainers:
        _explainers[evidence] = {each.role: Explainer(evidence.session, each) for each in evidence.sides}
    return _explainers[evidence][side.role].explain(name)


def _differences(judged: JudgedTrace, name: str, own: Model) -> Iterator[Change]:
    """Where the side runs a model of its own, what that says instead is the first guess."""
    for node in judged.stretches[name].working if own is not judged.model else ():
        twin = own.producer.get(node.writes[0])
        if twin is None or not twin.standard or twin.has(Trait.QUANTIZED) or len(twin.inputs) > len(node.inputs):
            continue
        keys = {**twin.attributes, **node.attributes}
        values = {key: twin.attributes.get(key) for key in keys if twin.attributes.get(key) != node.attributes.get(key)}
        if any(isinstance(value, onnx.GraphProto | onnx.TensorProto) for value in values.values()):
            continue
        if twin.op != node.op:
            yield OtherOperator(node, twin.op, {key: value for key, value in values.items() if value is not None})
        elif values:
            yield OtherAttributes(node, values)
