"""The tables of `benchmarks.verdicts`, also from its saved results: python -m benchmarks.scores FILE.json..."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

_BANDS = (("under 3", 0, 3), ("3 to 10", 3, 10), ("10 and up", 10, float("inf")))
_KINDS_OF_OPERATOR = {
    "product": ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"),
    "arithmetic": ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg"),
    "activation": ("Relu", "Clip", "Sigmoid", "Tanh", "Erf", "Gelu", "HardSwish", "HardSigmoid", "LeakyRelu", "Exp"),
    "softmax, norm": ("Softmax", "LayerNormalization", "InstanceNormalization", "BatchNormalization"),
    "sum, pool": ("ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool", "MaxPool"),
    "sampling": ("Resize", "GridSample"),
}
_COSTLY = 0.02


def _blamed(outcome):
    return [nodes for cause, nodes, _ in outcome["findings"] if cause != "amplified"]


def _faults(results, way):
    """Each planted fault, with whether it is a finding of its own in a run that blames no innocent node."""
    for result in results:
        blamed, planted = _blamed(result["outcomes"][way]), {each["node"] for each in result["planted"]}
        clean = all(nodes and planted.issuperset(nodes) for nodes in blamed)
        for fault in result["planted"]:
            yield fault | {"named": clean and [fault["node"]] in blamed}


def _shares(faults):
    bands = {label: [each["named"] for each in faults if low <= each["times"] < high] for label, low, high in _BANDS}
    return ", ".join(f"{label}: {sum(named)} of {len(named)}" for label, named in bands.items())


def _healthy(results):
    for way in ("live", "saved", "outputs"):
        counts = Counter()
        for result in results:
            outcome = result["outcomes"][way]
            causes = {cause for cause, _, _ in outcome["findings"]}
            kind = "ALARM" if causes & {"fault", "optimization"} else " and ".join(sorted(causes)) or outcome["verdict"]
            counts[kind] += 1
            if kind not in ("match", "rounding", "amplified"):
                words = [message for _, _, message in outcome["findings"]] or outcome["summary"]
                print(f"  {way} {result['model']} {result['precision']}: {kind}: {str(words)[:300]}")
        print(f"healthy, {way}: {dict(counts)}")
    print("healthy, by builds:", dict(Counter(each["outcomes"]["live"]["builds"] for each in results)))
    for key in ("unjudged", "unverified"):
        found = {(each["model"], each["precision"]): each["outcomes"]["live"][key] for each in results}
        print(f"healthy, with {key} nodes:", {run: nodes[:3] for run, nodes in found.items() if nodes} or "none")


def _smallest(faults):
    """The smallest fault that was named, and the largest that was not."""
    groups = defaultdict(list)
    for fault in faults:
        kind = next((kind for kind, ops in _KINDS_OF_OPERATOR.items() if fault["op"] in ops), "moving, other")
        groups[fault["format"], kind].append(fault)
    for (fmt, kind), group in sorted(groups.items()):
        found = min((each for each in group if each["named"]), key=lambda each: each["size"], default=None)
        missed = max((each["times"] for each in group if not each["named"]), default=0)
        least = f"{found['size']:.1e} ({found['times']:.1f} times)" if found else "none"
        print(f"  {fmt} {kind}: {len(group)} faults, smallest named {least}, largest missed {missed:.1f} times")


def summarize(results):
    for result in (each for each in results if "refused" in each):
        print("refused:", result["model"], result["precision"], result["trial"], result["refused"][:200])
    ran = [each for each in results if "refused" not in each]
    _healthy([each for each in ran if not each["planted"]])
    faulty = [each for each in ran if each["planted"]]
    if not faulty:
        return
    # One trial with a fault on every node would outweigh all others.
    apart = [each for each in faulty if each["trial"] != "everywhere"]
    for way in ("live", "saved"):
        faults = list(_faults(apart, way))
        print(f"faults, {way}: {_shares(faults)}")
        print("  in FP32 nodes:", _shares([each for each in faults if each["format"] == "fp32"]))
        print("  in the others:", _shares([each for each in faults if each["format"] != "fp32"]))
        for trial in ("pair", "mixed", "everywhere"):
            print(f"  {trial}:", _shares(list(_faults([each for each in faulty if each["trial"] == trial], way))))
    for way in ("live", "saved", "outputs"):
        costly = [each["outcomes"][way]["verdict"] for each in faulty if each["outcomes"][way]["error"] > _COSTLY]
        print(f"faulty runs that cost over {_COSTLY:.0%}, {way}: {dict(Counter(costly))}")
    _smallest(_faults(faulty, "live"))


if __name__ == "__main__":
    summarize([result for name in sys.argv[1:] for result in json.loads(Path(name).read_text())])
