"""Is the verdict right on real architectures: quiet when they are healthy, and at the right node when they are not?

    python -m benchmarks.verdicts FOLDER [--candidate trt] [--precisions tf32 fp16 bf16] [--held-out | --all]
                                  [--trials 1] [--jobs 2] [--only NAME...] [--json FILE]

A node's honest error is its own error in the healthy run, and at least that of one rounding to its format. A fault is
from 2 to 1,000 times that. Each run is judged three ways: live, from its saved tensors, and from its outputs alone.
"""

import argparse
import json
import math
import multiprocessing
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import onnx

from benchmarks import architectures, scores, sized_faults
from layerdiff import LayerdiffError, compare
from layerdiff.commands.run import run
from layerdiff.core.options import Options
from layerdiff.graph import files
from layerdiff.graph.retype import retype
from layerdiff.numerics.formats import FORMATS, is_unquantized_float
from layerdiff.session.opening import open_session

# In turn. `single` and `mixed` plant several faults far apart, since builds are what takes the time.
TRIALS = ("single", "pair", "single", "mixed", "single", "everywhere")
_APART = 4
_ONE_ROUNDING = 0.42  # of a format's unit: the root mean square of the relative error of rounding to nearest
_LARGEST_VALUE = 1e3  # above this a tensor holds a mask


def _outcome(report):
    findings = [(each.cause, each.nodes, each.message) for each in report.findings]
    error = max((each.rel_l2 if each.rel_l2 == each.rel_l2 else math.inf for each in report.outputs), default=0.0)
    return {"verdict": report.verdict, "summary": report.summary, "findings": findings, "error": error}


def judged(path, folder, candidate, precision, twin=None, *, saved=True):
    """The live run's report, the reference's float tensors, and the outcome of each way to judge it."""
    inputs, options = path.with_suffix(".npz"), Options(candidate, candidate_model=twin, precision=precision)
    with open_session(path, inputs, options) as session:
        report, evidence = run(session)
        side, reference = evidence.candidate, evidence.reference.seen.trace
        right = {name: np.array(reference.get(name)) for name in side.stretches if _is_a_site(evidence, name)}
        if saved:
            for file, trace in (("marked.npz", side.seen.trace), ("plain.npz", side.seen.shipped)):
                values = {name: trace.get(name) for name in trace.owners}
                np.savez(
                    folder / file, **{k: np.float32(x) if is_unquantized_float(x) else x for k, x in values.items()}
                )
    unseen = {"unjudged": report.unjudged, "unverified": report.unverified}
    outcomes = {"live": _outcome(report) | {"builds": report.builds, "notes": report.notes} | unseen}
    if saved:
        marked, plain = folder / "marked.npz", folder / "plain.npz"
        outcomes["saved"] = _outcome(
            compare(path, inputs, candidate=marked, candidate_plain=plain, precision=precision)
        )
        outcomes["outputs"] = _outcome(compare(path, inputs, candidate=plain, precision=precision))
    return report, right, outcomes


def _is_a_site(evidence, name):
    side, reference = evidence.candidate, evidence.reference.seen.trace
    if name not in reference or name in side.model.static or len(side.stretches[name].working) > 1:
        return False
    value = reference.get(name)
    if value.dtype != np.float32 or not value.size or side.node(name).index not in side.model.live:
        return False
    return 0 < np.abs(value).max() < _LARGEST_VALUE


def _honest(report, sites, default):
    """Each site's row in a healthy report, with its format and its honest error."""
    found = {}
    for row in (each for each in report.layers if each.tensor in sites and each.own_error is not None):
        fmt = row.arithmetic or default
        found[row.tensor] = row, fmt, max(row.own_error, _ONE_ROUNDING * FORMATS[fmt].unit)
    return found


def _choose(trial, model, sites, random):
    if trial == "everywhere":
        return list(
            {next(node.name for node in model.graph.node if name in node.output): name for name in sites}.values()
        )
    if trial == "pair":
        pairs = [
            (a, node.output[0]) for node in model.graph.node for a in node.input if {a, node.output[0]} <= set(sites)
        ]
        return list(pairs[random.integers(len(pairs))])
    return [str(random.choice(quarter)) for quarter in np.array_split(sites, _APART)]


