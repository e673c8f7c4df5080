"""`doctor` on other interpreters. A cure that needs only a package index is really run."""

import dataclasses
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from layerdiff.backends import cuda
from layerdiff.backends.ort import installation as of_ort
from layerdiff.backends.tensorrt import installation as of_tensorrt
from layerdiff.core.answers import Component
from layerdiff.hosts.host import Package, ThisHost
from tests.support import interpreter, saved, small


def components(result):
    return {each["name"]: each for each in result.report["components"]}


def test_it_describes_the_far_interpreter(cli):
    result = cli("doctor", "--candidate-python", interpreter("ort-1.19"))
    found = components(result)
    assert result.code == 0 and found["Python"]["state"].startswith("3.8.") and "1.19.2" in found["ort"]["state"]
    assert "ort-1.19/bin/python -m pip install openvino" in found["openvino"]["fix"] and not found["PyTorch"]["ok"]


def test_it_lists_the_other_providers(cli):
    result = cli("doctor", "--reference-python", interpreter("ort-openvino"))
    assert components(result)["ort:openvino"]["ok"] and "ort:openvino" in result.report["summary"]


def test_its_cures_for_onnx_runtime_work(cli, monkeypatch):
    interpreter("ort-1.23")  # the environments are there only where packages can be fetched
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_COMPILE", "0")  # which is how pip's variables say --no-compile
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "my env"], check=True)
    python = str(Path("my env/bin/python").absolute())

    def doctor():
        return cli("doctor", "--candidate-python", python)

    def shell(command):
        subprocess.run(command, shell=True, check=True, capture_output=True)

    def pip(words):
        shell(f"{shlex.quote(python)} -m pip {words}")

    bare = doctor()
    assert bare.code == 3 and not components(bare)["NumPy"]["ok"]
    assert components(bare)["ort"]["state"] == "ONNX Runtime is not installed."
    shell(components(bare)["ort"]["fix"])
    version = components(doctor())["ort"]["state"].split()[2]

    pip("install --no-deps onnxruntime-gpu")
    mixed = components(doctor())
    assert "over each other" in mixed["packages"]["state"]
    assert "over each other" in cli("run", saved(small()[0]), "--candidate", "ort", "--candidate-python", python).text
    shell(mixed["packages"]["fix"])
    cured = components(doctor())
    assert "packages" not in cured and cured["ort"]["ok"] and version in cured["ort"]["state"]

    pip("install --no-deps onnxruntime-gpu")
    pip("uninstall -y onnxruntime-gpu")  # the obvious cure, which takes the other's files with it
    hollow = components(doctor())["ort"]
    assert not hollow["ok"]
    shell(hollow["fix"])
    assert doctor().code == 0


def host_with(*packages, folder="site", **facts):
    """This interpreter, as if it had these packages."""
    host = ThisHost()
    listed = [Package(*each.split("=="), folder) if isinstance(each, str) else each for each in packages]
    vars(host)["machine"] = dataclasses.replace(host.machine, packages=listed, executable="python", **facts)
    return host


@pytest.mark.parametrize(
    ("names", "has_gpu", "kept"),
    [
        (("onnxruntime==1.19.2", "onnxruntime-gpu==1.32.0"), True, "onnxruntime-gpu==1.32.0"),
        (("onnxruntime==1.19.2", "onnxruntime-gpu==1.32.0"), False, "onnxruntime==1.19.2"),
        (("onnxruntime==1.32.0", "onnxruntime-openvino==1.24.1"), False, "onnxruntime-openvino==1.24.1"),
    ],
)
def test_which_of_two_packages_stays(names, has_gpu, kept):
    assert of_ort.cure(host_with(*names), has_gpu).endswith(f"pip install {kept}")


def test_a_package_that_is_only_hidden_is_no_clash():
    assert of_ort.clash(host_with("onnxruntime==1.32.0", Package("onnxruntime-gpu", "1.20.0", "system"))) is None
    assert of_ort.clash(host_with("onnxruntime==1.32.0", "onnxruntime-ep-webgpu==0.4.0")) is None


