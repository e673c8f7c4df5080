"""Running the module, and giving its tensors their ONNX names."""

import numpy as np

from layerdiff.analysis.job import Job
from layerdiff.analysis.pytorch.walk import Walk
from layerdiff.analysis.replay.evaluate import Evaluator
from layerdiff.backends.pytorch import PyTorch
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Pairing
from layerdiff.data.capture import Capture, Paired
from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats
from layerdiff.numerics.formats import coarsest
from layerdiff.numerics.stats import distance

_AGREEMENT = 2e-5


def observe_module(job: Job) -> None:
    model, reference = job.model, job.reference
    assert isinstance(reference.backend, PyTorch)
    tolerance = max(_AGREEMENT, 4 * coarsest(reference.traits.formats | narrow_formats(model)).unit)
    captures, store = reference.backend.capture(job.inputs)
    exported, sample = _run_export(job)
    outputs = _outputs(model, captures[0], store, exported)
    if exported is not None:  # the walk follows the sample that went most wrong

        def error(each: int) -> float:
            shared = ((name, key) for name, key in outputs.items() if key in captures[each].steps)
            return max((distance(exported.get(name, each), store.get(key, each)) for name, key in shared), default=0)

        sample = max(range(len(store)), key=error)
    walk = Walk(Evaluator(model, job.oracle.evaluate), captures[sample], store, sample, tolerance)
    walk.run(job.inputs.sample(sample), job.progress)

    def holds_throughout(keys: list[str]) -> bool:
        """Steps that tie on one sample may part on another, and then the pair was luck."""
        return all(
            all(key in capture.steps for key in keys)
            and all(np.array_equal(store.get(keys[0], each), store.get(key, each)) for key in keys[1:])
            for each, capture in enumerate(captures)
            if each != sample
        )

    pairs = {name: keys[0] for name, keys in walk.pairs.items() if holds_throughout(keys)}
    pairs |= {name: key for name, key in outputs.items() if all(key in capture.steps for capture in captures)}
    named = (((name, store.get(key, each)) for name, key in pairs.items()) for each in range(len(store)))
    reference.plain = Store.write(job.scratch.new("tensors"), named)
    reference.trace.add(reference.plain)
    job.scratch.discard(store.folder)
    for key, step in captures[sample].steps.items():  # only the first sample was run twice
        step.unstable = step.unstable or captures[0].steps.get(key, step).unstable
    tensors = {key: name for name, keys in walk.pairs.items() for key in keys} | walk.claimed
    for name, key in outputs.items():
        tensors |= {each: name for each in (key, *captures[0].steps[key].parents) if each not in tensors}
    tensors = {key: name for key, name in tensors.items() if name in pairs}
    job.paired = Paired(captures[sample], sample, pairs, tensors, exported, walk.stuck.name if walk.stuck else None)


def _run_export(job: Job) -> tuple[Store | None, int]:
    """The ONNX model's own outputs or, if it does not run, the first sample that it fails on."""
    try:
        return job.oracle.run(job.model, job.inputs), 0
    except RunFailure:
        for sample in range(len(job.inputs) - 1):
            try:
                job.oracle.run(job.model, job.store(job.inputs.sample(sample)))
            except RunFailure:
                return None, sample
        return None, len(job.inputs) - 1


def _outputs(model: Model, capture: Capture, store: Store, exported: Store | None) -> dict[str, str]:
    """By name, then by values, then by position where the counts agree, or by a shape that only one has."""
    found = {name: key for name, key in capture.outputs if name in model.outputs}
    keys = [key for _, key in capture.outputs]
    for name in model.outputs if exported else ():
        assert exported is not None
        close = [
            key for key in keys if key not in found.values() and distance(exported.get(name), store.get(key)) < 1e-3
        ]
        if name not in found and close:
            found[name] = close[0]
    names, keys = (
        [name for name in model.outputs if name not in found],
        [key for key in keys if key not in found.values()],
    )
    if len(names) == len(keys):
        return found | dict(zip(names, keys, strict=True))
    for name in names if exported else ():
        assert exported is not None
        if len(alike := [key for key in keys if store.shape(key) == exported.shape(name)]) == 1:
            found[name] = alike[0]
    return found


def modules(paired: Paired) -> Pairing:
    """The leaf modules by the ONNX tensors that hold their results."""
    capture, pairing = paired.capture, Pairing()
    norms = {step.parents[0]: step for step in capture.steps.values() if "batch_norm" in step.op and step.parents}
    for module, keys in capture.leaves.items():
        if tensors := [paired.tensors[key] for key in keys if key in paired.tensors]:
            pairing.modules[module] = list(dict.fromkeys(tensors))
        elif all(key in norms and norms[key].key in paired.tensors for key in keys):
            pairing.folded[module] = norms[keys[0]].module
        else:
            pairing.unpaired.append(module)
    return pairing
