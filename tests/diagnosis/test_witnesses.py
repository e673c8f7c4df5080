"""No blame before the witnesses: on real recordings, and on ONNX Runtime made to run a wrong graph in some builds."""

import dataclasses

import numpy as np
import pytest

from benchmarks import diagnosis
from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.backends.emulate.runtime import Emulator
from layerdiff.backends.ort.runtime import Cpu
from layerdiff.commands.bisect import bisect
from layerdiff.commands.run import run
from layerdiff.core.options import Options
from layerdiff.session.opening import open_session
from tests.support import changed, findings, fixture, small

MODEL, FEEDS = small()
WRONG = changed(MODEL, "act", "Softsign")


class Moody(Cpu):
    """It computes a Tanh as a Softsign in the builds that are named: `marked`, `plain` or `alone`."""

    wrong_in = ()

    def run(self, request):
        if ("alone" if request.is_part else "marked" if request.marks else "plain") in self.wrong_in:
            proto = request.model.copy_proto()
            for node in proto.graph.node:
                node.op_type = node.op_type.replace("Tanh", "Softsign")
            request = dataclasses.replace(request, model=request.model.derive(proto))
        return super().run(request)


def with_candidate(session, kind):
    runtime = session.workspace.own(kind(session.candidate.runtime.settings))
    return dataclasses.replace(session, candidate=dataclasses.replace(session.candidate, source=runtime))


def report_of(command, *wrong_in):
    with open_session(MODEL, FEEDS, Options("ort")) as session:
        moody = with_candidate(session, Moody)
        moody.candidate.source.wrong_in = wrong_in
        return command(moody)[0]


@pytest.mark.parametrize("command", [run, bisect])
@pytest.mark.parametrize(
    ("wrong_in", "evidence"),
    [
        (("marked", "plain", "alone"), ["alone", "readers", "effect"]),
        (("marked", "plain"), ["readers", "effect"]),
        (("marked", "alone"), ["alone", "readers"]),
        (("marked",), None),
    ],
)
def test_wrong_alone_is_a_fault_and_right_alone_only_if_it_ships(command, wrong_in, evidence):
    report = report_of(command, *wrong_in)
    if evidence is None:
        assert report.verdict == "match" and any("Run alone, the result is right" in note for note in report.notes)
        return
    [finding] = report.findings
    assert (finding.cause, finding.nodes, finding.evidence) == ("fault", ["act"], evidence)
    assert finding.share == pytest.approx(float("plain" in wrong_in), abs=0.01)


def test_the_emulator_is_never_blamed():
    class WrongEmulator(Moody, Emulator):
        describe, prepare, wrong_in = Emulator.describe, Emulator.prepare, ("marked", "plain", "alone")

    with open_session(MODEL, FEEDS, Options("emulate")) as session:
        report = run(with_candidate(session, WrongEmulator))[0]
    assert (report.verdict, report.findings) == ("inconclusive", []) and 'Tanh "act"' in report.summary


def test_only_a_suspect_costs_a_build():
    assert (report_of(run).builds, report_of(run, "marked").builds) == (2, 3)


@pytest.mark.parametrize(("plain", "found"), [(MODEL, []), (WRONG, [("fault", ["act"])])])
def test_saved_outputs_are_cleared_only_by_the_plain_run(plain, found):
    np.savez("marked.npz", **diagnosis.every_tensor(WRONG, FEEDS))
    np.savez("plain.npz", last_out=diagnosis.every_tensor(plain, FEEDS)["last_out"])
    assert findings(compare(MODEL, FEEDS, candidate="marked.npz", candidate_plain="plain.npz")) == found


def test_what_is_set_aside_hides_nothing_in_the_plain_run():
    np.savez("marked.npz", **diagnosis.every_tensor(WRONG, FEEDS))
    np.savez("plain.npz", last_out=diagnosis.every_tensor(MODEL, FEEDS)["last_out"] * np.float32(1.001))
    assert findings(compare(MODEL, FEEDS, candidate="marked.npz", candidate_plain="plain.npz")) == [
        ("optimization", [])
    ]


@pytest.mark.parametrize("command", ["run", "bisect"])
@pytest.mark.parametrize("name", ["rotary-fp16", "llama-fp16", "pyramid-tf32"])
def test_what_tensorrt_returns_need_not_be_what_it_read(cli, name, command):
    model, inputs, marked, plain = (
        fixture(name, each) for each in ("model.onnx", "inputs.npz", "marked.npz", "plain.npz")
    )
    result = cli(command, model, "--inputs", inputs, "--candidate", marked, "--candidate-plain", plain)
    assert (result.code, result.report["verdict"]) == (0, "rounding")


def test_the_message_quotes_the_element_that_broke_its_allowance(cli):
    b = Builder()
    model = b.model(b("Mul", b.input("x", [4, 16]), 3.0, name="y"))
    feeds = {"x": b.normal(4, 16, scale=1000)}
    feeds["x"][1, 2] = 1.1
    y = 3 * feeds["x"]
    y[1, 2] *= np.float32(1 + 1.3e-6)  # far less than the rounding of the large values
    np.savez("marked.npz", y_out=y)
    [finding] = compare(model, feeds, candidate="marked.npz", save="kept").findings
    assert "At [1, 2] it gives 3.3000045 for 3.3000001." in finding.message
    shown = cli("show", "--run", "kept")
    tried = shown.report["layer"]["tried"]
    assert [each["hypothesis"][:4] for each in tried] == ["FP32", "FP16", "BF16"] and tried[0]["check"] == "element"
    assert all(each["excess"] > 1 and each["hypothesis"] in shown.text for each in tried)
