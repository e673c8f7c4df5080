"""OpenVINO on the CPU, for reproduce.py."""

from __future__ import annotations

import argparse
import sys
from typing import Any, Callable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("f32", "bf16"))


def start(arguments: argparse.Namespace) -> Callable[[str, dict[str, Any]], dict[str, Any]]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report this import
    ov: Any = __import__("openvino")
    config = {"INFERENCE_PRECISION_HINT": arguments.precision} if arguments.precision else {}
    if arguments.precision == "f32":
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"

    def run(path: str, feed: dict[str, Any]) -> dict[str, Any]:
        core = ov.Core()
        model = core.read_model(path)
        names = [result.get_friendly_name().rpartition("/sink_port_")[0] for result in model.get_results()]
        edges = ov.preprocess.PrePostProcessor(model)
        for ports, edge in ((model.inputs, edges.input), (model.outputs, edges.output)):
            for index, port in enumerate(ports):
                if port.element_type == ov.Type.bf16:  # NumPy has none, so the files hold FP32
                    edge(index).tensor().set_element_type(ov.Type.f32)
        compiled = core.compile_model(edges.build(), "CPU", config)
        read = {name for port in compiled.inputs for name in port.get_names()}  # it drops an input that no node reads
        results = compiled({name: value for name, value in feed.items() if name in read})
        return dict(zip(names, results.to_tuple()))

    return run
