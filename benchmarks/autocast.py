"""`layerdiff fix` beside ModelOpt's AutoCast, on a BERT-base with an FP16 overflow. Both are judged by emulation.

python -m benchmarks.autocast FOLDER [--python PYTHON_WITH_MODELOPT]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import large
from benchmarks.processes import layerdiff
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import Precision
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.numerics.stats import distance
from layerdiff.session.opening import open_session


def judge(folder, file):
    options = Options("emulate", candidate_model=folder / file)
    with open_session(folder / "overflow.onnx", folder / "bert.npz", options, converted_to=Precision.FP16) as session:
        model = session.candidate.model
        products = [node for node in model.nodes if node.op == "MatMul"]
        seen = session.build(
            [name for node in products for name in (*node.reads, *node.writes) if name in model.producer]
        )
        error = distance(seen.get("output"), session.experiment(session.model, session.inputs).get("output"))
        work = {
            node: multiply_accumulates(node, lambda name: seen.shape(name) if name in seen else model.specs[name].shape)
            for node in products
        }
        wide = sum(size for node, size in work.items() if model.specs[node.writes[0]].dtype == np.float32)
        return f"{file}: error {error:.1e}, {wide / sum(work.values()):.1%} of the multiply-accumulates in FP32"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--python", default=sys.executable)
    folder, python = vars(parser.parse_args()).values()
    large.with_overflow(large.export("bert", folder)[0], folder / "overflow.onnx")
    layerdiff("fix", "overflow.onnx", "--inputs", "bert.npz", "--precision", "fp16", "-o", "ours.onnx", cwd=folder)
    flags = ["--onnx_path", "overflow.onnx", "--output_path", "autocast.onnx", "--calibration_data", "bert.npz"]
    subprocess.run([python, "-m", "modelopt.onnx.autocast", *flags, "--keep_io_types"], cwd=folder, check=True)
    print(judge(folder, "ours.onnx"), judge(folder, "autocast.onnx"), sep="\n")
