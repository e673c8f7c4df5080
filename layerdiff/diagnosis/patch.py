"""An exported model with its wrong nodes changed so that they compute what the module does, verified by a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.errors import InputError, RunFailure
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.splice import spliced
from layerdiff.judge.as_if.changes import Change, OfOneTensor
from layerdiff.judge.as_if.search import AsIf
from layerdiff.numerics.formats import coarsest

_FAITHFUL = 1e-4  # relative L2; whole FP32 models that are exported rightly lie within a tenth of this
_ROUNDINGS = 8  # that a whole model costs in a 16-bit format
_CURED = 10  # times less error than before


@dataclass(frozen=True)
class Patch:
    """`error` is that of the patched model's outputs, against the module's. `path` is where it was written."""

    model: Model
    error: float
    path: str | None = None


@dataclass(frozen=True)
class NoPatch(Fact):
    """A patched model was asked for, and there is none to write."""

    path: str


def patch(evidence: Evidence, changes: Sequence[AsIf | None]) -> Patch | None:
    """One for each finding of the export. None unless they all go into the model, and that then agrees."""
    session, model, stages = evidence.session, evidence.model, evidence.stages
    usable = [each for each in changes if each and _fits_in(model, each.change)]
    if stages is None or not usable or len({each.change.node.writes[0] for each in usable}) < len(changes):
        return None
    opset = max(each.change.opset_needed or model.opset for each in usable)
    try:
        newer = raise_opset(model, opset) if opset > model.opset else model
        patched = spliced(newer, {each.change.node.writes[0]: each.nodes for each in usable})
        outputs = session.experiment(patched, session.inputs)
    except (RunFailure, InputError):
        return None
    error = max(evidence.compare(name, outputs, evidence.reference.seen.shipped).rel_l2 for name in evidence.outputs)
    rounding = _ROUNDINGS * coarsest(evidence.reference.assumed.formats | narrow_formats(model)).unit
    return Patch(patched, error) if error <= min(max(_FAITHFUL, rounding), stages.export / _CURED) else None


def _fits_in(model: Model, change: Change) -> bool:
    """A change that has this run's sizes in it would freeze them. A weight's sizes are fixed anyway."""
    operand = change.position if isinstance(change, OfOneTensor) else None
    return change.holds_for_any_shape or (operand is not None and model.value(change.node.inputs[operand]) is not None)
