"""Running the module that a model was exported from, and giving its tensors their ONNX names."""

from collections.abc import Mapping, Sequence

import numpy as np

from layerdiff.backends.base import Framework
from layerdiff.core.errors import RunFailure
from layerdiff.data.capture import Capture, Paired
from layerdiff.data.store import Store
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import coarsest
from layerdiff.numerics.stats import distance
from layerdiff.session.pairing_walk import Walk
from layerdiff.session.session import Session

_SAME_STEP = 2e-5  # relative L2: the FP32 rounding of one operator, done two ways, stays below this
_SAME_OUTPUT = 1e-3  # likewise after a whole model; different outputs lie orders of magnitude further apart


def observe_module(session: Session, module: Framework) -> tuple[Store, Paired]:
    """The module's values under their ONNX names, and how they were paired."""
    model = session.model
    captures, store = module.capture(session.inputs)
    exported, sample = _run_export(session)
    outputs = _pair_outputs(model, captures[0], store, exported)
    if exported is not None:
        sample = _most_wrong_sample(outputs, captures, store, exported)
    walk = Walk(session.evaluator(model), captures[sample], store, sample, step_tolerance(session))
    walk.run(session.inputs.sample(sample), session.progress)

    pairs = {name: keys[0] for name, keys in walk.pairs.items() if _holds_throughout(keys, captures, store, sample)}
    pairs |= {name: key for name, key in outputs.items() if all(key in capture.steps for capture in captures)}
    named = (((name, store.get(key, each)) for name, key in pairs.items()) for each in session.samples)
    values = Store.write(session.scratch.new("tensors"), named)
    session.scratch.discard(store.folder)

    for key, step in captures[sample].steps.items():  # only the first sample was run twice
        step.unstable = step.unstable or captures[0].steps.get(key, step).unstable
    tensors = {key: name for name, keys in walk.pairs.items() for key in keys} | walk.claimed
    for name, key in outputs.items():
        tensors |= {each: name for each in (key, *captures[0].steps[key].parents) if each not in tensors}
    tensors = {key: name for key, name in tensors.items() if name in pairs}
    return values, Paired(captures[sample], sample, pairs, tensors, exported, walk.stuck.name if walk.stuck else None)


def module_outputs(session: Session, module: Framework) -> Store:
    """Only the module's outputs, under their ONNX names."""
    captures, store = module.capture(session.inputs, every_value=False)
    exported, _ = _run_export(session.with_inputs(session.store(session.inputs.sample(0))))
    keys = _pair_outputs(session.model, captures[0], store, exported)
    keys = {name: key for name, key in keys.items() if all(key in capture.steps for capture in captures)}
    named = (((name, store.get(key, each)) for name, key in keys.items()) for each in session.samples)
    return Store.write(session.scratch.new("tensors"), named)


def step_tolerance(session: Session) -> float:
    """How far one operator's result in the module may lie from the same one's in the model."""
    return max(_SAME_STEP, 4 * coarsest(session.reference.traits.formats | narrow_formats(session.model)).unit)


def _run_export(session: Session) -> tuple[Store | None, int]:
    """The ONNX model's own outputs or, if it does not run, the first sample that it fails on."""
    try:
        return session.experiment(session.model, session.inputs), 0
    except RunFailure:
        for sample in session.samples[:-1]:
            try:
                session.experiment(session.model, session.store(session.inputs.sample(sample)))
            except RunFailure:
                return None, sample
        return None, session.samples[-1]


def _most_wrong_sample(outputs: Mapping[str, str], captures: Sequence[Capture], store: Store, exported: Store) -> int:
    def error(sample: int) -> float:
        shared = [(name, key) for name, key in outputs.items() if key in captures[sample].steps]
        return max((distance(exported.get(name, sample), store.get(key, sample)) for name, key in shared), default=0)

    return max(range(len(store)), key=error)


def _holds_throughout(keys: Sequence[str], captures: Sequence[Capture], store: Store, walked: int) -> bool:
    """Steps that tie on one sample may part on another, and then the pair was luck."""
    for sample, capture in enumerate(captures):
        if sample == walked:
            continue
        if not all(key in capture.steps for key in keys):
            return False
        if not all(np.array_equal(store.get(keys[0], sample), store.get(key, sample)) for key in keys[1:]):
            return False
    return True


def _pair_outputs(model: Model, capture: Capture, store: Store, exported: Store | None) -> dict[str, str]:
    """By name, then by values, then by position where the counts agree, or by a shape that only one has."""
    found = {name: key for name, key in capture.outputs if name in model.outputs}

    def open_names() -> list[str]:
        return [name for name in model.outputs if name not in found]

    def open_keys() -> list[str]:
        return [key for _, key in capture.outputs if key not in found.values()]

    if exported is not None:
        for name in open_names():
            if close := [key for key in open_keys() if distance(exported.get(name), store.get(key)) < _SAME_OUTPUT]:
                found[name] = close[0]
    names, keys = open_names(), open_keys()
    if len(names) == len(keys):
        return found | dict(zip(names, keys, strict=True))
    if exported is not None:
        for name in names:
            alike = [key for key in keys if store.shape(key) == exported.shape(name)]
            if len(alike) == 1:
                found[name] = alike[0]
    return found
