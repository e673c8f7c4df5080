"""How time and memory grow, and what fits.

python -m benchmarks.scale growth         ten times the nodes, the samples or the elements
python -m benchmarks.scale weights        a 3 GB model, through every command
python -m benchmarks.scale activations    20 GB of activations under --memory 4G (needs 45 GB of disk)
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.graphs import Builder, chain
from benchmarks.processes import layerdiff
from layerdiff.graph import weights


def tall(rows, blocks, width=256):
    b = Builder()
    x = b.input("x", [rows, width])
    for _ in range(blocks):
        x = b("Add", x, b("Mul", b("Tanh", b("MatMul", x, b.normal(width, width, scale=width**-0.5))), 0.01))
    return b.model(x)


def growth(folder):
    pairs = {
        "nodes, 2,000 to 20,000": [(chain(nodes)[0], 1) for nodes in (2000, 20000)],
        "samples, 20 to 200": [(tall(256, 10), samples) for samples in (20, 200)],
        "elements, 1e6 to 1e7 a tensor": [(tall(rows, 10), 1) for rows in (4000, 40000)],
    }
    for label, pair in pairs.items():
        costs = []
        for model, samples in pair:
            onnx.save(model, folder / "model.onnx")
            cost, report = layerdiff(
                "run", "model.onnx", "--candidate", "ort", "--samples", samples, "--all-samples", cwd=folder
            )
            assert report["verdict"] == "match"
            costs.append(cost)
        print(f"{label:30}{costs[0]}  to {costs[1]}: {costs[1].seconds / costs[0].seconds:.1f} times", flush=True)


def heavy(folder, layers=48, width=4096):
    """Two models over one file of weights. One node of the second is changed."""
    b = Builder()
    x = b.input("x", [4, width])
    with open(folder / "weights.bin", "wb") as file:
        for number in range(layers):
            matrix = b.constant(b.random.standard_normal((width, width), np.float32) / np.float32(width**0.5))
            weights.put_out(b.weights[-1], folder, file, "weights.bin")
            b.weights[-1] = onnx.TensorProto.FromString(b.weights[-1].SerializeToString())
            x = b("Add", x, b("Tanh", b("MatMul", x, matrix), name=f"act{number}"))
    (folder / "model.onnx").write_bytes((model := b.model(x)).SerializeToString())
    model.graph.node[3 * (layers // 2) + 1].op_type = "Softsign"
    (folder / "changed.onnx").write_bytes(model.SerializeToString())


def with_weights(folder, candidate):
    heavy(folder)
    for arguments in (
        f"run model.onnx --candidate {candidate} --candidate-model changed.onnx --html page.html",
        "show matmul72",
        "bisect --repro repro",
        "check model.onnx",
        "mark model.onnx -o marked.onnx",
        "fix model.onnx --precision fp16 -o fixed.onnx",
        *["inspect model.onnx"] * (candidate == "trt"),
    ):
        cost, report = layerdiff(*arguments.split(), cwd=folder)
        print(
            f"{arguments.split()[0]:8}{cost}",
            report["verdict"],
            [each["nodes"] for each in report["findings"]],
            flush=True,
        )


def activations(folder, candidate):
    onnx.save(tall(50000, 100), folder / "model.onnx")
    cost, report = layerdiff("run", "model.onnx", "--candidate", candidate, "--memory", "4G", cwd=folder)
    size = sum(4 * np.prod(row["shape"]) for row in report["layers"]) / 1e9
    print(f"{size:.1f} GB of activations: {cost}, {report['builds']} builds, {report['verdict']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("growth", "weights", "activations"))
    parser.add_argument("--candidate", default="ort", choices=("ort", "trt"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        if arguments.what == "growth":
            growth(Path(place))
        else:
            {"weights": with_weights, "activations": activations}[arguments.what](Path(place), arguments.candidate)
