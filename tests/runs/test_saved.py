"""Kept runs, `show`, and a bare `bisect`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import kills
from layerdiff import compare
from layerdiff.data import history
from tests.support import (
    FIXTURES,
    MARKUP,
    environment,
    faulty_run,
    process,
    recorded,
    saved,
    small,
    tensors_of,
)


def test_show_and_bisect_need_no_arguments(cli):
    assert faulty_run(cli).findings == cli("bisect").findings == [("fault", ["act"])]
    result = cli("show")
    assert result.code == 0 and result.report["node"] == "act" and result.report["layer"]["own_error"] > 0.1
    assert Path(".layerdiff/.gitignore").read_text() == "*\n"
    assert cli("show", "first_out", "--sample", 1).report["outputs"][0]["shape"] == [2, 16]
    assert cli("bisect", "--allow", "act").code == 0


def test_show_tells_the_arithmetic_and_exports(cli):
    cli("run", *recorded("head-tf32"))
    report = cli("show", "shared", "--export", "node.npz").report
    assert (
        min(report["fits"], key=report["fits"].get) == "tf32 truncated"
        and report["attributes"]["pads"] == "[1, 1, 1, 1]"
    )
    arrays = np.load("node.npz")
    assert np.array_equal(arrays["candidate.shared_out"], tensors_of("head-tf32")["shared_out"])
    error = np.abs(arrays["candidate.shared_out"] - arrays["replay.shared_out"])
    assert tuple(report["worst"][0]["index"]) == np.unravel_index(error.argmax(), error.shape)
    assert sum(report["histogram"].values()) == error.size


@pytest.mark.parametrize(("place", "words"), [(np.s_[:, 3], "in channel 3"), (np.s_[..., ::7, :], "on the border")])
def test_show_says_where_the_error_lies(cli, place, words):
    tensors = {name: x.copy() for name, x in tensors_of("head-fp32").items()}
    tensors["box2_out"][place] += 50
    np.savez("out.npz", **tensors)
    cli("run", *recorded("head-fp32", plain=False)[:-1], "out.npz")
    assert words in cli("show", "box2").text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["frist"], 'Did you mean "first"'),
        (["x"], 'such as "first"'),
        (["act", "--sample", "2"], "2 samples"),
        (["act", "--export", "model.onnx"], "would overwrite"),
        (["act", "--run", "."], "no saved run"),
    ],
)
def test_bad_arguments_to_show(cli, arguments, words):
    compare(saved(small()[0]), samples=2, candidate="ort:plain", save="kept")
    result = cli("show", "--run", "kept", *arguments)
    assert result.code == 2 and words in result.err and not history.FOLDER.exists()


@pytest.mark.parametrize("command", ["show", "bisect"])
def test_without_a_run(cli, command):
    result = cli(command)
    assert result.code == 2 and "layerdiff run" in result.err


@pytest.mark.parametrize("file", ["model.onnx", "in.json"])
def test_a_changed_file_is_noticed(cli, file):
    faulty_run(cli)
    os.utime(file, (1, 1))
    assert "changed" not in cli("show").text
    Path(file).write_bytes(Path(file).read_bytes().replace(b"1", b"2"))
    assert f"{file} has changed" in cli("show").text
    result = cli("bisect")
    assert result.code == 2 and f"{file} has changed" in result.err


def test_a_saved_folder_stands_alone(cli):
    cli("run", *recorded("triangle-fault"), "--save", "kept")
    shutil.rmtree(".layerdiff")
    assert cli("show", "c3", "--run", shutil.move("kept", "moved")).report["fits"]
    assert cli("run", *recorded("triangle-fault"), "--save", "moved").code == 2


def test_a_run_from_a_gpu_in_format_1_opens_whole(cli):
    kept = FIXTURES / "saved-run-1"
    report = json.loads((kept / "report.json").read_text())
    assert report["candidate"]["backend"] == "trt"
    for row in report["layers"]:
        shown = cli("show", row["node"], "--run", kept).report
        assert shown["layer"].items() >= row.items()
        assert shown["fits"]["exact"] == pytest.approx(row["own_error"], rel=1e-3)
    assert cli("show", "--run", kept).findings == [("fault", ["triangle"])]


@pytest.mark.parametrize("file", ["run.json", "report.json", "graph.onnx", "tensors-1/0.bin", "tensors-1/index.jsonl"])
def test_a_damaged_run_is_refused_clearly(cli, file):
    os.truncate(Path(shutil.copytree(FIXTURES / "saved-run-1", "kept"), file), 40)
    result = cli("show", "--run", "kept")
    assert result.code == 2 and "damaged" in result.err


def test_a_newer_format_says_to_upgrade(cli):
    index = Path(shutil.copytree(FIXTURES / "saved-run-1", "kept"), "run.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    assert "Upgrade" in cli("show", "--run", "kept").err


def test_the_budget_prunes_and_keeps_what_matters(cli, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_DISK", "20K")
    cli("run", *recorded("head-tf32"), "--save", "kept")
    cli("run", *recorded("triangle-fault"))
    assert len(history.runs()) == 1 and cli("show").report["worst"] and cli("show", "--run", "kept").report["worst"]
    assert "not kept" in cli("show", "c3_act").text


def test_an_unwritable_folder_costs_a_note(cli):
    history.FOLDER.write_text("in the way")
    result = cli("run", *recorded("head-tf32"))
    assert result.code == 0 and "could not be kept" in result.text


def test_a_full_disk_spoils_no_earlier_run(cli):
    resource = pytest.importorskip("resource")
    faulty_run(cli)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        second = process("run", *recorded("head-tf32"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "do not fit on the disk" in second.communicate()[0] and cli("show").report["node"] == "act"


def test_two_runs_at_once():
    both = [process("run", *recorded(name)) for name in ("head-tf32", "triangle-fault")]
    assert [(each.communicate(), each.returncode)[1] for each in both] == [0, 1]
    assert len(history.runs()) == 2 and kills.readable()


def test_a_kill_leaves_the_last_run_readable():
    assert all(kills.trials(4, 0, environment()))


def test_a_name_stays_text(cli):
    assert f"✗ {MARKUP}  Tanh" in faulty_run(cli, name=MARKUP).out and MARKUP in cli("show", MARKUP).out
    result = faulty_run(cli, name="\x1b[2J../../x")
    assert "\x1b" not in result.out + cli("show", "--export", "node.npz").out
    assert not any("/" in name for name in np.load("node.npz"))
