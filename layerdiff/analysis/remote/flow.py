"""Choosing the tensors, and writing the marked model with its inputs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layerdiff.analysis.remote.commands import Kit
from layerdiff.analysis.samples import random_note, samples_for
from layerdiff.core.answers import MarkReport
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.text import count, near_miss, size
from layerdiff.data import encode
from layerdiff.data.files import check_target, replacing, safe_name, write_text
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.mark import mark, markable_in_tensorrt
from layerdiff.graph.measure import tensor_bytes
from layerdiff.graph.model import Model, Node

_HEAVY = 1 << 28


@dataclass
class Choice:
    start: str | None = None
    stop: str | None = None
    names: Sequence[str] = ()
    every: int = 1


def _node(model: Model, name: str, flag: str) -> Node:
    if (node := model.by_name.get(name) or model.producer.get(name)) is None:
        hint = near_miss(name, [*model.by_name, *model.producer]) or " Use a name from the report."
        raise InputError(f'{flag} names "{name}", which is no node or tensor of {model.label}.{hint}')
    return node


def _chosen(model: Model, choice: Choice) -> list[str]:
    """A node can be judged only with what it reads, so that is marked too."""
    nodes = [_node(model, name, "--node") for name in choice.names]
    if choice.start or choice.stop or not nodes:
        first = _node(model, choice.start, "--from").index if choice.start else 0
        last = _node(model, choice.stop, "--to").index if choice.stop else len(model.nodes)
        if first > last:
            raise InputError(f'--from "{choice.start}" comes after --to "{choice.stop}" in the graph. Swap them.')
        nodes += model.nodes[first : last + 1]
    safe = markable_in_tensorrt(model, safe=True)
    available = set(safe)
    written = [name for node in nodes for name in node.writes]
    needed = model.behind(written, available.__contains__)
    wanted = {*written, *(name for node in needed for name in node.reads)}
    return [name for name in safe if name in wanted and name not in model.outputs][choice.every - 1 :: choice.every]


def prepare(source: str, inputs: str | None, target: Path, choice: Choice, options: Options) -> MarkReport:
    folder = target.with_name(f"{target.stem}.inputs")
    with contextlib.closing(Scratch()) as scratch:
        model = files.load(source, scratch.new("model"))
        samples = Store.write(scratch.new("inputs"), (each.items() for each in samples_for(model, inputs, options)))
        tensors = _chosen(model, choice)
        kit = _kit(source, model, samples, target, folder, options.precision)
        read = [source, inputs, *files.weight_files(model)]
        files.check_output(target, read)
        folder.mkdir(exist_ok=True)
        for name in ("inputs.json", "first.json", *kit.raw.values(), *kit.narrowed.values()):
            check_target(folder / name, read, "The inputs' file")
        files.save(Model(mark(model, tensors, typed=True), model.folder, model.label), target)
        _write_inputs(kit, samples)
        nbytes = tensor_bytes(model, {name: samples.shape(name) for name in samples.names})
    commands = {
        "On the device, with trtexec": kit.trtexec(old=False),
        "or with that of TensorRT 7 or 8": kit.trtexec(old=True),
        "or with Polygraphy": kit.polygraphy(rtx=False),
        "or with Polygraphy and TensorRT-RTX": kit.polygraphy(rtx=True),
        "Then here, with marked.json and plain.json": kit.back("inputs.json"),
    }
    report = MarkReport(
        command="mark",
        model=model.label,
        verdict="ok",
        output=str(target),
        inputs=str(folder),
        tensors=tensors,
        commands=commands,
    )
    if len(samples) > 1:
        commands["or after trtexec, which runs the first sample only"] = kit.back("first.json")
    report.notes = _notes(options, inputs, sum(nbytes.get(name, 0) for name in tensors))
    report.summary = (
        f"{target} returns {count(len(tensors), 'more tensor')}. "
        f"Copy it, {model.label} and {folder} into one folder on the device."
    )
    return report


def _kit(source: str, model: Model, samples: Store, target: Path, folder: Path, precision: str | None) -> Kit:
    raw = {name: f"{number}-{safe_name(name).replace(',', '_')}.bin" for number, name in enumerate(samples.names)}
    narrowed = {
        name: file.removesuffix("bin") + "int32.bin" if samples.get(name).dtype == np.int64 else file
        for name, file in raw.items()
    }
    seen = {
        spec.name: [samples.shape(spec.name, sample) for sample in range(len(samples))]
        for spec in model.inputs
        if spec.name in samples and not all(isinstance(length, int) for length in spec.shape or ())
    }
    least, most = (
        {name: tuple(map(pick, zip(*shapes, strict=True))) for name, shapes in seen.items()} for pick in (min, max)
    )
    return Kit(
        source,
        target,
        folder,
        raw,
        narrowed,
        {name: shapes[0] for name, shapes in seen.items()},
        least,
        most,
        precision,
    )


def _write_inputs(kit: Kit, samples: Store) -> None:
    write_text(kit.folder / "inputs.json", encode.polygraphy_inputs(map(samples.sample, range(len(samples)))))
    if len(samples) > 1:
        write_text(kit.folder / "first.json", encode.polygraphy_inputs([samples.sample(0)]))
    for name, values in samples.sample(0).items():
        forms = {kit.raw[name]: values}
        if kit.narrowed[name] not in forms:  # TensorRT before 10 clamps int64 to int32
            forms[kit.narrowed[name]] = np.clip(values, -(2**31), 2**31 - 1).astype(np.int32)
        for file, array in forms.items():
            with replacing(kit.folder / file) as partial:
                partial.write_bytes(array.tobytes())


def _notes(options: Options, inputs: str | None, nbytes: int) -> list[str]:
    notes = [random_note(options)] if inputs is None else []
    notes.append("Add the flags of your real build, so that these engines are built as it is.")
    if options.precision in ("fp16", "bf16", "int8"):
        notes.append(
            f"TensorRT 11 and TensorRT-RTX have no --{options.precision}: a model's own types decide. For them, mark "
            "the converted model that you ship, and leave the flag out."
        )
    if nbytes > _HEAVY:
        notes.append(f"The marked tensors come to {size(nbytes)} a sample. `--every 10` marks a tenth of them.")
    return notes
