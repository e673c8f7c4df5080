"""TensorRT in a second interpreter, which has only that and NumPy, and if possible sees none of the test's files."""

import importlib.util
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import onnx
import pytest

from tests.backends.test_tensorrt import built, needs_the_fault
from tests.support import FIXTURES, live

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name in ("numpy", "tensorrt", "tensorrt_rtx", "nvidia"):
        spec = importlib.util.find_spec(name)
        for home in spec.submodule_search_locations if spec else ():
            for each in Path(home).parent.glob(f"{name}*"):
                if not (site / each.name).exists():
                    (site / each.name).symlink_to(each)
    return folder / "bin" / "python"


@pytest.fixture
def far(bare, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    words = ["env", "-u", "PYTHONPATH", str(bare)]
    hiding = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {shlex.quote(str(tmp_path))} && cd / && exec "$@"',
        "-",
    ]
    if subprocess.run([*hiding, "true"], capture_output=True).returncode == 0:
        words = [*hiding, *words]
    print("far:", words)
    return ["--candidate-python", shlex.join(words)]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("head-tf32", None),
        ("head-tf32", "fp32"),
        ("encoder-overflow", "fp16"),
        ("encoder-bf16", "bf16"),
        ("triangle-fault", None),
    ],
)
def test_the_findings_are_the_local_ones(cli, far, name, precision):
    words = ["run", *live(name), "--candidate", "trt", *(["--precision", precision] if precision else [])]
    here, there = cli(*words), cli(*words, *far)
    assert (there.report["verdict"], there.findings) == (here.report["verdict"], here.findings)
    assert len(there.report["layers"]) == len(here.report["layers"]) and there.report["candidate"]["interpreter"]
    assert there.report["candidate"]["device"] == here.report["candidate"]["device"]


def test_a_reproducer_is_verified_there(cli, far):
    needs_the_fault("triangle-fault")
    result = cli("bisect", *live("triangle-fault"), "--repro", "repro", *far)
    assert result.findings == [("fault", ["triangle"])] and result.report["reproducer"]["verified"]


def test_fix_works_through_it(cli, far):
    result = cli("fix", *live("encoder-overflow"), "--precision", "fp16", "-o", "out.onnx", *far)
    assert (
        result.code == 0 and result.report["candidate"]["backend"] == "trt" and "fixed" in result.report["latency_ms"]
    )
    assert {(each["node"][:3], each["ran_in"]) for each in result.report["kept"]} == {("ln2", "fp32")}


def test_an_engine_is_inspected_and_run_there(cli, far):
    engine = built(onnx.load(FIXTURES / "head-tf32/model.onnx"), "plain")
    here, there = cli("inspect", engine), cli("inspect", engine, "--profile", *far)
    assert there.report["layer_shares"] == here.report["layer_shares"] and "(Python 3." in there.report["runtime"]
    assert there.report["latency_ms"] > 0
    assert cli("run", *live("head-tf32"), "--candidate", engine, *far).report["verdict"] == "rounding"


def test_doctor_builds_an_engine_there(cli, far):
    result = cli("doctor", *far)
    assert (result.code, result.report["summary"]) == (0, "You can use trt in that interpreter.")
