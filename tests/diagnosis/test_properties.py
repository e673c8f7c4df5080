"""What holds for every run, on seeded random graphs with faults of any size."""

import math

import numpy as np
import onnx
import pytest
from onnx import compose, helper

from benchmarks import diagnosis, sized_faults, tangles
from layerdiff import compare
from layerdiff.commands.run import run
from layerdiff.core.options import Options
from layerdiff.diagnosis.rules.verdict import conclude
from layerdiff.numerics.formats import FORMATS
from layerdiff.session.opening import open_session

SEEDS = range(8)


class Trial:
    """A random graph, and its twin with faults of 1 to 1,000 roundings. The seed also chooses the precision."""

    def __init__(self, seed, faults=1):
        self.model, self.feeds, self.precision = tangles.graph(seed)
        self.random = random = np.random.default_rng(seed)
        right = diagnosis.every_tensor(self.model, self.feeds)
        sites = [node for node in self.model.graph.node if self.is_a_site(right[node.output[0]])]
        chosen = [sites[at] for at in random.choice(len(sites), faults, replace=False)]
        self.wrong, unit = [node.name for node in chosen], FORMATS[self.precision].unit
        self.faults = {
            node.output[0]: (
                random.choice(sized_faults.KINDS),
                unit * 10 ** random.uniform(0, 3),
                right[node.output[0]],
            )
            for node in chosen
        }
        self.twin = sized_faults.plant(self.model, self.faults, random)
        self.live = {"candidate": "ort" if self.precision == "fp32" else "emulate", "precision": self.precision}

    @staticmethod
    def is_a_site(value):
        return value.dtype == np.float32 and 1e-3 < np.abs(value).max() < 1e3

    def faulty(self, change=lambda model: model, feeds=None, **more):
        return compare(change(self.model), feeds or self.feeds, candidate_model=change(self.twin), **self.live, **more)

    def record(self):
        """Writes the faulty run's tensors and its outputs. Returns its report and its conclusions."""
        with open_session(self.model, self.feeds, Options(candidate_model=self.twin, **self.live)) as session:
            report, evidence = run(session)
            for file, trace in (
                ("marked.npz", evidence.candidate.seen.trace),
                ("plain.npz", evidence.candidate.seen.shipped),
            ):
                np.savez(file, **{name: trace.get(name) for name in trace.owners})
            return report, conclude(evidence)


def error_of(report):
    return max(math.inf if math.isnan(each.rel_l2) else each.rel_l2 for each in report.outputs)


@pytest.mark.parametrize("seed", range(16))
def test_a_pass_means_an_honest_runs_error_and_nothing_else_gets_a_tolerance(seed):
    trial = Trial(seed)
    honest = max(error_of(compare(trial.model, trial.feeds, **trial.live)), 4 * FORMATS[trial.precision].unit)
    live, _ = trial.record()
    outputs_only = compare(trial.model, trial.feeds, candidate="plain.npz", precision=trial.precision)
    for report in (live, outputs_only):
        if report.exit_code:
            assert all(row.suggested is None for row in (*report.outputs, *report.layers))
        elif not any("Near-ties" in note for note in report.notes):
            # A GPU's FP32 errs by 13 times the CPU's, and outputs alone are blamed only well beyond that.
            margin = 100 if report is outputs_only and trial.precision == "fp32" else 10
            assert error_of(report) <= margin * honest + 1e-5


@pytest.mark.parametrize("seed", SEEDS)
def test_no_finding_claims_more_than_was_seen_or_names_a_node_by_default(seed):
    trial = Trial(100 + seed, faults=seed % 3)
    report, found = trial.record()
    for finding in found.findings:
        assert finding.impact is None or finding.impact.size <= error_of(report)
        assert finding.share is None or 0 <= finding.share <= 1
        if finding.cause == "fault":
            assert set(finding.nodes) <= set(trial.wrong) and finding.evidence
        elif finding.cause == "amplified":
            assert bool(finding.nodes) == bool(finding.magnifier)


def renamed(model):
    return compose.add_prefix(model, "other/", rename_inputs=False)


def with_more(model):
    """A large output that is right, and a node that nothing reads."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.initializer.append(helper.make_tensor("large", onnx.TensorProto.FLOAT, [], [100.0]))
    copy.graph.node.append(helper.make_node("Add", ["x", "large"], ["more"], "more"))
    copy.graph.node.append(helper.make_node("Cast", ["x"], ["unread"], "unread", to=onnx.TensorProto.FLOAT16))
    copy.graph.output.append(helper.make_tensor_value_info("more", onnx.TensorProto.FLOAT, None))
    return copy


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_that_is_added_renamed_or_allowed_turns_a_failure_into_a_pass(seed):
    trial = Trial(200 + seed, faults=2)
    limit = {"max_error": FORMATS[trial.precision].unit}  # so that rounding alone can fail, too
    report = trial.faulty(**limit)
    quiet = {"x": 30 * np.abs(trial.feeds["x"]).max() * np.ones_like(trial.feeds["x"])}
    variations = [trial.faulty(lambda model: renamed(with_more(model)), [quiet, trial.feeds], **limit)]
    named = [finding.nodes[0] for finding in report.findings if finding.nodes]
    if len(set(named)) > 1:
        variations += [trial.faulty(allow=[name], **limit) for name in (named[0], named[-1])]
    assert report.exit_code and all(each.exit_code for each in variations)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_side_that_agrees_with_itself_has_proved_nothing(seed):
    trial = Trial(300 + seed)
    trial.record()
    saved = {"candidate": "marked.npz", "precision": trial.precision}
    against_the_oracle, against_itself = (
        compare(trial.model, trial.feeds, reference=each, **saved) for each in (None, "marked.npz")
    )
    blamed = [
        [each.nodes for each in report.findings if each.cause == "fault"]
        for report in (against_the_oracle, against_itself)
    ]
    assert all(nodes in blamed[1] for nodes in blamed[0])
    first = trial.model.graph.node[0].output[0]
    np.savez("no-output.npz", **{first: diagnosis.every_tensor(trial.model, trial.feeds)[first]})
    assert compare(trial.model, trial.feeds, candidate="no-output.npz").verdict == "inconclusive"
