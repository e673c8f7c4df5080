"""Does layerdiff name the right node, and keep quiet on healthy runs?

    python -m benchmarks.diagnosis [--candidate trt] [--seed N] [--faults 240] [--healthy 64] [--jobs 2]

A fault is counted apart, as below rounding, if in FP32 it changes its node's output by less than two units of that
node's arithmetic, both in the norm and at its worst element against the largest value.

For a fault that is named, `as_if` is searched for again without the candidate's model, which would give it away. Each
change that either search claims is put into the model, and must give the faulty result in ONNX Runtime.
"""

import argparse
import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks import faults
from benchmarks.graphs import FAMILIES
from layerdiff.backends import registry
from layerdiff.commands.run import run
from layerdiff.core.errors import LayerdiffError
from layerdiff.core.options import Options
from layerdiff.diagnosis.why import Explainer
from layerdiff.graph.model import Model
from layerdiff.graph.splice import spliced
from layerdiff.judge.as_if.search import Search
from layerdiff.judge.judgement import Status
from layerdiff.numerics.stats import distance
from layerdiff.session.opening import open_session
from layerdiff.wording.say import say

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
_UNITS = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
_TOLERANCES = [digit * 10.0**power for power in range(-6, 1) for digit in (1, 2, 5)]


def every_tensor(model, feeds):
    marked = onnx.ModelProto()
    marked.CopyFrom(model)
    del marked.graph.output[:]
    marked.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output if name
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(marked.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip((value.name for value in marked.graph.output), session.run(None, feeds), strict=True))


def plant(model, feeds, precision, random):
    """The model, its faulty twin or None, the kind of fault, the node, and whether the fault is below rounding."""
    right, nodes = every_tensor(model, feeds), model.graph.node
    floats = [index for index, node in enumerate(nodes) if right[node.output[0]].dtype == np.float32]
    if precision == "fp16" and random.random() < 0.25:
        sizes = {each: np.unique(np.abs(right[nodes[each].output[0]])) for each in floats[:-1]}
        # A mask that overflows is still a mask, so it is no place for this fault.
        index = random.choice([each for each, values in sizes.items() if len(values) > 2 and 0.1 < values[-1] < 100])
        changed, name = faults.overflowing(model, index, right[nodes[index].output[0]])
        return changed, None, "overflow", name, False
    while True:
        kind = faults.KINDS[random.integers(len(faults.KINDS))]
        for index in random.permutation(floats):
            node = nodes[index]
            value = right[node.output[0]]
            if not kind(site := faults.Site(model, index, value, random)):
                continue
            try:
                wrong = every_tensor(site.model, feeds)[node.output[0]]
            except Exception:  # the change does not make a valid model
                continue
            if wrong.shape != value.shape or np.array_equal(wrong, value):
                continue
            change, value = wrong.astype(np.float64) - value, value.astype(np.float64)
            product = node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU")
            unit = _UNITS["fp32" if precision == "tf32" and not product else precision]
            size = max(np.linalg.norm(change) / np.linalg.norm(value), np.abs(change).max() / np.abs(value).max())
            return model, site.model, kind.__name__, node.name, bool(size < 2 * unit)


def explanations(evidence, model, twin, feeds, name, precision):
    """Whether the search names the planted change, and how many of the changes claimed do not give its result."""
    side, node = evidence.candidate, evidence.model.by_name[name]
    tensor = next(each for each in node.writes if each in side.with_status(Status.FAULT))
    blind, helped = Search().find(side, tensor), Explainer(evidence.session, side).explain(tensor).as_if
    right, wrong = (every_tensor(each, feeds)[tensor] for each in (model, twin))

    def reproduces(found):
        patched = spliced(Model(model, Path.cwd(), "patched"), {node.writes[0]: found.nodes}).proto
        left = distance(every_tensor(patched, feeds)[tensor], wrong)
        return left <= min(max(4 * _UNITS[precision], 1e-5), distance(right, wrong) / 2)

    return {
        "as_if": blind and say(blind),
        "named": bool(blind) and faults.is_planted(blind.change, model, twin, right.ndim),
        "false": sum(not reproduces(each) for each in (blind, helped) if each),
    }


