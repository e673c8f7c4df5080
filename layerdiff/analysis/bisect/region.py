"""Some nodes of the candidate's model, cut out with real values at their edge."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from onnx import numpy_helper

from layerdiff.analysis.job import Job
from layerdiff.core.errors import RunFailure
from layerdiff.graph.cut import cut, ends, sources
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array, is_unquantized_float


@dataclass
class Region:
    nodes: list[Node]
    model: Model
    inputs: dict[str, Array]

    @classmethod
    def of(cls, job: Job, chosen: Iterable[Node], sample: int, also: str | None = None) -> "Region":
        """Shapes stay as they were, and constants stay constants. `also` is a tensor to return wherever it lies."""
        model = job.candidate.model
        holders = (job.inputs, job.reference.trace, job.candidate.trace)

        def known(name: str) -> bool:
            return any(name in holder for holder in holders)

        def value(name: str) -> Array:
            found = next(holder for holder in holders if name in holder).get(name, sample)
            dtype = model.specs[name].dtype
            return (
                found.astype(dtype)
                if dtype is not None
                and found.dtype.kind not in "US"
                and (is_unquantized_float(found) or found.dtype != dtype)
                else found
            )

        picked = sorted(set(chosen), key=lambda node: node.index)
        behind = model.behind([name for name in sources(model, picked) if not known(name)], known)
        nodes = sorted({*picked, *behind}, key=lambda node: node.index)
        outputs = ends(model, nodes)
        outputs += [name for node in nodes for name in node.writes if name == also and name not in outputs]
        edge = [name for name in sources(model, nodes) if known(name)]
        values = {name: value(name) for name in (*edge, *filter(known, outputs))}
        proto = cut(model, nodes, values, outputs).proto
        constants = [name for name in edge if name in model.static and values[name].dtype.kind not in "US"]
        proto.graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in constants)
        inputs = [declared for declared in proto.graph.input if declared.name not in constants]
        del proto.graph.input[:]
        proto.graph.input.extend(inputs)
        return cls(nodes, model.derive(proto), {name: values[name] for name in edge if name not in constants})


def refuses_alike(job: Job, region: Region, original: RunFailure) -> bool:
    """Whether the region fails to run in the way that the whole model did."""
    try:
        job.scratch.discard(job.build(model=region.model, inputs=job.store(region.inputs)).folder)
    except RunFailure as failure:
        if failure.kind != original.kind:
            return False
        one, other = (re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", each.words) for each in (failure, original))
        return failure.kind == "crashed" or difflib.SequenceMatcher(None, one, other, autojunk=False).ratio() > 0.6
    return False
