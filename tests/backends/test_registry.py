"""Backends by name, and one from another package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff.backends import registry
from layerdiff.backends.capabilities import EngineBuilder, Optimizer, Oracle
from tests.support import environment, saved, small


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """Runs a command in a process that finds the toy package, installed by pip."""
    pytest.importorskip("hatchling")
    site = tmp_path_factory.mktemp("site")
    flags = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, Path(__file__).parent / "toy"], check=True)
    settings = environment()
    settings["PYTHONPATH"] += f"{os.pathsep}{site}"

    def run(*arguments):
        Path("out.json").unlink(missing_ok=True)
        command = [sys.executable, "-m", "layerdiff", *map(str, arguments), "--json", "out.json"]
        result = subprocess.run(command, env=settings, text=True, capture_output=True)
        assert "Traceback" not in result.stderr
        return result, json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None

    return run


def causes(report):
    return [(each["cause"], each["nodes"]) for each in report["findings"]]


def test_another_packages_backend_gives_a_finding(with_toy, cli):
    result, report = with_toy("run", saved(small()[0]), "--candidate", "toy")
    assert (result.returncode, causes(report)) == (1, [("fault", ["act"])])
    assert report["candidate"]["title"] == "Toy 1.0"
    _, report = with_toy("bisect", "--repro", "repro")
    assert causes(report) == [("fault", ["act"])] and report["candidate"]["backend"] == "toy"
    reproducer = report["reproducer"]
    assert (reproducer["nodes"], reproducer["verified"]) == (["act"], False)
    assert reproducer["command"].startswith("layerdiff run model.onnx --inputs inputs.json --candidate toy")
    assert cli("show").report["node"] == "act"  # where the package is not installed


def test_it_is_not_blamed_where_it_is_right(with_toy):
    b = Builder()
    model = b.model(b("Relu", b.linear(b.input("x", [4, 64]), 64, 64)))
    assert with_toy("run", saved(model), "--candidate", "toy")[1]["verdict"] == "match"


def test_doctor_lists_it_beside_those_that_are_broken(with_toy):
    result, report = with_toy("doctor")
    components = {each["name"]: each for each in report["components"]}
    assert result.returncode == 0 and components["toy"]["ok"] and "toy" in report["summary"]
    assert components["ort"]["state"].startswith("ONNX Runtime")  # no package can take a built-in name
    assert not components["toy-missing"]["ok"] and "lacks run" in components["toy-unfinished"]["state"]


def test_one_that_is_broken_never_gives_way_to_another(with_toy):
    result, report = with_toy("run", saved(small()[0]), "--candidate", "toy-missing")
    assert (result.returncode, report) == (3, None) and "layerdiff_toy_missing" in result.stderr


def test_one_that_has_not_said_that_it_rounds_cannot_verify_a_fix(with_toy):
    result, _ = with_toy("fix", saved(small()[0]), "--candidate", "toy", "--precision", "fp16", "-o", "out.onnx")
    assert result.returncode == 2 and "Toy does not round as FP16 does" in result.stderr


def test_an_unknown_name_lists_the_known_ones(cli):
    result = cli("run", saved(small()[0]), "--candidate", "openvin", "--inputs", inputs())
    assert result.code == 2 and 'Did you mean "openvino"' in result.err


def inputs():
    np.savez("in.npz", **small()[1])
    return "in.npz"


def test_what_each_built_in_backend_can_do():
    def having(capability):
        return [name for name in registry.BUILT_IN if issubclass(registry.load(name), capability)]

    assert having(Optimizer) == ["ort", "ort:cuda", "ort:tensorrt"]
    assert (having(EngineBuilder), having(Oracle)) == (["trt"], ["ort:plain"])


def test_saved_outputs_keep_a_name_that_a_backend_has_since_taken(cli):
    Path("openvino").mkdir()
    Path("openvino/model.bin").write_bytes(b"weights")
    Path("openvino/config.json").write_text("{}")
    assert registry.is_name("openvino")
    Path("openvino/model.bin").unlink()
    np.save("openvino/last_out.npy", np.zeros((4, 16), np.float32))
    assert (
        cli("run", saved(small()[0]), "--candidate", "openvino", "--inputs", inputs()).report["candidate"]["backend"]
        == "file"
    )
    assert cli("bisect").report["candidate"]["backend"] == "file"
