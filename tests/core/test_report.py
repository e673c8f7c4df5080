"""Verdicts, their exit codes, and words that a later release may add."""

import json
import shutil
from pathlib import Path

import pytest

from layerdiff.core import serial
from layerdiff.core.report import Answer, Finding
from layerdiff.core.vocabulary import Cause, Role, Verdict
from tests.support import FIXTURES


def test_only_the_verdicts_that_mean_fine_exit_0():
    passing = {verdict for verdict in Verdict if Answer(command="run", verdict=verdict).exit_code == 0}
    assert passing == {"match", "rounding", "ok", "fixed", "repaired"}


@pytest.mark.parametrize("verdict", ["matched", "MATCH", ""])
def test_an_unknown_verdict_is_no_pass(verdict):
    assert Answer(command="run", verdict=verdict).exit_code == 4


def test_known_words_are_decoded_as_enums_and_others_kept():
    known, unknown = (
        serial.decode(Finding, {"cause": cause, "nodes": [], "message": "", "side": "reference"})
        for cause in ("fault", "cosmic-ray")
    )
    assert known.cause is Cause.FAULT and known.side is Role.REFERENCE
    assert unknown.cause == serial.encode(unknown)["cause"] == "cosmic-ray"


def test_a_saved_run_with_an_unknown_verdict_still_opens(cli):
    file = Path(shutil.copytree(FIXTURES / "saved-run-1", "kept"), "report.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"verdict": "suspicious"}))
    assert cli("show", "--run", "kept").report["verdict"] == "suspicious"
