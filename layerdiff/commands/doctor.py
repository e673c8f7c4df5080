"""`layerdiff doctor`: what is installed, what works, and the command that fixes each gap."""

import os
import platform

from layerdiff import __version__
from layerdiff.backends.survey import Gpu, find_gpu, survey, version_of
from layerdiff.core.answers import Component, DoctorReport
from layerdiff.core.hardware import fast_precisions, speed_sentence
from layerdiff.core.vocabulary import Verdict
from layerdiff.wording import doctor as words

_LIBRARIES = ("onnx", "polygraphy", "onnx-graphsurgeon", "numpy")


def examine(capability: str | None) -> DoctorReport:
    if capability:
        fast_precisions(capability)  # refuses a bad one before any runtime is started
    gpu = find_gpu()
    runtimes = survey(has_gpu=gpu is not None)
    report = DoctorReport(
        command="doctor",
        verdict=Verdict.OK if runtimes.candidates else Verdict.UNUSABLE,
        summary=words.summary_of(runtimes.candidates),
        components=[_own_line(), _gpu_line(gpu), *runtimes.components, _pytorch_line()],
    )
    if capability := capability or (gpu.capability if gpu else None):
        report.fast_precisions = fast_precisions(capability)
        report.notes.append(speed_sentence(capability))
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        report.notes.append(words.TF32_IS_OFF)
    return report


def _own_line() -> Component:
    versions = ", ".join(f"{name} {version_of(name) or '?'}" for name in _LIBRARIES)
    return Component("layerdiff", f"{__version__} on Python {platform.python_version()}; {versions}", True)


def _gpu_line(gpu: Gpu | None) -> Component:
    if gpu is None:
        return Component("GPU", "none found", False, "nvidia-smi    # if there is one, this checks its driver")
    return Component("GPU", f"{gpu.name}, compute capability {gpu.capability}, CUDA {gpu.cuda}", True)


def _pytorch_line() -> Component:
    if version := version_of("torch"):
        return Component("PyTorch", version, True)
    return Component("PyTorch", "not installed; only --reference needs it", False, "pip install torch")
