"""What is wrong with an installation of TensorRT, and the commands that cure it."""

from layerdiff.backends.cuda import WHEEL_FOLDERS
from layerdiff.backends.cures import install, replace
from layerdiff.core.answers import Component
from layerdiff.core.text import command, listing
from layerdiff.hosts.host import Host, Package

_CLASSIC = ("tensorrt-cu11", "tensorrt-cu12", "tensorrt-cu13")
_SYSTEM_PYTHON = "/usr/bin/python3"
_FROM_APT = "/usr/lib/python3*/dist-packages/tensorrt"


def _packages(host: Host, *, rtx: bool) -> list[Package]:
    """One TensorRT comes as several: bindings, libraries, and one or two that only name those."""
    found = [each for each in host.machine.packages if each.name.startswith("tensorrt") and "llm" not in each.name]
    return [each for each in found if ("rtx" in each.name) == rtx]


def examine_packages(host: Host) -> list[Component]:
    present = _packages(host, rtx=False)
    builds = [each for each in present if each.name in _CLASSIC]
    if len(builds) < 2:
        return []
    fix = replace(host, [each.name for each in present], f"{builds[-1].name}=={builds[-1].version}")
    return [Component("packages", f"{listing(each.name for each in builds)} clash", False, fix)]


def when_missing(host: Host) -> tuple[str, str]:
    """The state, and its cure."""
    if not host.machine.is_jetson:
        return "not installed", install(host, "tensorrt") + "    # or tensorrt-rtx"
    if host.ask("find_files", _FROM_APT):
        state = f"on a Jetson it comes from apt, and only {_SYSTEM_PYTHON} sees it. Give that as --candidate-python"
        return state, command("layerdiff", "doctor", "--candidate-python", _SYSTEM_PYTHON)
    return "not installed. On a Jetson it comes from apt, and not from pip", "sudo apt install python3-libnvinfer"


def when_broken(host: Host, *, rtx: bool) -> str | None:
    if host.machine.is_jetson:
        return "sudo apt install --reinstall python3-libnvinfer"
    present = _packages(host, rtx=rtx)
    if not present:
        return None
    outermost = min(present, key=lambda each: len(each.name))
    return replace(host, [each.name for each in present], f"{outermost.name}=={outermost.version}")


def examine_cuda_runtime(host: Host, cuda: str, library: str | None) -> list[Component]:
    """Polygraphy needs `libcudart`, and TensorRT does not. `cuda` is the driver's version."""
    if library is None:
        major = int(cuda.partition(".")[0])
        fix = install(host, "nvidia-cuda-runtime" if major >= 13 else f"nvidia-cuda-runtime-cu{major}")
        return [Component("libcudart", "not found", False, None if host.machine.is_jetson else fix)]
    folder = library.rpartition("/")[0]
    if folder.endswith(WHEEL_FOLDERS):
        return [Component("libcudart", f"in {folder}. To run Polygraphy yourself, add that to LD_LIBRARY_PATH", True)]
    return []
