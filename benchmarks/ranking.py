"""How long the ranking of DINOv2-small's 268 quantizers takes on 4 pictures, here and in release 5067a9a.

python -m benchmarks.ranking FOLDER [--release CHECKOUT]

Needs what `tasks` needs. Only the ranking is timed, inside a whole `layerdiff run`.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType

from benchmarks import quantizers, tasks
from benchmarks.cures import write_samples

_TIMED = """
import sys, time, {module} as module
from layerdiff.cli import invoke
def rank(*arguments, rank=module.rank):
    began = time.monotonic()
    ranking = rank(*arguments)
    print(time.monotonic() - began, file=open("seconds", "w"))
    return ranking
module.rank = rank
invoke(sys.argv[1:])
"""


def prepare(folder):
    samples = list(tasks.crops(4, 0))
    write_samples(samples, folder / "in")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    tasks.export(model, torch.zeros(1, 3, 224, 224), folder / "model.onnx", ["image"], ["last_hidden_state", "pooled"])
    options = {"activation_type": QuantType.QInt8, "op_types_to_quantize": ["MatMul", "Conv"]}
    onnx.save(quantizers.quantized(onnx.load(folder / "model.onnx"), samples, **options), folder / "int8.onnx")


def measure(folder, checkout, module):
    flags = ["model.onnx", "--inputs", "in", "--candidate", "ort", "--candidate-model", "int8.onnx", "--json", "r.json"]
    command = [sys.executable, "-c", _TIMED.format(module=module), "run", *flags]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, check=True)
    rows = json.loads((folder / "r.json").read_text())["quantizers"]
    print(f"{checkout}: {float((folder / 'seconds').read_text()):.1f} s for {len(rows)} quantizers", flush=True)
    print(*(f"  {row['cost']:.4f} {row['tensor']}" for row in rows[:5]), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--release", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    if not (arguments.folder / "int8.onnx").exists():
        prepare(arguments.folder)
    measure(arguments.folder, Path(__file__).parent.parent, "layerdiff.diagnosis.rules.quantization")
    if arguments.release:
        measure(arguments.folder, arguments.release, "layerdiff.analysis.quantizers")
