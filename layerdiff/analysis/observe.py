"""Running a side with tensors marked: in batches that fit, and around the tensors that will not build."""

import shutil
from collections.abc import Sequence

from layerdiff.analysis.job import Job, Subject
from layerdiff.core.errors import InputError, RunFailure
from layerdiff.core.text import size
from layerdiff.data.store import Store
from layerdiff.graph.cut import sources
from layerdiff.graph.files import weight_bytes

_MOST_SPLITS = 48
_OVERHEAD = 1 << 29  # three interpreters with their libraries
_SMALLEST_BATCH = 1 << 24


def _run(job: Job, subject: Subject, marks: Sequence[str]) -> Store:
    if subject is job.candidate:
        return job.build(marks)
    return subject.backend.run(subject.model, job.inputs, marks)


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
    splits = 0
    while pending:
        batch = pending.pop()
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
    room = (job.memory - _OVERHEAD) // 2 - weight_bytes(subject.model)
    # On a GPU each output is also copied to the host.
    room = max(min(room, subject.traits.memory or room) // 2, _SMALLEST_BATCH, job.memory // 16)
    batches: list[list[str]] = [[]]
    held, previous = 0, None
    for name in tensors:
        nbytes, node = job.sizes.get(name, 0), subject.model.producer.get(name)
        if batches[-1] and held + nbytes > room and node is not previous:
            batches.append([])
            held = 0
        batches[-1].append(name)
        held, previous = held + nbytes, node
    return batches
