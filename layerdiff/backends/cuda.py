"""The GPU, as NVIDIA's driver describes it, and CUDA's runtime. For workers: asking starts the driver."""

from __future__ import annotations

import ctypes
import glob
import os
import sys
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_RUNTIME = "libcudart.so*"
WHEEL_FOLDERS = ("nvidia/cu13/lib",)  # where pip puts it since CUDA 13, and Polygraphy does not look


def find_runtime() -> str | None:
    """The file of CUDA's runtime: where Polygraphy looks, or else where it does not. On Linux only."""
    usual = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), "/usr/local/cuda/lib64", "/usr/lib", "/lib"]
    wheels = [os.path.join(site, each) for each in ("nvidia/cuda_runtime/lib", *WHEEL_FOLDERS) for site in sys.path]
    folders = [*filter(None, usual), *wheels, *glob.glob("/usr/lib/*-linux-gnu")]
    return next(
        (file for each in folders for file in sorted(glob.glob(os.path.join(glob.escape(each), _RUNTIME)))), None
    )


def expose_runtime() -> None:
    """Polygraphy reads this variable itself, so it is not too late to set it."""
    if library := find_runtime():
        folders = [os.environ.get("LD_LIBRARY_PATH", ""), os.path.dirname(library)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def describe() -> dict[str, Any] | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    name, context = ctypes.create_string_buffer(256), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) and not driver.cuCtxSetCurrent(context):
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return {
        "name": name.value.decode(),
        "capability": f"{major.value}.{minor.value}",
        "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
        "memory": free.value or None,
    }
