"""A model's samples: the user's, or seeded random ones."""

from collections.abc import Iterator
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.data.conform import conform
from layerdiff.data.inputs import read_samples
from layerdiff.graph.model import Model
from layerdiff.graph.synthesize import random_samples
from layerdiff.numerics.formats import Array


def samples_for(model: Model, source: Any, options: Options) -> Iterator[dict[str, Array]]:
    for spec in model.inputs:
        if not spec.tensor:
            raise InputError(f'{model.label} takes "{spec.name}" as a sequence or a map. Export it with tensor inputs.')
    if source is None:
        return random_samples(model, options.shapes or options.opt_shapes, options.samples, options.seed)
    return conform(read_samples(source, model.inputs), model.inputs, model.label)


def random_note(options: Options) -> str:
    return f"The inputs are random (seed {options.seed}). Real ones often err more: give them as --inputs."
