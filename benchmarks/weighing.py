"""Whether the nodes' costs add up to the outputs' error, and what share of a run it takes to weigh them.

python -m benchmarks.weighing FOLDER [--only minilm ...]

It uses the models of `benchmarks.published`, in emulated FP16.
"""

import argparse
import math
import time
from pathlib import Path
from unittest import mock

import layerdiff
from benchmarks.published import MODELS, prepare_model
from layerdiff.diagnosis import costs


def measure(model):
    spent, add_costs = [], costs.add_costs

    def timed(*arguments):
        start = time.perf_counter()
        add_costs(*arguments)
        spent.append(time.perf_counter() - start)

    start = time.perf_counter()
    with mock.patch.object(costs, "add_costs", timed):
        report = layerdiff.compare(model, model.with_suffix(".npz"), candidate="emulate", precision="fp16")
    whole = time.perf_counter() - start
    together = math.hypot(*(row.cost or 0 for row in report.layers))
    return f"costs {together:.1e}, seen {report.worst.error:.1e}; {sum(spent):.1f} of {whole:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=["minilm", "resnet", "gpt2"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        print(f"{name:8}{measure(prepare_model(name, arguments.folder))}", flush=True)


if __name__ == "__main__":
    main()
