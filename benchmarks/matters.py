"""Generation, a detector's requirement and many samples, on the trained models of benchmarks/tasks.py.

python -m benchmarks.matters FOLDER [generation] [detections] [samples]

The detector needs 15 GiB of disk.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from transformers import AutoTokenizer

from benchmarks import tasks
from benchmarks.decoding import LEVELS, Decoder, decode

PROMPT, STEPS = "The capital of France is", 32
SAMPLES, PLANTED = 500, 317


def run(*arguments):
    """Prints the screen, and returns the report and the seconds."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "layerdiff", "run", *map(str, arguments), "--json", "report.json"]
        screen = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout
        seconds = time.perf_counter() - start
        print(f"{screen}[{len(screen.splitlines())} lines, {seconds:.0f} s]\n", flush=True)
        return json.loads(Path(folder, "report.json").read_text()), seconds


def generation(root):
    tasks.export_decoder("HuggingFaceTB/SmolLM2-135M-Instruct", folder := root / "smollm2")
    tasks.convert_decoder(folder)
    model, tokens = folder / "model.onnx", AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    flags = [model, "--prompt", PROMPT, "--tokenizer", folder, "--steps", STEPS]
    for other in (model, folder / "model_fp16.onnx", folder / "model_q4.onnx"):
        report, _ = run(*flags, "--candidate", "ort", *(["--candidate-model", other] if other != model else []))
        found, wanted = report["generation"], decode(Decoder(model), Decoder(other, optimized=True), tokens, STEPS)
        change = found["first_difference"] or {}
        found = {**found, **change, "margin": change.get("reference_margin")}
        print(other.name, "layerdiff / loop:", *(f"\n  {key} {found.get(key)} / {wanted[key]}" for key in wanted), "\n")
    run(*flags, "--candidate", "emulate", "--precision", "fp16")


def detections(root):
    tasks.export_detr(folder := root / "detr")
    flags = [folder / "model.onnx", "--inputs", folder / "photos", "--candidate", "emulate", "--precision", "fp16"]
    for more in ([], ["--candidate-model", folder / "permuted.onnx"]):
        run(*flags, *more, "--require", "detections>=0.99")


def _bare_seconds(path, level, files):
    start, options = time.perf_counter(), onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for file in files:
        session.run(None, dict(np.load(file)))
    return time.perf_counter() - start


def samples(root):
    """The candidate's first Relu is clipped at 100, which only one crop reaches: it was not divided by 255."""
    tasks.export_resnet(folder := root / "resnet")
    (folder / "crops").mkdir(exist_ok=True)
    files = [folder / f"crops/{number}.npz" for number in range(SAMPLES)]
    for number, feed in enumerate(tasks.crops(SAMPLES, seed=0)):
        np.savez(files[number], image=feed["image"] * (255 if number == PLANTED else 1))
    model = onnx.load(original := folder / "model.onnx")
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.op_type = "Clip"
    relu.input.extend(["low", "high"])
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(x), n) for n, x in (("low", 0), ("high", 100))
    )
    onnx.save(model, clipped := folder / "clipped.onnx")
    for _ in range(3):
        bare = _bare_seconds(original, LEVELS.ORT_DISABLE_ALL, files) + _bare_seconds(
            clipped, LEVELS.ORT_ENABLE_ALL, files
        )
        report, seconds = run(
            original, "--inputs", folder / "crops", "--candidate", "ort", "--candidate-model", clipped
        )
        found = [(each["nodes"], each["sample"]) for each in report["findings"]]
        print(f"{seconds / bare:.2f} times the bare {bare:.1f} s. Found {found}, past {report['past_limit']}\n")


if __name__ == "__main__":
    for part in (generation, detections, samples):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            part(Path(sys.argv[1]).absolute())
