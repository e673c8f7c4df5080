"""What `mark` tells its user to do."""

from collections.abc import Sequence
from pathlib import Path

from layerdiff.backends.tensorrt.device import DeviceFiles
from layerdiff.core.text import count, quoted, size
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision

_HEAVY = 1 << 28  # bytes a sample; as JSON, a small device cannot hold much more
ONLY_INT64_AND_BOOL = "Nothing is left to mark: the chosen tensors are all INT64 or bool. Leave out --no-int64-bool."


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


def may_be_refused(tensors: Sequence[str]) -> str:
    return (
        f"Among the marked is INT64 or bool: {quoted(tensors)}. TensorRT before 10 cannot return every such tensor. "
        "If the marked model does not build, mark again with --no-int64-bool."
    )


def too_sparse(every: int, tensors: int) -> str:
    return (
        f"--every {every} marks nothing, with only {count(tensors, 'tensor')} to choose from. Give at most {tensors}."
    )


def nothing_to_mark(model: str, *, elsewhere: bool) -> str:
    """`elsewhere` says that other nodes have tensors to mark."""
    kinds = "outputs already, constants, shapes, or of a type that TensorRT cannot return"
    if elsewhere:
        return f"Nothing to mark: the tensors of the chosen nodes are {kinds}. Choose other nodes, or none for all."
    return (
        f"Nothing to mark: the tensors of {model} are {kinds}. Run it on the device as it is, save its outputs, "
        "and give those to `layerdiff run` as --candidate."
    )


def summary_of(marked: Path, tensors: int, model: str, inputs: Path) -> str:
    return (
        f"{marked} returns {count(tensors, 'more tensor')}. "
        f"Copy it, {model} and {inputs} into one folder on the device."
    )
