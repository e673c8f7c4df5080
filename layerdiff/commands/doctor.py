"""`layerdiff doctor`: what is installed, what works, and the command that fixes each gap."""

from layerdiff import __version__
from layerdiff.backends.cures import install
from layerdiff.backends.survey import Gpu, find_gpu, survey
from layerdiff.core.answers import Component, DoctorReport
from layerdiff.core.hardware import fast_precisions, speed_sentence
from layerdiff.core.text import size
from layerdiff.core.vocabulary import Verdict
from layerdiff.hosts.host import Host, ThisHost
from layerdiff.hosts.opening import open_host
from layerdiff.wording import doctor as words

_LIBRARIES = ("onnx", "polygraphy", "onnx-graphsurgeon", "numpy")


def examine(capability: str | None, python: str | None = None) -> DoctorReport:
    """Of the interpreter that the command `python` starts, or else of this one."""
    if capability:
        fast_precisions(capability)  # refuses a bad one before any runtime is started
    with open_host(python) as host:
        far = _far_lines(host) if host.is_far else []
        gpu = find_gpu(host)
        runtimes = survey(host, has_gpu=gpu is not None)
        report = DoctorReport(
            command="doctor",
            verdict=Verdict.OK if runtimes.candidates else Verdict.UNUSABLE,
            summary=words.summary_of(runtimes.candidates, is_far=host.is_far),
            components=[_own_line(), *far, _gpu_line(gpu), *runtimes.components, _pytorch_line(host)],
        )
        if capability := capability or (gpu.capability if gpu else None):
            report.fast_precisions = fast_precisions(capability)
            report.notes.append(speed_sentence(capability))
        if host.ask("variable", "NVIDIA_TF32_OVERRIDE") == "0":
            report.notes.append(words.TF32_IS_OFF)
        if host.is_far and any(each.fix for each in report.components):
            report.notes.append(words.commands_are_for(host.machine.name))
    return report


def _own_line() -> Component:
    machine = ThisHost().machine
    versions = ", ".join(f"{name} {machine.version_of(name) or '?'}" for name in _LIBRARIES)
    return Component("layerdiff", f"{__version__} on Python {machine.python}; {versions}", True)


def _far_lines(host: Host) -> list[Component]:
    machine = host.machine
    memory = f", {size(machine.memory)} free" if machine.memory else ""
    state = f"{machine.python} at {machine.executable} on {machine.name}, {machine.platform}{memory}"
    if host.has_module("numpy"):
        return [Component("Python", state, True), Component("NumPy", machine.version_of("numpy") or "installed", True)]
    return [Component("Python", state, True), Component("NumPy", "not installed", False, install(host, "numpy"))]


def _gpu_line(gpu: Gpu | None) -> Component:
    if gpu is None:
        return Component("GPU", "none found", False, "nvidia-smi    # if there is one, this checks its driver")
    return Component("GPU", f"{gpu.name}, compute capability {gpu.capability}, CUDA {gpu.cuda}", True)


def _pytorch_line(host: Host) -> Component:
    if version := host.machine.version_of("torch"):
        return Component("PyTorch", version, True)
    fix = None if host.machine.is_jetson else install(host, "torch")
    return Component("PyTorch", "not installed; only --reference needs it", False, fix)
