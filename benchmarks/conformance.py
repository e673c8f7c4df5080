"""ONNX's own conformance cases, each through a comparison. Their expected outputs say what the verdict should be.

python -m benchmarks.conformance [--candidate trt] [--jobs 2] [--every 1] [--only PATTERN] [--json FILE]

The runtime is right if it is within the case's tolerance, and plainly wrong if a shape differs or the relative L2
error is above 0.05. Cases with random results are neither. FP32's lowest number counts as minus infinity, as both
write a mask.
"""

import argparse
import json
import multiprocessing
import re
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx

from layerdiff.backends import registry
from layerdiff.commands.run import run
from layerdiff.core.errors import BackendError, InputError
from layerdiff.core.options import Options
from layerdiff.data.store import as_array
from layerdiff.numerics.stats import Tally
from layerdiff.session.opening import open_session


def cases(pattern=""):
    from onnx.backend.test.case.node import collect_testcases

    def plain(value):
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    for case in sorted(found, key=lambda case: case.name):
        if re.search(pattern, case.name):
            inputs, outputs = ([*map(plain, values)] for values in case.data_sets[0])
            yield case.name, case.model, inputs, outputs, case.atol, case.rtol


def _truth(name, results, expected, atol, rtol):
    if re.search("bernoulli|training_dropout(?!.*zero_ratio)|test_random", name):
        return "random"

    def masked(x):
        return np.maximum(x, np.finfo(x.dtype).min) if x.dtype == np.float32 else x

    tallies = [
        Tally(2 * atol, 2 * rtol).add(masked(results.get(key)), masked(as_array(value)))
        for key, value in expected.items()
        if key in results
    ]
    if not any(tally.outside for tally in tallies):
        return "right"
    return "wrong" if any(tally.outside and (tally.exact or tally.rel_l2 > 0.05) for tally in tallies) else "near"


def trial(candidate, name, model, inputs, outputs, atol, rtol):
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=False))
    expected = dict(zip((value.name for value in model.graph.output), outputs, strict=False))
    try:
        with open_session(model, feeds or None, Options(candidate, timeout=120)) as session:
            report, evidence = run(session)
            truth = _truth(name, evidence.candidate.seen.shipped, expected, atol, rtol)
    except (InputError, BackendError) as error:
        kind = "hung" if getattr(error, "kind", "") == "hung" else "bad input" if error.exit_code == 2 else "refused"
        return {"name": name, "truth": kind, "verdict": "-", "said": str(error)}
    except Exception:
        return {"name": name, "truth": "traceback", "verdict": "-", "said": traceback.format_exc()[-500:]}
    causes = [finding.cause for finding in report.findings if finding.side == "candidate"]
    verdict = next((cause for cause in ("fault", "overflow") if cause in causes), report.verdict)
    return {"name": name, "truth": truth, "verdict": verdict, "said": str(report)}


def is_miss(result):
    wrongly = {"right": ("fault",), "wrong": ("match", "rounding"), "traceback": ("-",), "hung": ("-",)}
    return result["verdict"] in wrongly.get(result["truth"], ())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--candidate", default="ort", choices=registry.names())
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--only", default="")
    parser.add_argument("--json")
    arguments, results = parser.parse_args(), []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        chosen = list(cases(arguments.only))[:: arguments.every]
        for future in [pool.submit(trial, arguments.candidate, *case) for case in chosen]:
            results.append(result := future.result())
            if is_miss(result):
                print("MISS", *(str(each)[:400] for each in result.values()), flush=True)
            if arguments.json:
                with open(arguments.json, "a") as file:
                    print(json.dumps(result), file=file)
    for (truth, verdict), number in sorted(Counter((each["truth"], each["verdict"]) for each in results).items()):
        print(f"{number:5} {truth:10} {verdict}")


if __name__ == "__main__":
    main()