def test_on_a_jetson_pip_is_no_cure():
    host = host_with("onnxruntime==1.23.2", "onnxruntime-gpu==1.20.0", is_jetson=True)
    [clash] = of_ort.examine_packages(host, has_gpu=True)
    assert clash.fix is None and "JetPack" in clash.state and of_ort.cure_for_cuda(host) is None
    assert "apt" in of_tensorrt.when_missing(host)[0] and "pip" not in of_tensorrt.when_missing(host)[1]
    assert "pip install tensorrt" in of_tensorrt.when_missing(host_with())[1]


def test_the_provider_needs_the_tensorrt_that_its_library_names():
    failed = Component("ort:tensorrt", "fell back", False)
    if not ThisHost().ask("find_files", "onnxruntime/capi/libonnxruntime_providers_tensorrt.so"):
        pytest.skip("needs onnxruntime-gpu")
    too_new = of_ort.without_tensorrt(host_with("tensorrt==11.0.1", "tensorrt-cu13==11.0.1"), failed)
    assert too_new.state == "needs TensorRT 10, and 11.0.1 is installed"
    assert too_new.fix == "python -m pip install 'tensorrt-cu13==10.*'"
    assert "uninstall -y tensorrt-cu12 &&" in of_ort.without_tensorrt(host_with("tensorrt-cu12==11.0.1"), failed).fix
    assert of_ort.without_tensorrt(host_with("tensorrt==10.16.1"), failed).state == "fell back"


def test_cuda_13s_runtime_is_found_where_pip_puts_it(monkeypatch, tmp_path):
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    if cuda.find_runtime():
        monkeypatch.setattr(cuda, "_RUNTIME", "libcudart.so.99")
    (folder := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (folder / "libcudart.so.99").touch()
    [missing] = of_tensorrt.examine_cuda_runtime(host_with(), "13.0", cuda.find_runtime())
    assert missing.fix == "python -m pip install nvidia-cuda-runtime"
    monkeypatch.syspath_prepend(tmp_path)
    [found] = of_tensorrt.examine_cuda_runtime(host_with(), "13.0", cuda.find_runtime())
    cuda.expose_runtime()
    assert found.ok and str(folder) in found.state and os.environ["LD_LIBRARY_PATH"] == str(folder)


@pytest.mark.parametrize(("candidate", "untested"), [("ort", set()), ("openvino", {"fp16"})])
def test_the_selftest_holds(cli, candidate, untested):
    pytest.importorskip("onnxruntime" if candidate == "ort" else candidate)
    result = cli("doctor", "--selftest", "--candidate", candidate)
    assert result.code == 0 and not result.report["recording"] and not list(Path().glob("*.zip"))
    assert [each["holds"] for each in result.report["selftest"]] == [
        None if each["precision"] in untested else True for each in result.report["selftest"]
    ]
    assert len(result.report["selftest"]) == 9


WRONG_TANH = """
import onnx
from onnx.reference import ReferenceEvaluator

def load(path):
    model = onnx.load(path)
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Tanh", "Softsign")
    evaluator = ReferenceEvaluator(model)
    return lambda feed: dict(zip(evaluator.output_names, evaluator.run(None, feed)))
"""


def test_a_selftest_that_fails_leaves_a_recording_that_opens(cli):
    Path("mine.py").write_text(WRONG_TANH)
    Path("layerdiff-selftest.zip").write_text("mine")
    result = cli("doctor", "--selftest", "--candidate", "mine.py:load")
    assert result.code == 1 and result.report["selftest"][0]["answer"] == 'fault at "squashed"'
    assert result.report["recording"] == "layerdiff-selftest-2.zip" and "Nothing was sent" in result.text
    assert (
        Path("layerdiff-selftest.zip").read_text() == "mine" and Path(result.report["recording"]).stat().st_size < 2e6
    )
    zipfile.ZipFile(result.report["recording"]).extractall("attached")
    assert cli("show", "squashed", "--run", "attached/fp32-healthy/run").report["findings"]


def test_the_selftest_takes_only_a_runtime(cli):
    assert cli("doctor", "--candidate", "ort").code == cli("doctor", "--selftest", "--candidate", "a.json").code == 2
