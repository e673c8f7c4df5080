"""Full-size models on live TensorRT, healthy and with a planted fault, through the command line.

python -m benchmarks.tensorrt FOLDER [--jobs 5] [--only resnet50:fp16 ...]
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import architectures, large

MODELS = ("resnet50", "bert", "vit")


def layerdiff(folder, label, *arguments):
    """Run one command; keep its screen and return its report with the seconds that it took."""
    report, began = Path(folder, f"{label}.json"), time.monotonic()
    command = [sys.executable, "-m", "layerdiff", *map(str, arguments), "--json", report]
    result = subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    Path(folder, f"{label}.txt").write_text(result.stdout)
    found = (
        json.loads(report.read_text())
        if report.exists()
        else {"verdict": f"exit {result.returncode}: {result.stdout[-600:]}"}
    )
    return found | {"seconds": time.monotonic() - began}


def prepare(name, folder):
    if name == "decoder":
        return large.loud_decoder(folder)
    if name not in MODELS:
        return architectures.export(name, folder)
    path, _ = large.export(name, folder)
    if name == "bert":
        large.with_overflow(path, folder / "bert-overflow.onnx")
    return large.with_operator_changed(path, folder / f"{name}-changed.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--jobs", type=int, default=5)
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    folder = arguments.folder
    cases = {"resnet50:fp32": ["run", "--precision", "fp32"]}
    for name in MODELS:
        cases[f"{name}:tf32"] = ["run"]
        cases |= {f"{name}:{precision}": ["run", "--precision", precision] for precision in ("fp16", "bf16")}
        cases[f"{name}:planted"] = ["run", "--precision", "fp16", "--candidate-model", f"{name}-changed.onnx"]
        if name != "vit":
            cases |= {f"{name}:bisect": ["bisect"], f"{name}:bisect-fp16": ["bisect", "--precision", "fp16"]}

    cases["bert-overflow:fix"] = ["fix", "--precision", "fp16", "-o", "bert-fixed.onnx"]
    cases["decoder:fix"] = ["fix", "--precision", "fp16", "-o", "decoder-fixed.onnx"]
    cases["efficientnet_b0:fix"] = ["fix", "--precision", "bf16", "--max-error", 0.005, "-o", "efficientnet-fixed.onnx"]
    names = sorted({label.split(":")[0].split("-")[0] for label in arguments.only or cases})
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(len(names)) as pool:
        planted = dict(zip(names, pool.map(prepare, names, [folder] * len(names)), strict=True))

    def measure(label):
        name, (command, *more) = label.split(":")[0], cases[label]
        report = layerdiff(
            folder, label.replace(":", "-"), command, f"{name}.onnx", "--inputs", f"{name.split('-')[0]}.npz", *more
        )
        if command == "fix":
            keys = ("verdict", "error_before", "error_floor", "error_after", "low_precision_share", "tf32_switch")
            figures = {key: report.get(key) for key in (*keys, "latency_ms", "builds", "seconds")}
            if name == "decoder":
                flags = ["--inputs", "prefill.npz", "--candidate-model", "decoder-fixed.onnx"]
                figures["prefill"] = layerdiff(folder, "decoder-prefill", "run", "decoder.onnx", *flags)["verdict"]
            return print(label, figures, f"{len(report.get('kept', []))} kept", flush=True)
        findings = [(each["cause"], each["nodes"][:2]) for each in report.get("findings", [])]
        first = next((row["rel_l2"] for row in report.get("layers", []) if row["op"] in ("Conv", "MatMul")), None)
        expected = f"planted at {planted[name]}" if "planted" in label else ""
        errors = [row["rel_l2"] for row in report.get("outputs", [])]
        return print(
            label,
            report["verdict"],
            len(findings),
            findings[:3],
            expected,
            f"first product {first}; outputs {errors};",
            f"{report.get('builds')} builds, {report['seconds']:.0f} s",
            flush=True,
        )

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(measure, arguments.only or cases))


if __name__ == "__main__":
    main()