def _half_in_fp16(model, folder):
    """The second half of its nodes, as a mixed-precision converter leaves a model."""
    loaded = files.load(model, folder / "loaded")
    keep = {node.name for node in loaded.nodes[: len(loaded.nodes) // 2]}
    files.save(retype(loaded, "fp16", folder / "retyped", keep), folder / "mixed.onnx")
    return folder / "mixed.onnx"


def with_faults(path, folder, candidate, precision, trial, healthy, right, random):
    model = onnx.load(path)
    default = precision if precision in ("fp16", "bf16") else "fp32"
    if trial == "mixed":
        precision, default = None, "fp16"
        healthy, _, _ = judged(path, folder, candidate, None, _half_in_fp16(model, folder), saved=False)
    honest = _honest(healthy, right, default)
    chosen = _choose(trial, model, list(honest), random)
    times = np.exp(random.uniform(math.log(2), math.log(1000), len(chosen)))
    kinds = random.choice(sized_faults.KINDS, len(chosen))
    if trial == "everywhere":  # larger ones would multiply up to an overflow
        times[:], kinds[:] = np.exp(random.uniform(math.log(2), math.log(30))), "scale"
    faults = {
        name: (kind, x * honest[name][2], right[name]) for name, kind, x in zip(chosen, kinds, times, strict=True)
    }
    twin = sized_faults.plant(model, faults, random)
    report, _, outcomes = judged(
        path, folder, candidate, precision, _half_in_fp16(twin, folder) if trial == "mixed" else twin
    )
    own, planted = {row.tensor: row.own_error for row in report.layers}, []
    for name, kind, nominal in zip(chosen, kinds, times, strict=True):
        row, fmt, least = honest[name]
        # What was planted may round away, or meet values that an earlier fault has changed.
        real = math.sqrt(max(own[name] ** 2 - row.own_error**2, 0)) / least if own.get(name) is not None else nominal
        planted.append(
            {"node": row.node, "op": row.op, "format": fmt, "kind": kind, "times": real, "size": real * least}
        )
    return {"trial": trial, "planted": planted, "outcomes": outcomes}


def measure(name, models, candidate, precision, number, trials, seed):
    """A healthy run and then the trials. `number` says which kinds of trial are this one's turn."""
    path, label = architectures.export(name, models), {"model": name, "precision": precision}
    random = np.random.default_rng([seed, zlib.crc32(f"{name} {precision}".encode())])
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            healthy, right, outcomes = judged(path, Path(scratch), candidate, precision)
            results.append({"trial": "healthy", "planted": [], "outcomes": outcomes})
            for turn in range(number, number + trials):
                trial = TRIALS[turn % len(TRIALS)]
                results.append(with_faults(path, Path(scratch), candidate, precision, trial, healthy, right, random))
        except LayerdiffError as error:
            results.append({"trial": "faulty" if results else "healthy", "refused": str(error)})
    return [label | each for each in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--candidate", default="emulate")
    parser.add_argument("--precisions", nargs="+", default=["tf32", "fp16", "bf16"])
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--json", type=Path)
    for flag, default in (("--trials", 1), ("--jobs", 2), ("--seed", 1000)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    chosen = [
        name
        for name, each in architectures.ARCHITECTURES.items()
        if arguments.all or each.held_out == arguments.held_out
    ]
    names, results = arguments.only or chosen, []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(architectures.export, names, [arguments.folder] * len(names)))
        futures = [
            pool.submit(
                measure,
                name,
                arguments.folder,
                arguments.candidate,
                precision,
                at + turn,
                arguments.trials,
                arguments.seed,
            )
            for turn, precision in enumerate(arguments.precisions)
            for at, name in enumerate(names)
        ]
        for future in as_completed(futures):
            results += future.result()
            if arguments.json:
                arguments.json.write_text(json.dumps(results))
    scores.summarize(results)


if __name__ == "__main__":
    main()
