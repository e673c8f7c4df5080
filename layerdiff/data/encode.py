"""Arrays in the files that Polygraphy and NumPy load."""

import base64
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from layerdiff.data.files import replacing, safe_name
from layerdiff.numerics.formats import Array


def _npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array, allow_pickle=False)
    return buffer.getvalue()


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Keys are `kind/name`. The name is made safe, as an archive may be unpacked."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for key, array in arrays.items():
            kind, _, name = key.partition("/")
            member = f"{kind}.{safe_name(name)}"
            while f"{member}.npy" in archive.namelist():
                member += "_"
            archive.writestr(f"{member}.npy", _npy(array))


def _packed(array: Array) -> dict[str, str]:
    return {"array": base64.b64encode(_npy(array)).decode(), "polygraphy_class": "ndarray"}


def polygraphy_inputs(samples: Iterable[Mapping[str, Array]]) -> str:
    return json.dumps([{name: _packed(array) for name, array in sample.items()} for sample in samples])


def polygraphy_outputs(tensors: Mapping[str, Array], runner: str) -> str:
    outputs = {name: {"values": _packed(array), "polygraphy_class": "LazyArray"} for name, array in tensors.items()}
    iteration = {"outputs": outputs, "runtime": 0.0, "runner_name": runner, "polygraphy_class": "IterationResult"}
    return json.dumps({"lst": [[runner, [iteration]]], "polygraphy_class": "RunResults"})
