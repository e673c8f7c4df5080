"""`layerdiff mark`: a marked model, its inputs and the commands for a device that cannot run layerdiff."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layerdiff.backends.tensorrt.device import DeviceFiles
from layerdiff.backends.tensorrt.markable import RETURNABLE_EVERYWHERE, RETURNABLE_MOSTLY
from layerdiff.core.answers import MarkReport
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.text import near_miss
from layerdiff.core.vocabulary import Precision, Verdict
from layerdiff.data import encode
from layerdiff.data.files import check_target, replacing, safe_name, write_text
from layerdiff.data.inputs import files_of
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.mark import likely_type, mark, markable_in_compiler
from layerdiff.graph.measure import tensor_bytes
from layerdiff.graph.model import Model, Node
from layerdiff.session.samples import stored_samples
from layerdiff.wording import mark as words
from layerdiff.wording.choices import sentences_for


@dataclass(frozen=True)
class Choice:
    """Which nodes to mark: a span in graph order and named ones, or with neither all; of their tensors, every Nth."""

    start: str | None = None
    stop: str | None = None
    names: Sequence[str] = ()
    every: int = 1
    int64_and_bool: bool = True


def prepare(source: str, inputs: str | None, target: Path, choice: Choice, options: Options) -> MarkReport:
    folder = target.with_name(f"{target.stem}.inputs")
    with contextlib.closing(Scratch()) as scratch:
        model = files.load(source, scratch.new("model"))
        given = stored_samples(model, inputs, options, scratch, source)
        samples = given.store
        tensors = _every_nth(model, choice)
        device = _device_files(source, model, samples, target, folder, options.precision)
        read = [source, *files_of(inputs), *files.weight_files(model)]
        files.check_output(target, read)
        folder.mkdir(exist_ok=True)
        for name in ("inputs.json", "first.json", *device.raw.values(), *device.narrowed.values()):
            check_target(folder / name, read, "The inputs' file")
        files.save(Model(mark(model, tensors, typed=True), model.folder, model.label), target)
        _write_inputs(device, samples)
        sizes = tensor_bytes(model, {name: samples.shape(name) for name in samples.names})
    notes = sentences_for(given.choices)
    if refusable := [name for name in tensors if likely_type(model, name).name in RETURNABLE_MOSTLY]:
        notes.append(words.may_be_refused(refusable))
    return MarkReport(
        command="mark",
        model=model.label,
        verdict=Verdict.OK,
        summary=words.summary_of(target, len(tensors), model.label, folder),
        notes=notes + words.notes_for(options.precision, sum(sizes.get(name, 0) for name in tensors)),
        output=str(target),
        inputs=str(folder),
        tensors=tensors,
        commands=words.commands_for(device, len(samples)),
    )


def _node(model: Model, name: str, flag: str) -> Node:
    node = model.by_name.get(name) or model.producer.get(name)
    if node is None:
        hint = near_miss(name, [*model.by_name, *model.producer]) or " Use a name from the report."
        raise InputError(f'{flag} names "{name}", which is no node or tensor of {model.label}.{hint}')
    return node


def _every_nth(model: Model, choice: Choice) -> list[str]:
    """At least one: a model that returns nothing more would cost a trip to the device, and tell nothing."""
    tensors = _chosen(model, choice)
    if len(tensors) >= choice.every:
        return tensors[choice.every - 1 :: choice.every]
    if tensors:
        raise InputError(words.too_sparse(choice.every, len(tensors)))
    if _chosen(model, replace(choice, int64_and_bool=True)):
        raise InputError(words.ONLY_INT64_AND_BOOL)
    raise InputError(words.nothing_to_mark(model.label, elsewhere=bool(_chosen(model, Choice()))))


def _chosen(model: Model, choice: Choice) -> list[str]:
    """A node can be judged only with what it reads, so that is marked too."""
    nodes = [_node(model, name, "--node") for name in choice.names]
    if choice.start or choice.stop or not nodes:
        first = _node(model, choice.start, "--from").index if choice.start else 0
        last = _node(model, choice.stop, "--to").index if choice.stop else len(model.nodes)
        if first > last:
            raise InputError(f'--from "{choice.start}" comes after --to "{choice.stop}" in the graph. Swap them.')
        nodes += model.nodes[first : last + 1]
    types = (*RETURNABLE_EVERYWHERE, *RETURNABLE_MOSTLY) if choice.int64_and_bool else RETURNABLE_EVERYWHERE
    markable = markable_in_compiler(model, types)
    written = [name for node in nodes for name in node.writes]
    wanted = {*written, *(name for node in model.behind(written, set(markable).__contains__) for name in node.reads)}
    return [name for name in markable if name in wanted and name not in model.outputs]


def _device_files(
    source: str, model: Model, samples: Store, target: Path, folder: Path, precision: Precision | None
) -> DeviceFiles:
    raw, narrowed = {}, {}
    for number, name in enumerate(samples.names):
        stem = f"{number}-{safe_name(name).replace(',', '_')}"  # trtexec splits its list of files at commas
        raw[name] = f"{stem}.bin"
        narrowed[name] = f"{stem}.int32.bin" if samples.get(name).dtype == np.int64 else raw[name]
    first, least, most = {}, {}, {}
    for spec in model.inputs:
        if spec.name in samples and not all(isinstance(length, int) for length in spec.shape or ()):
            shapes = [samples.shape(spec.name, sample) for sample in range(len(samples))]
            axes = list(zip(*shapes, strict=True))
            first[spec.name], least[spec.name], most[spec.name] = (
                shapes[0],
                tuple(map(min, axes)),
                tuple(map(max, axes)),
            )
    return DeviceFiles(source, target, folder, raw, narrowed, first, least, most, precision)


def _write_inputs(device: DeviceFiles, samples: Store) -> None:
    write_text(device.folder / "inputs.json", encode.polygraphy_inputs(map(samples.sample, range(len(samples)))))
    if len(samples) > 1:
        write_text(device.folder / "first.json", encode.polygraphy_inputs([samples.sample(0)]))
    for name, values in samples.sample(0).items():
        forms = {device.raw[name]: values}
        if device.narrowed[name] not in forms:  # TensorRT before 10 clamps int64 to int32
            forms[device.narrowed[name]] = np.clip(values, -(2**31), 2**31 - 1).astype(np.int32)
        for file, array in forms.items():
            with replacing(device.folder / file) as partial:
                partial.write_bytes(array.tobytes())
