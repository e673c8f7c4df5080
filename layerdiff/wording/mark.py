"""What `mark` tells its user to do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from layerdiff.backends.tensorrt.device import TARGETS, DeviceFiles, Tool
from layerdiff.backends.tensorrt.plan import Plan
from layerdiff.backends.tensorrt.release import EIGHT, ELEVEN, RTX, SEVEN, TEN
from layerdiff.core.options import Options
from layerdiff.core.text import count, listing, quoted, size
from layerdiff.core.vocabulary import Precision
from layerdiff.graph.quantizers import is_quantized

_HEAVY = 1 << 28  # bytes a sample; as JSON, a small device cannot hold much more
ONLY_INT64_AND_BOOL = "Nothing is left to mark: the chosen tensors are all INT64 or bool. Leave out --no-int64-bool."
_HEADINGS = {
    (Tool.TRTEXEC, TEN): "On the device, with trtexec",
    (Tool.TRTEXEC, SEVEN): "or with that of TensorRT 7 or 8",
    (Tool.TRTEXEC, EIGHT): "or with that of TensorRT 8.6",
    (Tool.TRTEXEC, ELEVEN): "or with that of TensorRT 11",
    (Tool.POLYGRAPHY, TEN): "or with Polygraphy",
    (Tool.POLYGRAPHY, EIGHT): "or with Polygraphy and TensorRT 8.6",
    (Tool.POLYGRAPHY, ELEVEN): "or with Polygraphy and TensorRT 11",
    (Tool.POLYGRAPHY, RTX): "or with Polygraphy and TensorRT-RTX",
}


def commands_for(device: DeviceFiles) -> tuple[dict[str, list[str]], list[str]]:
    """By heading, and a note on each that falls short. A version has lines of its own only where it needs them."""
    found = {target: lines for target in TARGETS if (lines := device.lines_for(*target))}
    oldest = found.get((Tool.TRTEXEC, SEVEN))
    if oldest and not oldest.lacking:
        del found[Tool.TRTEXEC, EIGHT]
    commands: dict[str, list[str]] = {}
    notes = []
    for (tool, release), each in found.items():
        if each.lines not in commands.values():
            commands[_HEADINGS[tool, release]] = each.lines
            notes += [f"The {tool.value} of {release} cannot be given {listing(each.lacking)}."] if each.lacking else []
        elif (tool, release) == (Tool.TRTEXEC, EIGHT):
            notes.append(f"With {release}, use the first two trtexec commands.")
    commands["Then here, with marked.json and plain.json"] = device.comparison("inputs.json")
    if len(device.samples) > 1:
        commands["or after trtexec, which runs the first sample only"] = device.comparison("first.json")
    return commands, notes


def on_versions(device: DeviceFiles) -> Iterator[str]:
    for precision, each in device.conversions.items():
        yield (
            f"Where no flag sets {precision.upper()}, the commands build {each.marked.name} and {each.plain.name}, "
            "which are converted. Copy those too."
        )
    plans = [Plan(release, device.options, device.options.precision) for release in (EIGHT, ELEVEN, RTX)]
    if unable := [plan for plan in plans if plan.lacks(device.model)]:
        lacked = f"{unable[0].lacks(device.model)}".upper()
        yield f"There is no command for {listing(str(plan.release) for plan in unable)}: no flag there gives {lacked}."
    options = device.options
    if options.precision is Precision.INT8 and not options.calibration_cache and not is_quantized(device.model):
        yield "Give your --calibration-cache. Without it, trtexec makes up the scales, and its outputs mean nothing."


def notes_for(options: Options, nbytes: int) -> list[str]:
    notes = (
        [] if options.like_trtexec else ["Give your real build as --like-trtexec, so that these engines are like it."]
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
