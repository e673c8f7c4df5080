"""Rules read the evidence and return facts, so each can be asked alone."""

import contextlib
import copy
import dataclasses

import pytest

from benchmarks import quantizers
from benchmarks.graphs import Builder
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.collect import Collector
from layerdiff.diagnosis.rules import faults, ranges, remedies
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.verdict import conclude
from layerdiff.session.opening import open_session
from layerdiff.wording.report import finding_of
from tests.support import FIXTURES, changed, marked, small


@contextlib.contextmanager
def evidence_of(model, inputs, **options):
    with open_session(model, inputs, Options(**options)) as session:
        yield Collector(session).gather()


def recording(name):
    folder = FIXTURES / name
    sides = {"candidate": marked(folder.name), "candidate_plain": folder / "trt-plain.json"}
    return evidence_of(folder / "model.onnx", folder / "inputs.json", **sides)


def quantized():
    model, samples = quantizers.network(0)
    return evidence_of(
        model, samples, candidate="ort", candidate_model=quantizers.quantized(model, samples), max_error=1e-4
    )


def state_of(evidence):
    sides = [(dict(side.judgements), side.assumed, list(side.seen.trace.owners)) for side in evidence.sides]
    tallies = [{name: vars(tally) for name, tally in each.items()} for each in (evidence.totals, evidence.outputs)]
    return copy.deepcopy((sides, tallies, evidence.coarse, evidence.format))


@pytest.mark.parametrize("name", ["triangle-fault", "encoder-overflow", "hardswish-fault", "quantized"])
def test_concluding_leaves_the_evidence_as_it_was(name):
    with quantized() if name == "quantized" else recording(name) as evidence:
        before = state_of(evidence)
        first, second = ([*map(finding_of, conclude(evidence).findings)] for _ in range(2))
        assert first and first == second and state_of(evidence) == before


def test_evidence_cannot_be_written():
    with recording("head-fp32") as evidence:
        with pytest.raises(dataclasses.FrozenInstanceError):
            evidence.coarse = True
        for table in (evidence.totals, evidence.outputs, evidence.candidate.judgements):
            with pytest.raises(TypeError):
                table["other"] = None


def test_a_fault_is_a_fact_with_its_remedy():
    model, feeds = small()
    with evidence_of(model, feeds, candidate="ort", candidate_model=changed(model, "act", "Softsign")) as evidence:
        found = faults.find_candidate_faults(evidence, Conclusions())
    [fault] = found.findings
    assert (fault.nodes, fault.remedy) == (["act"], remedies.RestoreOperator("the model", "Softsign"))
    assert fault.impact.share > 0.9 and found.accounted == {"act_out", "last_out"}


def test_a_rule_leaves_alone_what_an_earlier_one_accounts_for():
    b = Builder()
    scaled = b("Add", b.input("x", [4, 16]), 100.0, name="shift")
    model, x = b.model(b("Sqrt", b("Mul", scaled, scaled, name="square"))), b.normal(4, 16, scale=0.1, mean=1)
    options = {"candidate": "emulate", "precision": "fp16", "candidate_model": changed(model, "shift", "Mul")}
    # The fault makes the square overflow at both sizes. Only at the larger would it do so without the fault.
    for size, found in ((5, []), (300, [(Cause.OVERFLOW, ["square"])])):
        with evidence_of(model, {"x": size * x}, **options) as evidence:
            alone, below_another = (
                ranges.find_range_losses(evidence, Conclusions(accounted=accounted)).findings
                for accounted in ((), evidence.model.tensors)
            )
        assert [(each.cause, each.nodes) for each in alone] == [(Cause.OVERFLOW, ["square"])]
        assert alone[0].peak > alone[0].format.largest
        assert [(each.cause, each.nodes) for each in below_another] == found
