"""A provider of ONNX Runtime on healthy architectures, and on one model that overflows in FP16.

python -m benchmarks.providers FOLDER --candidate ort:webgpu [--candidate-python COMMAND] [--jobs 2]
                               [--held-out | --only NAME...]
"""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import architectures
from benchmarks.tensorrt import layerdiff

_OVERFLOWING = Path(__file__).parent.parent / "fixtures" / "encoder-overflow"


def kind_of(report):
    causes = {each["cause"] for each in report.get("findings", [])}
    if causes & {"fault", "optimization"}:
        return "ALARM"
    return " and ".join(sorted(causes)) or report["verdict"].partition(":")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--candidate", required=True)
    parser.add_argument("--candidate-python")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"])
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    table, folder = architectures.ARCHITECTURES, arguments.folder
    names = arguments.only or [name for name, each in table.items() if each.held_out == arguments.held_out]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(architectures.export, names, [folder] * len(names)))
    side = ["--candidate", arguments.candidate]
    side += ["--candidate-python", arguments.candidate_python] if arguments.candidate_python else []

    def measure(name, precision, model, inputs):
        report = layerdiff(
            folder, f"{name}-{precision}", "run", model, "--inputs", inputs, "--precision", precision, *side
        )
        left = {provider: len(nodes) for provider, nodes in report.get("handed_over", {}).items()}
        findings = [(each["cause"], each["nodes"][:2]) for each in report.get("findings", [])]
        errors = " ".join(f"{float(row['rel_l2'] or 0):.1e}" for row in report.get("outputs", [])[:2])
        print(name, precision, report["verdict"], findings[:3], errors, left, f"{report['seconds']:.0f} s", flush=True)
        return kind_of(report)

    cases = [(name, each, f"{name}.onnx", f"{name}.npz") for name in names for each in arguments.precisions]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        print("healthy:", dict(Counter(pool.map(lambda case: measure(*case), cases))))
    measure("overflowing", "fp16", _OVERFLOWING / "model.onnx", _OVERFLOWING / "inputs.json")


if __name__ == "__main__":
    main()
