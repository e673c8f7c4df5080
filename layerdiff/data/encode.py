"""Arrays in the JSON that Polygraphy loads."""

import base64
import io
import json
from collections.abc import Iterable, Mapping

import numpy as np

from layerdiff.numerics.formats import Array


def _packed(array: Array) -> dict[str, str]:
    buffer = io.BytesIO()
    np.save(buffer, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array, allow_pickle=False)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def polygraphy_inputs(samples: Iterable[Mapping[str, Array]]) -> str:
    return json.dumps([{name: _packed(array) for name, array in sample.items()} for sample in samples])


def polygraphy_outputs(tensors: Mapping[str, Array], runner: str) -> str:
    outputs = {name: {"values": _packed(array), "polygraphy_class": "LazyArray"} for name, array in tensors.items()}
    iteration = {"outputs": outputs, "runtime": 0.0, "runner_name": runner, "polygraphy_class": "IterationResult"}
    return json.dumps({"lst": [[runner, [iteration]]], "polygraphy_class": "RunResults"})
