"""A run as a folder. docs/saved-runs.md describes the format."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from layerdiff import __version__
from layerdiff.analysis.replay.judgement import Assumptions
from layerdiff.analysis.saved.origin import Origin
from layerdiff.analysis.saved.run import Run, Witness
from layerdiff.core import serial
from layerdiff.core.errors import InputError
from layerdiff.core.report import Report
from layerdiff.data.files import existing
from layerdiff.data.fingerprint import FileChange
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph import files
from layerdiff.graph.model import Model

FORMAT = 1
_EXCERPT = 1 << 28  # bytes kept of a run that is past the limit; they have to be copied
_DAMAGE = (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError, DecodeError)


def write(run: Run, staging: Path, target: Path, scratch: Path, limit: int | None = None) -> None:
    """Fill `staging`, and rename it to `target`. Files under `scratch` are linked where that can be done.

    With a `limit`, the user's own weight files stay where they are, and tensors past it are left out.
    """

    def place(source: Path, copy: Path) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            (os.link if scratch in source.parents else shutil.copyfile)(source, copy)
        except OSError:
            shutil.copyfile(source, copy)

    def stored(path: str) -> str:
        """A path below the working folder moves with it."""
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        return os.path.relpath(whole, target.resolve()) if Path.cwd() in (whole, *whole.parents) else str(whole)

    staging.mkdir(parents=True)
    traces = [trace for witness in run.sides.values() for trace in (witness.trace, witness.outputs)]
    stores = list(dict.fromkeys([run.inputs, *(store for trace in traces for store in trace.stores)]))
    partial = limit is not None and sum(store.size() for store in stores[1:]) > limit
    kept = _within(run, min((limit or 0) // 2, _EXCERPT)) if partial else None
    for number, store in enumerate(stores):
        folder = staging / f"tensors-{number}"
        if kept is None or not number:
            for file in store.folder.iterdir():
                place(file, folder / file.name)
        else:
            names = [name for name in store.names if name in kept]
            Store.write(folder, ([(name, store.get(name, each)) for name in names] for each in range(len(store))))
    model = run.model
    own_weights = limit is None or scratch in model.folder.parents
    for file in files.weight_files(model) if own_weights else ():
        place(file, staging / "weights" / file.relative_to(model.folder))
    (staging / "graph.onnx").write_bytes(model.proto.SerializeToString())

    def owners(trace: Trace) -> dict[str, int]:
        numbers = {store: stores.index(store) for store in trace.stores}
        return {name: numbers[store] for name, store in trace.owners.items() if kept is None or name in kept}

    index = {
        "format": FORMAT,
        "layerdiff": __version__,
        "origin": run.origin.with_paths(stored),
        "weights": "weights" if own_weights else stored(str(model.folder)),
        "stores": len(stores),
        "partial": partial,
        "sides": {
            role: {**vars(witness), "trace": owners(witness.trace), "outputs": owners(witness.outputs)}
            for role, witness in run.sides.items()
        },
    }
    for name, content in (("run.json", index), ("report.json", run.report)):
        (staging / name).write_text(json.dumps(serial.encode(content)), encoding="utf-8")
    staging.rename(target)


def _within(run: Run, room: int) -> set[str]:
    """The nodes that matter most, each with what it reads."""
    report, kept = run.report, set[str]()

    def ranked() -> Iterator[str]:
        for finding in report.findings:
            yield from (
                name
                for node in finding.nodes[::-1]
                if node in run.model.by_name
                for name in run.model.by_name[node].writes
            )
        yield from [report.first_divergence.tensor] if report.first_divergence else ()
        yield from run.model.outputs
        yield from (row.tensor for row in sorted(report.layers, key=lambda row: -(row.own_error or 0)))

    traces = [witness.trace for witness in run.sides.values()]
    for tensor in ranked():
        node = run.model.producer.get(tensor)
        group = {tensor, *(node.reads if node else ())} - kept
        cost = len(run.inputs) * sum(
            each.owners[name].nbytes(name) for name in group for each in traces if name in each
        )
        if cost <= room:
            room -= cost
            kept |= group
    return kept


def read(source: Any) -> Run:
    folder = existing(source, "saved run").resolve()
    if not (folder / "run.json").is_file():
        raise InputError(f"{source} holds no saved run. Name a folder that `layerdiff run --save` wrote.")
    try:
        index = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        if index["format"] > FORMAT:
            raise InputError(
                f"{source} was saved by layerdiff {index['layerdiff']}, in a newer format. Upgrade layerdiff."
            )
        return _run(folder, index)
    except _DAMAGE as error:
        raise InputError(f"The saved run {source} is damaged ({error!r}). Copy it again, or run again.") from None


def _run(folder: Path, index: dict[str, Any]) -> Run:
    def found(path: str) -> str:
        whole = Path(os.path.normpath(folder / path))
        return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)

    def trace(owners: dict[str, int]) -> Trace:
        return Trace({name: stores[number] for name, number in owners.items()})

    report = serial.decode(Report, json.loads((folder / "report.json").read_text(encoding="utf-8")))
    proto = onnx.ModelProto.FromString((folder / "graph.onnx").read_bytes())
    model = Model(proto, folder / index["weights"], report.model)
    stores = [Store.open(folder / f"tensors-{number}") for number in range(index["stores"])]
    if not all(store.is_whole() for store in stores):
        raise ValueError("a file of tensors is cut off")
    sides = {
        role: Witness(
            trace(side["trace"]),
            trace(side["outputs"]),
            serial.decode(Assumptions, side["assumed"]),
            side["mismatched"],
        )
        for role, side in index["sides"].items()
    }
    origin = serial.decode(Origin, index["origin"]).with_paths(found)
    changes = origin.changes()
    run = Run(report, model, stores[0], sides, origin, partial=index["partial"])
    run.notes = [
        f"{path} has changed since this run, which shows it as it was."
        for path, change in changes.items()
        if change is FileChange.CHANGED
    ]
    weights, stale = files.weight_files(model), {Path(path).resolve() for path in changes}
    run.has_weights = all(file.is_file() and file.resolve() not in stale for file in weights)
    if not run.has_weights:
        run.notes.append("The model's weight files are gone or changed, so no node can be replayed.")
    return run


def arguments_of(run: Run) -> dict[str, Any]:
    """What repeats the run, as long as its files are as they were."""
    if run.origin.arguments is None:
        raise InputError("That run was given objects in Python, and no files. Call `layerdiff.bisect` with them.")
    for path, change in run.origin.changes().items():
        state = "has changed since the last run" if change is FileChange.CHANGED else "is not here any more"
        raise InputError(
            f"{path} {state}, so that run cannot be continued. Name the files: `layerdiff bisect MODEL --inputs FILE`."
        )
    backend = run.report.candidate.backend  # a default must not turn into another backend
    return ({"candidate": backend} if backend not in ("file", "engine") else {}) | run.origin.arguments
