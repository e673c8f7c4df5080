"""Some nodes of the candidate's model, cut out with real values at their edge."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.errors import Failure, RunFailure
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.graph.cut import cut_for_values, ends, sources, with_constant_inputs
from layerdiff.graph.draws import random_nodes
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array
from layerdiff.session.session import Session

_SAME_COMPLAINT = 0.6  # difflib's own cutoff for a close match


@dataclass(frozen=True)
class Region:
    """`model` holds just these nodes, and runs on `inputs`: the values that reached them in one sample."""

    nodes: Sequence[Node]
    model: Model
    inputs: Mapping[str, Array]

    @classmethod
    def of(cls, evidence: Evidence, chosen: Iterable[Node], sample: int, also: str | None = None) -> "Region":
        """Shapes stay as they were, and constants stay constants. `also` is a tensor to return wherever it lies."""
        model = evidence.session.candidate.model
        holders = (evidence.session.inputs, evidence.reference.seen.trace, evidence.candidate.seen.trace)

        def known(name: str) -> bool:
            return any(name in holder for holder in holders)

        def value(name: str) -> Array:
            found = next(holder for holder in holders if name in holder).get(name, sample)
            dtype = model.specs[name].dtype
            return found if dtype is None or found.dtype.kind in "US" else found.astype(dtype)

        picked = sorted(set(chosen), key=lambda node: node.index)
        # Noise and plugins' results come in as inputs, so that the region runs alike without layerdiff.
        stand_ins = evidence.session.stand_ins
        special = {*random_nodes(model), *stand_ins.computed(model), *stand_ins.opaque(model)}
        fed = {node for node in special if also not in node.writes and all(map(known, node.writes))}
        if evidence.candidate.seen.trace.owners:  # else the candidate refused the model, perhaps for just those
            picked = [node for node in picked if node not in fed] or picked
        behind = model.behind([name for name in sources(model, picked) if not known(name)], known)
        nodes = sorted({*picked, *behind}, key=lambda node: node.index)
        outputs = ends(model, nodes)
        outputs += [name for node in nodes for name in node.writes if name == also and name not in outputs]
        edge = [name for name in sources(model, nodes) if known(name)]
        values = {name: value(name) for name in (*edge, *filter(known, outputs))}
        constants = {
            name: values[name] for name in edge if name in model.static and values[name].dtype.kind not in "US"
        }
        piece = with_constant_inputs(cut_for_values(model, nodes, values, outputs), constants)
        piece = stand_ins.with_fixed_noise(piece)
        return cls(nodes, piece, {name: values[name] for name in edge if name not in constants})


def refuses_alike(session: Session, region: Region, original: RunFailure) -> bool:
    """Whether the region fails to run in the way that the whole model did."""
    try:
        outputs = session.build(model=region.model, inputs=session.store(region.inputs))
    except RunFailure as failure:
        if failure.kind is not original.kind:
            return False
        likeness = difflib.SequenceMatcher(None, _gist(failure), _gist(original), autojunk=False)
        return failure.kind is Failure.CRASHED or likeness.ratio() > _SAME_COMPLAINT
    session.scratch.discard(outputs.folder)
    return False


def _gist(failure: RunFailure) -> str:
    """The runtime's words without numbers and names, which change with the cut."""
    return re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", failure.words)
