"""What `mark` tells its user to do."""

from pathlib import Path

from layerdiff.backends.tensorrt.device import DeviceFiles
from layerdiff.core.text import count, size
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision

_HEAVY = 1 << 28  # bytes a sample; as JSON, a small device cannot hold much more


def commands_for(device: DeviceFiles, samples: int) -> dict[str, list[str]]:
    commands = {
        "On the device, with trtexec": device.trtexec(old=False),
        "or with that of TensorRT 7 or 8": device.trtexec(old=True),
        "or with Polygraphy": device.polygraphy(rtx=False),
        "or with Polygraphy and TensorRT-RTX": device.polygraphy(rtx=True),
        "Then here, with marked.json and plain.json": device.comparison("inputs.json"),
    }
    if samples > 1:
        commands["or after trtexec, which runs the first sample only"] = device.comparison("first.json")
    return commands


def notes_for(precision: Precision | None, nbytes: int) -> list[str]:
    notes = ["Add the flags of your real build, so that these engines are built as it is."]
    if precision in (*SIXTEEN_BIT, Precision.INT8):
        notes.append(
            f"TensorRT 11 and TensorRT-RTX have no --{precision}: a model's own types decide. For them, mark "
            "the converted model that you ship, and leave the flag out."
        )
    if nbytes > _HEAVY:
        notes.append(f"The marked tensors come to {size(nbytes)} a sample. `--every 10` marks a tenth of them.")
    return notes


def summary_of(marked: Path, tensors: int, model: str, inputs: Path) -> str:
    return (
        f"{marked} returns {count(tensors, 'more tensor')}. "
        f"Copy it, {model} and {inputs} into one folder on the device."
    )
