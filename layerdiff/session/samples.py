"""A model's samples: the user's, or seeded random ones."""

from dataclasses import dataclass
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.data.conform import conform
from layerdiff.data.inputs import read_samples
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.graph.synthesize import random_samples


@dataclass(frozen=True)
class RandomInputs:
    """No samples were given, so they were drawn from this seed."""

    seed: int


def stored_samples(model: Model, source: Any, options: Options, scratch: Scratch) -> Store:
    for spec in model.inputs:
        if not spec.tensor:
            raise InputError(f'{model.label} takes "{spec.name}" as a sequence or a map. Export it with tensor inputs.')
    if source is None:
        samples = random_samples(model, options.shapes or options.opt_shapes, options.samples, options.seed)
    else:
        samples = conform(read_samples(source, model.inputs), model.inputs, model.label)
    return Store.write(scratch.new("inputs"), (sample.items() for sample in samples))
