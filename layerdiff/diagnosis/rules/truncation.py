"""TF32 kernels that truncate shrink each product a little, and over many layers that adds up."""

from dataclasses import dataclass

from layerdiff.diagnosis.evidence import LARGE_SHARE, Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.honest import truncated_factors
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.numerics.formats import TF32

_STANDS_OUT = 4  # times what rounding to nearest costs; other kernels make it up to 3, and one truncation 2


@dataclass(frozen=True)
class TruncationAddsUp(Fact):
    """Emulated, an output costs `truncated` with this many products truncating, and `nearest` with none."""

    products: int
    output: str
    nearest: float
    truncated: float


def explain_truncation(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    factors, emulations = truncated_factors(evidence), evidence.emulations
    outputs = {name: tally.rel_l2 for name, tally in evidence.outputs.items() if name not in so_far.accounted}
    if evidence.format is not TF32 or not factors or not outputs:
        return Conclusions()
    name, reference = max(outputs, key=outputs.__getitem__), evidence.reference.seen.shipped
    rounding = emulations.to_nearest(TF32.name)
    if rounding is None or outputs[name] < _STANDS_OUT * (
        nearest := evidence.compare(name, rounding, reference).rel_l2
    ):
        return Conclusions()
    truncating = emulations.truncating(factors)
    if (
        truncating is None
        or (cost := evidence.compare(name, truncating, reference).rel_l2) < LARGE_SHARE * outputs[name]
    ):
        return Conclusions()
    return Conclusions(notes=[TruncationAddsUp(len({node for node, _ in factors}), name, nearest, cost)])
