"""Runs model.onnx on inputs.json in OpenVINO, and holds one output against expected.json.

layerdiff copies this file into a reproducer. It needs only OpenVINO and NumPy, and exits 1 on a wrong result.
"""

import argparse
import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def unpacked(value: dict[str, str]) -> Any:
    return np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)


def run(precision: str | None) -> dict[str, Any]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report this import
    ov: Any = __import__("openvino")
    [sample] = json.loads(Path("inputs.json").read_text())
    print("Compiling and running")
    core = ov.Core()
    model = core.read_model("model.onnx")
    names = [result.get_friendly_name().rpartition("/sink_port_")[0] for result in model.get_results()]
    edges = ov.preprocess.PrePostProcessor(model)
    for ports, edge in ((model.inputs, edges.input), (model.outputs, edges.output)):
        for index, port in enumerate(ports):
            if port.element_type == ov.Type.bf16:  # NumPy has none, so the files hold FP32
                edge(index).tensor().set_element_type(ov.Type.f32)
    config = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    if precision == "f32":
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
    compiled = core.compile_model(edges.build(), "CPU", config)
    read = {name for port in compiled.inputs for name in port.get_names()}  # it drops an input that no node reads
    results = compiled({name: unpacked(value) for name, value in sample.items() if name in read})
    print("It ran")
    return dict(zip(names, results.to_tuple(), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("f32", "bf16"))
    parser.add_argument("--output")
    parser.add_argument("--atol", type=float, default=0.0)
    arguments = parser.parse_args()
    results = run(arguments.precision)
    if arguments.output is None:
        return 0
    [[_, [iteration]]] = json.loads(Path("expected.json").read_text())["lst"]
    expected = unpacked(iteration["outputs"][arguments.output]["values"]).astype(np.float64)
    actual = results[arguments.output].astype(np.float64)
    if actual.shape != expected.shape:
        print(f"WRONG: the shape is {actual.shape}, and should be {expected.shape}")
        return 1
    wrong = ~np.isclose(actual, expected, rtol=0, atol=arguments.atol, equal_nan=True)
    verdict = "WRONG" if wrong.any() else "Right"
    print(f"{verdict}: {wrong.sum()} of {wrong.size} values are off by more than {arguments.atol:g}")
    return int(wrong.any())


if __name__ == "__main__":
    sys.exit(main())
