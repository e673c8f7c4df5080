"""Running a side with tensors marked: in batches that fit, and around the tensors that will not build."""

import shutil
from collections.abc import Sequence

from layerdiff.analysis.job import Job, Subject
from layerdiff.core.errors import InputError, RunFailure
from layerdiff.core.text import size
from layerdiff.data.store import Store
from layerdiff.graph import weights
from layerdiff.graph.cut import cut, sources
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import Array

_MOST_SPLITS = 48
_OVERHEAD = 1 << 29  # three interpreters with their libraries
_SMALLEST_BATCH = 1 << 24


def _run(
    job: Job, subject: Subject, marks: Sequence[str], model: Model | None = None, inputs: Store | None = None
) -> Store:
    if subject is job.candidate:
        return job.build(marks, model, inputs)
    return subject.backend.run(model or subject.model, inputs or job.inputs, marks)


def _run_piece(job: Job, subject: Subject, batch: list[str]) -> Store | None:
    """Only the nodes behind this batch, on what earlier ones gave. Together, the pieces are one run with all marked."""
    model, trace, samples = subject.model, subject.trace, range(len(job.inputs))
    nodes = model.behind(batch, lambda name: name in trace and name not in model.static)
    edge = {name: job.inputs if name in job.inputs else trace.owners.get(name) for name in sources(model, nodes)}
    holders = {name: store for name, store in edge.items() if store}
    if len(holders) < len(edge) or not all(model.specs[name].tensor for name in (*edge, *batch)):
        return None

    def typed(name: str, sample: int) -> Array:
        value, dtype = holders[name].get(name, sample), model.specs[name].dtype
        return value.astype(dtype, copy=False) if dtype is not None and value.dtype.kind not in "US" else value

    inputs = Store.write(job.scratch.new("inputs"), (((name, typed(name, each)) for name in edge) for each in samples))
    piece = cut(model, nodes, inputs.sample(0), [])
    for declared in piece.proto.graph.input:
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            if any(inputs.shape(declared.name, each)[axis : axis + 1] != (dim.dim_value,) for each in samples):
                dim.Clear()
    try:
        store = _run(job, subject, batch, model.derive(mark(piece, batch[-1:], typed=True)), inputs)
    except RunFailure:
        return None
    finally:
        job.scratch.discard(inputs.folder)
    return store.extended({name: holder for name, holder in holders.items() if holder is not job.inputs})


def run_plain(job: Job, subject: Subject) -> Store | None:
    """The unmarked model's outputs. Saved outputs are those only if nothing else is in them."""
    if subject.plain is None:
        if subject.traits.live:
            try:
                subject.plain = _run(job, subject, ())
            except RunFailure as error:
                raise RunFailure(
                    f"The {subject.role} could not run {subject.model.label}. {error}", error.kind, error.words
                ) from None
        elif subject.backend.name != "file" or all(name in subject.model.outputs for name in subject.trace.owners):
            subject.plain = next(iter(subject.trace.stores), None)
    return subject.plain


def wanted(job: Job, subject: Subject) -> list[str]:
    """The tensors to mark: with two models, those that they share."""
    names = subject.backend.markable(subject.model)
    if subject is job.candidate and subject.model is not job.model and not job.quantized:
        return [name for name in names if name in job.model.producer]
    return names


def observe(job: Job, subject: Subject, tensors: Sequence[str] | None = None) -> None:
    """Add these tensors, or all, to the side's trace."""
    if not subject.traits.live:
        store = subject.backend.run(subject.model, job.inputs)
        subject.trace.add(store, [*subject.model.tensors, *subject.model.outputs] if tensors is None else tensors)
        return
    everything = wanted(job, subject)
    available = set(everything)
    pending = _batches(job, subject, list(everything if tensors is None else tensors))[::-1]
    splits, subject.pieced = 0, tensors is None and len(pending) > 1
    while pending:
        batch = pending.pop()
        if subject.pieced and (piece := _run_piece(job, subject, batch)):
            subject.trace.add(piece, batch)
            continue
        subject.pieced = False
        # A node is judged on the inputs of its own build, so a batch also marks what it reads.
        nodes = subject.model.behind(batch, available.__contains__)
        marks = [*batch, *(name for name in sources(subject.model, nodes) if name in available)]
        try:
            store = _run(job, subject, marks)
        except RunFailure as error:
            run_plain(job, subject)  # raises if marking is not to blame
            splits += 1
            if len(batch) > 1 and splits <= _MOST_SPLITS and error.kind != "hung":
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            else:
                subject.refused += batch
                available.difference_update(batch)
            continue
        subject.trace.add(store, batch)
        if tensors is None and not pending:
            subject.trace.add(store, [name for name in subject.model.outputs if name not in subject.model.producer])
    if tensors is None and (missing := [name for name in subject.model.outputs if name not in subject.trace]):
        subject.trace.add(run_plain(job, subject) or job.inputs, missing)


def check_disk(job: Job) -> None:
    sides = sum(subject.traits.live for subject in (job.candidate, job.reference))
    needed = sum(job.sizes.values()) * len(job.inputs) * sides
    free = shutil.disk_usage(job.scratch.path).free
    if needed > free:
        raise InputError(
            f"The tensors of this run come to about {size(needed)}, but {job.scratch.path.parent} has {size(free)} "
            "free. Use fewer or smaller samples, or work on a larger disk."
        )


def _batches(job: Job, subject: Subject, tensors: list[str]) -> list[list[str]]:
    """A runtime holds all of its outputs at once, and the two sides run together."""
    model, room = subject.model, (job.memory - _OVERHEAD) // 2
    # On a GPU each output is also copied to the host.
    room = max(min(room, subject.traits.memory or room) // 2, _SMALLEST_BATCH, job.memory // 16)
    batches: list[list[str]] = [[]]
    held, previous = 0, None
    for name in tensors:
        nbytes, node = job.sizes.get(name, 0), model.producer.get(name)
        stored = (model.initializers.get(each) for each in (node.reads if node and node is not previous else ()))
        nbytes += sum(weights.nbytes(tensor) for tensor in stored if tensor)
        if batches[-1] and held + nbytes > room and node is not previous:
            batches.append([])
            held = 0
        batches[-1].append(name)
        held, previous = held + nbytes, node
    return batches
