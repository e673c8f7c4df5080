"""What an honest run costs a row of the ledger, by emulating the arithmetic that was named."""

from collections.abc import Iterator
from dataclasses import dataclass

from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.ledger import Ledger, Row
from layerdiff.graph.emulate import Factor
from layerdiff.graph.nested import nodes_within
from layerdiff.graph.operators import Trait
from layerdiff.numerics.formats import FP32, TF32, coarsest

# An emulation that errs by more has left its range or lost all its digits, and says nothing of what rounding costs.
LARGEST_EMULATED = 0.1
# In FP32 the reference is the honest run. A GPU's FP32 errs by up to 13 times as much, of which this is the part
# beyond what any two runs differ by.
OTHER_FP32 = 5


@dataclass(frozen=True)
class HonestCost:
    """What the emulation costs the row, and the row's error in the most that an honest run may."""

    error: float
    times: float


def honest_cost(evidence: Evidence, ledger: Ledger, row: Row) -> HonestCost | None:
    """None if no emulation tells anything."""
    found = None
    for run, scale in _emulations(evidence, row.output):
        if run is None or not (error := evidence.ledger.in_run(row, run).rel_l2) <= LARGEST_EMULATED:
            continue
        if found is None or scale * error > found.error:
            found = HonestCost(scale * error, ledger.times_honest(row, scale * error))
        if found.times <= 1:
            break
    return found


def _emulations(evidence: Evidence, output: str) -> Iterator[tuple[Store | None, float]]:
    """Of the coarsest arithmetic that was named or permitted, each with the factor for its error."""
    side, emulations = evidence.candidate, evidence.emulations
    fmt = coarsest((evidence.format.name, *side.assumed.formats))
    if fmt is not FP32:
        yield emulations.to_nearest(fmt.name), 1.0
    elif (
        not evidence.coarse and output in evidence.model.producer
    ):  # else an algorithm or a near-tie costs more, which no emulation has
        yield emulations.in_float64(output), OTHER_FP32
    if fmt is TF32 and side.assumed.gpu:
        seen = truncated_factors(evidence) if output in evidence.seen_node_by_node else None
        nodes = (each for node in evidence.model.nodes for each in nodes_within(evidence.model, node))
        products = [node.name for node in nodes if node.has(Trait.PRODUCT)]
        yield emulations.truncating(seen or frozenset((name, at) for name in products for at in (0, 1))), 1.0


def truncated_factors(evidence: Evidence) -> frozenset[Factor]:
    side = evidence.candidate
    return frozenset(
        (node.name, position)
        for name, judgement in side.judgements.items()
        for position in judgement.truncated
        for node in side.stretches[name].working
        if node.has(Trait.PRODUCT)
    )


def is_honest(evidence: Evidence, ledger: Ledger, row: Row) -> bool:
    """Whether an honest run may err by as much."""
    if ledger.is_fp32_noise(row):
        return True
    cost = honest_cost(evidence, ledger, row)
    return cost is not None and cost.times <= 1
