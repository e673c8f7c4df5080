"""The names of the runtimes, and the class behind each. No runtime's module is imported until it is asked for."""

import functools
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Runtime
from layerdiff.core.errors import Unavailable
from layerdiff.data.outputs import looks_like_outputs

ENTRY_POINTS = "layerdiff.backends"  # the group under which another package registers one
BUILT_IN = {
    "trt": "layerdiff.backends.tensorrt.runtime:TensorRT",
    "ort": "layerdiff.backends.ort.runtime:Cpu",
    "ort:plain": "layerdiff.backends.ort.runtime:Plain",
    "ort:cuda": "layerdiff.backends.ort.providers:Cuda",
    "ort:tensorrt": "layerdiff.backends.ort.providers:TensorRTProvider",
    "emulate": "layerdiff.backends.emulate.runtime:Emulator",
    "openvino": "layerdiff.backends.openvino.runtime:OpenVINO",
}
# `ort:NAME` is any provider. Of these, more is known than its name.
_ANY_PROVIDER = "layerdiff.backends.ort.providers:Provider"
_PROVIDERS = {
    "cpu": BUILT_IN["ort"],
    "cuda": BUILT_IN["ort:cuda"],
    "tensorrt": BUILT_IN["ort:tensorrt"],
    "openvino": "layerdiff.backends.ort.providers:OpenVINOProvider",
    **dict.fromkeys(("webgpu", "dml"), "layerdiff.backends.ort.providers:TypedGpu"),
}
_OWN = "layerdiff.backends.own.runtime:OwnRuntime"
CALLABLE = "callable"  # the name of a runtime that was given as a Python object
# These have never meant anything else. Any other name may be what a script calls its saved outputs.
_RESERVED = ("trt", "ort", "ort:plain", "ort:cuda", "ort:tensorrt", "emulate")


@functools.cache
def _from_other_packages() -> dict[str, str]:
    return {each.name: each.value for each in metadata.entry_points(group=ENTRY_POINTS) if each.name not in BUILT_IN}


def names() -> list[str]:
    return [*BUILT_IN, *sorted(_from_other_packages())]


def provider_in(name: str) -> str | None:
    """That of `ort:NAME`, in which ONNX Runtime's own spelling will do too."""
    match = re.fullmatch(r"ort:([\w-]+?)(?:ExecutionProvider)?", name, re.IGNORECASE)
    return match[1].lower() if match and name != "ort:plain" else None


def is_registered(name: str) -> bool:
    return name in BUILT_IN or name in _from_other_packages() or provider_in(name) is not None


def name_of_own(choice: Any) -> str | None:
    """If what was given as the candidate is a function of the user's, or a file with one."""
    if isinstance(choice, str | os.PathLike):
        text = os.fspath(choice)
        return text if ".py" in (Path(text).suffix, Path(text.rpartition(":")[0]).suffix) else None
    return CALLABLE if callable(choice) else None


def _target(name: str) -> str:
    if name in BUILT_IN or name in _from_other_packages():
        return BUILT_IN.get(name) or _from_other_packages()[name]
    provider = provider_in(name)
    return _PROVIDERS.get(provider, _ANY_PROVIDER) if provider else _OWN


def is_name(choice: Any) -> bool:
    """Whether what was given as a side names a runtime, and no file."""
    if not isinstance(choice, str):
        return False
    return choice in _RESERVED or (is_registered(choice) and not looks_like_outputs(Path(choice)))


def load(name: str) -> type[Runtime]:
    target = _target(name)
    advice = "Upgrade or remove the package that registers it."
    try:
        found = metadata.EntryPoint(name, target, ENTRY_POINTS).load()
    except Exception as error:  # another package's import may raise anything
        raise Unavailable(f'The backend "{name}" cannot be imported from {target}:', advice, repr(error)) from None
    if not (isinstance(found, type) and issubclass(found, Runtime)):
        raise Unavailable(f'The backend "{name}" is {target}, which is no subclass of Runtime.', advice)
    if missing := sorted({*found.__abstractmethods__, *([] if hasattr(found, "label") else ["label"])}):
        raise Unavailable(f'The backend "{name}" is {target}, which lacks {", ".join(missing)}.', advice)
    return found
