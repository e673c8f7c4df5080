"""Runs model.onnx on inputs.json by means of runner.py, and holds one output against expected.json.

layerdiff copies both files into a reproducer. They need only the runtime and NumPy. A wrong result exits 1.
"""

from __future__ import annotations

import argparse
import base64
import importlib
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

STARTED, RAN, WRONG = "Loading and running", "It ran", "WRONG"
NOT_LOADED = 3  # the exit code when the runtime is not there, which says nothing of the model


def unpacked(value: dict[str, str]) -> Any:
    return np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)


def differs(actual: Any, expected: Any, atol: float) -> bool:
    if actual.shape != expected.shape:
        print(f"{WRONG}: the shape is {actual.shape}, and should be {expected.shape}")
        return True
    wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=atol, equal_nan=True)
    print(f"{WRONG if wrong.any() else 'Right'}: {wrong.sum()} of {wrong.size} values are off by more than {atol:g}")
    return bool(wrong.any())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output")
    parser.add_argument("--atol", type=float, default=0.0)
    try:
        runner = importlib.import_module("runner")
        runner.add_arguments(parser)
        arguments = parser.parse_args()
        run = runner.start(arguments)
    except Exception as error:
        print(f"NOT RUN: {error}")
        return NOT_LOADED
    [sample] = json.loads(Path("inputs.json").read_text(encoding="utf-8"))
    print(STARTED, flush=True)
    results = run("model.onnx", {name: unpacked(value) for name, value in sample.items()})
    print(RAN, flush=True)
    if arguments.output is None:
        return 0
    [[_, [iteration]]] = json.loads(Path("expected.json").read_text(encoding="utf-8"))["lst"]
    expected = unpacked(iteration["outputs"][arguments.output]["values"])
    return int(differs(results[arguments.output], expected, arguments.atol))


if __name__ == "__main__":
    sys.exit(main())
