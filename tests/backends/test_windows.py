"""What differs on Windows, with that one difference put in. None of it has run there."""

import os
import subprocess
import sys

import pytest

from layerdiff.core.text import change_folder, command
from layerdiff.hosts.far import _words_of
from tests.support import environment, live

# ONNX Runtime's own `preload_dlls`, told that it is on Windows beside a PyTorch that has CUDA.
_PRELOAD = """
import ctypes, importlib.metadata, platform, sys, onnxruntime
from layerdiff.backends.ort import worker
loaded, real = [], importlib.metadata.version
cuda = onnxruntime.cuda_version.replace(".", "")
importlib.metadata.version = lambda name: f"2.9.0+cu{cuda}" if name == "torch" else real(name)
platform.system, ctypes.CDLL = lambda: "Windows", lambda path, *_, **__: loaded.append(str(path))
worker.runner._preload("CUDAExecutionProvider")
print(any("cudart" in each for each in loaded), sys.modules["torch"])
"""


def test_cudas_libraries_are_loaded_though_torch_is_hidden():
    if not pytest.importorskip("onnxruntime").cuda_version:
        pytest.skip("needs onnxruntime-gpu")
    printed = subprocess.check_output([sys.executable, "-c", _PRELOAD], env=environment(), text=True)
    assert printed.splitlines()[-1] == "True None"


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        ("--onnx=C:\\models\\m.onnx", "--onnx=C:\\models\\m.onnx"),
        ("x:[1,3]", '"x:[1,3]"'),
        ("C:\\my models\\", '"C:\\my models\\\\"'),
        ('a" & calc "', '"a"" & calc """'),
        ("%PATH%", '""^%"PATH"^%""'),
        ("a\ncalc", '"a\\ncalc"'),
        ("", '""'),
    ],
)
def test_a_word_stays_one_word_in_cmd(word, quoted):
    assert command("run", word, windows=True) == f"run {quoted}"


def test_settings_folders_and_interpreters(monkeypatch):
    assert command("a", environment={"B": "0"}) == "B=0 a"
    monkeypatch.setattr(sys, "platform", "win32")
    assert command("a", environment={"B": "0"}) == 'set "B=0" && a' and change_folder("D:\\r") == "cd /d D:\\r"
    assert _words_of('"C:\\Program Files\\python.exe" -I') == ["C:\\Program Files\\python.exe", "-I"]


def test_a_run_is_saved_to_another_drive(cli, monkeypatch):
    def no_way(path, start):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    model, _, inputs = live("head-tf32")
    os.symlink(model, "model.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", no_way)
        assert cli("run", "model.onnx", "--inputs", inputs, "--candidate", "ort", "--save", "kept").code == 0
    assert cli("bisect", "--run", "kept").code == 0
