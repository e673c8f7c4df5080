"""Do tolerances suggested from 4 samples hold on 200 more?

python -m benchmarks.tolerances [--candidate trt] [--seed 1000] [--models 2]
"""

import argparse
import itertools

import numpy as np

from benchmarks.graphs import FAMILIES
from layerdiff import compare
from layerdiff.core.options import Options
from layerdiff.numerics.stats import Tally
from layerdiff.session.opening import open_session


def trial(candidate, family, precision, seed, further=200):
    """For each output that got a tolerance, the number of further samples that meet it."""
    model, sample = FAMILIES[family](seed)
    random = np.random.default_rng(seed)
    candidate = "ort" if (candidate, precision) == ("emulate", "fp32") else candidate
    report = compare(model, [sample(random) for _ in range(4)], candidate=candidate, precision=precision)
    with open_session(
        model, [sample(random) for _ in range(further)], Options(candidate, precision=precision)
    ) as session:
        ours, theirs = session.build(), session.experiment(session.model, session.inputs)
        return {
            row.name: sum(
                not Tally(**vars(row.suggested)).add(ours.get(row.name, each), theirs.get(row.name, each)).outside
                for each in range(further)
            )
            for row in report.outputs
            if row.suggested
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidate", default="emulate", choices=("emulate", "trt"))
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--models", type=int, default=2)
    arguments, held = parser.parse_args(), []
    seeds = range(arguments.seed, arguments.seed + arguments.models)
    for case in itertools.product(FAMILIES, ("fp32", "tf32", "fp16", "bf16"), seeds):
        held += (found := trial(arguments.candidate, *case)).values()
        print(*case, found, flush=True)
    print(
        f"{sum(held) / 200 / len(held):.2%} of samples; {sum(each >= 198 for each in held)} "
        f"of {len(held)} outputs hold on 99%"
    )