def trial(candidate, seed, number, faulty):
    family, precision = list(FAMILIES)[number % 4], PRECISIONS[number // 4 % 4]
    random = np.random.default_rng([seed, number, faulty])
    model, sample = FAMILIES[family](int(random.integers(1 << 30)))
    feeds, twin = sample(random), None
    result = {"number": number, "family": family, "precision": precision, "kind": None, "node": None, "below": False}
    if faulty:
        model, twin, result["kind"], result["node"], result["below"] = plant(model, feeds, precision, random)
    if candidate == "emulate" and precision == "fp32":
        candidate = "ort"
    try:
        with open_session(model, feeds, Options(candidate, candidate_model=twin, precision=precision)) as session:
            report, evidence = run(session)
            # For the baseline: the least `--atol t --rtol t` that each tensor passes.
            needs = []
            for row in report.layers:
                ours, theirs = (side.seen.trace.get(row.tensor).astype(np.float64) for side in evidence.sides)
                with np.errstate(invalid="ignore"):
                    ratio = (
                        np.abs(ours - theirs) / np.maximum(1, np.abs(theirs)) if ours.shape == theirs.shape else np.inf
                    )
                needs.append((row.node, float(np.nan_to_num(np.max(ratio), nan=np.inf))))
            if twin and [finding.nodes for finding in report.findings if finding.cause == "fault"] == [
                [result["node"]]
            ]:
                result |= explanations(evidence, model, twin, feeds, result["node"], precision)
    except LayerdiffError as error:
        return result | {"error": str(error)}
    findings = [(finding.cause, finding.nodes, finding.message) for finding in report.findings]
    return result | {"verdict": report.verdict, "summary": report.summary, "findings": findings, "needs": needs}


def outcome(result):
    blamed = [nodes for cause, nodes, _ in result["findings"] if cause != "amplified"]
    if result["node"] is None:
        return "false alarm" if blamed else "quiet"
    return "right node" if blamed == [[result["node"]]] else "wrong node" if blamed else "missed"


def baseline(result, tolerance):
    first = next((node for node, need in result["needs"] if need > tolerance), None)
    if result["node"] is None:
        return "false alarm" if first else "quiet"
    return "right node" if first == result["node"] else "wrong node" if first else "missed"


def summarize(results):
    ran = [result for result in results if "error" not in result]
    counted = [result for result in ran if not result["below"]]

    def score(precision, tolerance):
        return sum(
            baseline(each, tolerance) in ("right node", "quiet") for each in counted if each["precision"] == precision
        )

    best = {
        precision: max(_TOLERANCES, key=lambda tolerance, p=precision: score(p, tolerance)) for precision in PRECISIONS
    }
    print("layerdiff:     ", dict(Counter(map(outcome, counted))))
    print("baseline:      ", dict(Counter(baseline(each, best[each["precision"]]) for each in counted)), "at", best)
    print("below rounding:", dict(Counter(outcome(each) for each in ran if each["below"])))
    print("healthy:       ", dict(Counter(each["verdict"] for each in ran if each["node"] is None)))
    explained = [each for each in counted if "named" in each]
    for kind in dict.fromkeys(each["kind"] for each in explained):
        cases = [each for each in explained if each["kind"] == kind]
        named, other = sum(each["named"] for each in cases), [each["as_if"] for each in cases if not each["named"]]
        print(f"as if, {kind}: {named} of {len(cases)} named; else", dict(Counter(other).most_common(4)))
    print("as if, claimed and not reproducing:", sum(each.get("false", 0) for each in ran))
    print("did not run:   ", len(results) - len(ran))
    for each in results:
        if (
            "error" in each
            or (not each["below"] and outcome(each) not in ("right node", "quiet"))
            or each["verdict"] == "inconclusive"
        ):
            print(
                *(each.get(key) for key in ("number", "family", "precision", "kind", "node", "verdict")),
                str(each.get("error") or each["findings"] or each["summary"])[:500],
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--candidate", default="emulate", choices=registry.names())
    for flag, default in (("--seed", 1000), ("--faults", 240), ("--healthy", 64), ("--jobs", 2)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--json")
    arguments = parser.parse_args()
    cases = [(number, False) for number in range(arguments.healthy)] + [
        (number, True) for number in range(arguments.faults)
    ]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(trial, arguments.candidate, arguments.seed, *case) for case in cases]
        results = [future.result() for future in futures]
    summarize(results)
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
