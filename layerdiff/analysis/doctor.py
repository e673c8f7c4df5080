"""`layerdiff doctor`: what is installed, what works, and the command that mends each gap."""

import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata

from layerdiff import __version__
from layerdiff.backends import trt
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.backends.worker import Worker
from layerdiff.core.answers import Component, DoctorReport
from layerdiff.core.errors import BackendError
from layerdiff.core.hardware import fast_precisions, speed_sentence
from layerdiff.core.options import Options
from layerdiff.core.text import listing
from layerdiff.data.scratch import Scratch
from layerdiff.graph.model import trivial_model

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-training")
_NO_GPU = "needs an NVIDIA GPU"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0][:200]


def _onnx_runtime(scratch: Scratch, has_gpu: bool) -> Iterator[Component]:
    present = [name for name in _RUNTIMES if _version(name)]
    if len(present) > 1:
        keep = "onnxruntime-gpu" if "onnxruntime-gpu" in present else present[0]
        fix = f"pip uninstall -y {' '.join(present)} && pip install {keep}"
        yield Component("packages", f"{listing(present)} clash: they install the same module", False, fix)
    fixes = {
        "ort": "pip install --force-reinstall onnxruntime-gpu",
        "ort:cuda": 'pip uninstall -y onnxruntime; pip install "onnxruntime-gpu[cuda,cudnn]"',
        "ort:tensorrt": "pip install onnxruntime-gpu tensorrt, and put TensorRT's libraries on the loader's path",
    }
    for name, fix in fixes.items():
        if name != "ort" and not has_gpu:
            yield Component(name, _NO_GPU, False)
            continue
        with contextlib.closing(OnnxRuntime(name, Options(timeout=120), scratch)) as backend:
            try:
                backend.load(trivial_model())
                yield Component(name, backend.traits().side.title, True)
            except BackendError as error:
                yield Component(name, _first_line(error).split(" Run `")[0], False, fix)


def _tensorrt(scratch: Scratch, has_gpu: bool) -> Iterator[Component]:
    classic = [name for name in ("tensorrt-cu11", "tensorrt-cu12", "tensorrt-cu13") if _version(name)]
    if len(classic) > 1:
        yield Component(
            "packages",
            f"{listing(classic)} clash",
            False,
            f"pip uninstall -y {' '.join(classic)} && pip install tensorrt",
        )
    if not trt.installed():
        yield Component(
            "trt",
            "not installed" + ("" if has_gpu else f", and {_NO_GPU}"),
            False,
            "pip install tensorrt    # or tensorrt-rtx",
        )
        return
    with contextlib.closing(trt.TensorRT(Options(timeout=120), scratch, None)) as backend:
        try:
            state = (
                backend.traits().side.title if has_gpu else f"{backend.facts['version']} is installed, but {_NO_GPU}"
            )
            yield Component("trt", state, has_gpu)
        except BackendError as error:
            yield Component(
                "trt",
                _first_line(error),
                False,
                f"pip install --force-reinstall {str(trt.installed()).replace('_', '-')}",
            )


def examine(capability: str | None) -> DoctorReport:
    report = DoctorReport(command="doctor")
    found = report.components
    if capability:
        report.fast_precisions = fast_precisions(capability)
    versions = ", ".join(
        f"{name} {_version(name) or '?'}" for name in ("onnx", "polygraphy", "onnx-graphsurgeon", "numpy")
    )
    found.append(Component("layerdiff", f"{__version__} on Python {platform.python_version()}; {versions}", True))
    with contextlib.closing(Worker("layerdiff.backends.cuda", "NVIDIA's driver", 120)) as worker:
        try:
            gpu = worker.call("describe")
        except BackendError:
            gpu = None
    if gpu:
        found.append(
            Component("GPU", f"{gpu['name']}, compute capability {gpu['capability']}, CUDA {gpu['cuda']}", True)
        )
        capability = capability or gpu["capability"]
        report.fast_precisions = fast_precisions(capability)
    else:
        found.append(Component("GPU", "none found", False, "nvidia-smi    # if there is one, this checks its driver"))
    with contextlib.closing(Scratch()) as scratch:
        found += [*_onnx_runtime(scratch, bool(gpu)), *_tensorrt(scratch, bool(gpu))]
    torch = _version("torch")
    found.append(
        Component(
            "PyTorch",
            torch or "not installed; only --reference needs it",
            bool(torch),
            None if torch else "pip install torch",
        )
    )
    if capability:
        report.notes.append(speed_sentence(capability))
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        report.notes.append("NVIDIA_TF32_OVERRIDE=0 is set here, so TF32 is off, whatever it is where the model ships.")
    working = [each.name for each in found if each.ok and each.name.startswith(("ort", "trt"))]
    report.verdict = "ok" if "ort" in working else "unusable"
    report.summary = (
        f"You can use {listing([*working, 'emulate', 'saved outputs'], 6)} as --candidate."
        if "ort" in working
        else "ONNX Runtime does not work, and every comparison needs it."
    )
    return report
