"""The names of the runtimes, and the class behind each. No runtime's module is imported until it is asked for."""

import functools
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
    "ort:cuda": "layerdiff.backends.ort.runtime:Cuda",
    "ort:tensorrt": "layerdiff.backends.ort.runtime:TensorRTProvider",
    "emulate": "layerdiff.backends.emulate.runtime:Emulator",
    "openvino": "layerdiff.backends.openvino.runtime:OpenVINO",
}
# These have never meant anything else. Any other name may be what a script calls its saved outputs.
_RESERVED = ("trt", "ort", "ort:plain", "ort:cuda", "ort:tensorrt", "emulate")


@functools.cache
def _from_other_packages() -> dict[str, str]:
    return {each.name: each.value for each in metadata.entry_points(group=ENTRY_POINTS) if each.name not in BUILT_IN}


def names() -> list[str]:
    return [*BUILT_IN, *sorted(_from_other_packages())]


def is_registered(name: str) -> bool:
    return name in BUILT_IN or name in _from_other_packages()


def is_name(choice: Any) -> bool:
    """Whether what was given as a side names a runtime, and no file."""
    if not isinstance(choice, str):
        return False
    return choice in _RESERVED or (is_registered(choice) and not looks_like_outputs(Path(choice)))


def load(name: str) -> type[Runtime]:
    target = BUILT_IN.get(name) or _from_other_packages()[name]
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
