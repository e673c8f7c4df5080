"""What `check` says of a model file, and of its repair."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from layerdiff.core.errors import LayerdiffError, RunFailure
from layerdiff.core.report import Finding
from layerdiff.core.text import count, dims, listing, quoted
from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.check import problems as defects
from layerdiff.diagnosis.check.meaning import Doubt
from layerdiff.diagnosis.check.problems import Defect, Plain, Problem
from layerdiff.diagnosis.check.repair import Repair
from layerdiff.graph.model import Node
from layerdiff.numerics.formats import FP16
from layerdiff.wording.phrases import joined
from layerdiff.wording.say import Words

NO_SAFE_REPAIR = "Nothing was written, as no repair of that would be sure to keep the model's meaning."
COPY_DIFFERS = "Nothing was written, as the repaired copy gives other outputs than the original."
REFERENCE_RUNS_ONLY_MARKED = (
    "It runs there with its tensors marked, so an optimization is the likely cause. "
    "Make that side the candidate, and `layerdiff bisect` finds the nodes and the pass."
)
_MOST_IN_AN_ERROR = 5  # findings; `check` itself lists them all

_EXPORT = "Export the model again, or fix the node."
_RIGHT_AXIS = "Give one value for each channel of the right axis."
_FOR_TENSORRT = (
    "For TensorRT, quantize to Q/DQ form, symmetric and signed, with biases left in float. In ONNX Runtime's "
    "quantizer: QDQ, QInt8, ActivationSymmetric=True and QuantizeBias=False."
)
_PLAIN = {
    Plain.NO_OPSET: Words("The model declares no opset.", "Export it again."),
    Plain.OUT_OF_ORDER: Words("comes before a node that it reads from.", "Sort the nodes; `check -o` does."),
    Plain.SHARED_NAME: Words(
        "shares its name with another node in the file, which ONNX Runtime refuses.", "Rename it; `check -o` does."
    ),
    Plain.NO_SUCH_OPERATOR: Words(
        "is no ONNX operator.", "If it is a plugin, give it a domain of its own. TensorRT finds it either way."
    ),
    Plain.NOT_IN_OPSET: Words("is not an operator of the declared opset.", _EXPORT),
    Plain.SCALE_PER_CHANNEL: Words("has a scale for each channel.", _EXPORT),
    Plain.INTEGER_OPERATOR: Words("is an integer operator, which TensorRT does not have.", _FOR_TENSORRT),
    Plain.ASYMMETRIC: Words("has a zero point other than 0, and TensorRT quantizes only symmetrically.", _FOR_TENSORRT),
    Plain.COMPUTED_SCALE: Words("computes its scale at run time, and TensorRT needs a constant.", _FOR_TENSORRT),
    Plain.ACTIVATION_PER_CHANNEL: Words(
        "scales an activation by channel, which TensorRT may not fuse or build.", _FOR_TENSORRT
    ),
}


def findings_of(problems: Iterable[Problem]) -> list[Finding]:
    """The same problem in many nodes of one operator is one finding."""
    groups: dict[tuple[Cause, str, Words], dict[str, None]] = {}
    for each in problems:
        if each.node is None:
            groups.setdefault((each.cause, "", _of_model(each.defect)), {})
        else:
            groups.setdefault((each.cause, each.node.op, _of_node(each.defect)), {})[each.node.name] = None
    return [_finding(cause, op, words, list(nodes)) for (cause, op, words), nodes in groups.items()]


def _finding(cause: Cause, op: str, words: Words, nodes: list[str]) -> Finding:
    subject = f'{op} "{nodes[0]}"' if nodes else None
    others = f"Likewise {quoted(nodes[1:])}." if nodes[1:] else None
    return Finding(cause, nodes, joined(subject, words.message, others), words.advice)


def _of_model(defect: Defect) -> Words:
    match defect:
        case defects.Unprovided(tensor):
            return Words(f'Nothing computes the output "{tensor}".', "Remove or rename it.")
        case defects.Rejected(words):
            return Words(f"ONNX's checker says: {words}", "Export the model again.")
        case defects.VersionRefused(runtime, words):
            advice = "Upgrade the runtime, or export with an older opset."
            return Words(f"{runtime} refuses the model's version: {words}", advice)
        case defects.Refused(runtime, words):
            return Words(f"{runtime} refuses the model: {words}", "`layerdiff bisect` narrows it down.")
    return _of_node(defect)


def _of_node(defect: Defect) -> Words:
    """The message completes 'Conv "name"'."""
    match defect:
        case Plain():
            return _PLAIN[defect]
        case defects.Unprovided(tensor):
            return Words(f'reads "{tensor}", which nothing provides.', _EXPORT)
        case defects.WrittenTwice(tensor):
            return Words(f'writes "{tensor}", which exists already.', _EXPORT)
        case defects.WrongDeclaration(tensor, inferred, declared):
            spelled = str if isinstance(inferred, np.dtype) else dims
            message = f'gives "{tensor}" as {spelled(inferred)}, but it is declared as {spelled(declared)}.'
            return Words(message, "Correct the declaration; `check -o` does.")
        case defects.UnimportedDomain(domain):
            message = f'is in the domain "{domain}", which the model does not import.'
            return Words(message, "Add it to opset_import; `check -o` does.")
        case defects.UnknownAttribute(name):
            return Words(f'has the attribute "{name}", which the operator lacks here.', _EXPORT)
        case defects.InputCount(inputs):
            return Words(f"has {inputs} inputs, which the operator does not take here.", _EXPORT)
        case defects.Rejected(words):
            return Words(f"is rejected: {words}", _EXPORT)
        case defects.OtherOpset():
            return _other_opset(defect)
        case defects.Refused(runtime, words, alone):
            rewrite = "Rewrite it with other operators or types, or supply it as a plugin."
            return Words(
                f"is refused by {runtime}: {words}", rewrite if alone else "`layerdiff bisect` narrows it down."
            )
        case defects.CodeType(dtype):
            return Words(f"quantizes to {dtype}, which TensorRT does not accept.", _FOR_TENSORRT)
        case defects.OutsideFp16(value, overflows):
            fate = f"past FP16's {FP16.largest:,.0f}" if overflows else "which is zero in FP16"
            advice = "Keep it in FP32: `fix --precision fp16` finds the nodes for that."
            return Words(f"reads a constant of {value:.3g}, {fate}.", advice)
        case defects.BadScale(value):
            advice = "Calibrate again. A channel that is all zeros needs a small positive scale."
            return Words(f"has a scale of {value:g}.", advice)
        case defects.UnevenGrid(scales, zero_points):
            return Words(f"has {scales} scales and {zero_points} zero points.", _RIGHT_AXIS)
        case defects.ScalesMisfit(_, axis, rank, None):
            return Words(f"scales along axis {axis}, but its input has {rank} axes.", _RIGHT_AXIS)
        case defects.ScalesMisfit(scales, axis, _, channels):
            return Words(f"has {scales} scales for the {channels} channels of axis {axis}.", _RIGHT_AXIS)
    raise TypeError(f"{defect} is no defect of a node.")


def _other_opset(defect: defects.OtherOpset) -> Words:
    complaint, opset, declares = (
        _of_node(defect.complaint).message,
        defect.opset,
        f"the model declares {defect.declared}",
    )
    if opset > defect.declared:
        return Words(
            f"{complaint} That came with opset {opset}, and {declares}.",
            f"Export with opset_version={opset} or later; `check -o` converts the file.",
        )
    return Words(
        f"{complaint} That form ended with opset {opset}, and {declares}.",
        "Export again: changing the number converts nothing.",
    )


def summary_of(findings: Sequence[Finding], runtimes: Sequence[str]) -> str:
    if not findings:
        return f"It is valid, and loads in {listing(runtimes)}."
    return f"{count(len(findings), 'finding')}: {listing(dict.fromkeys(each.cause for each in findings))}."


def parser_not_asked(runtime: str) -> str:
    return f"{runtime}'s parser does not start here, so it was not asked."


def repairs_of(repair: Repair) -> list[str]:
    done = {
        "sorted the nodes": repair.sorted_nodes,
        "gave the nodes unique names": repair.renamed_nodes,
        "corrected the declared types and shapes": repair.corrected_declarations,
        "imported the missing domains": repair.imported_domains,
    }
    converted = [f"converted opset {repair.opsets[0]} to {repair.opsets[1]}"] if repair.opsets else []
    return [what for what, was_done in done.items() if was_done] + converted


def wrote(target: Path, repair: Repair, left: Sequence[Problem]) -> str:
    return joined(
        f"Wrote {target}: {listing(repairs_of(repair)) or 'nothing needed repair'}.",
        f"It still has {count(len(findings_of(left)), 'finding')}." if left else None,
    )


def not_repaired(error: LayerdiffError) -> str:
    return f"Nothing was written: {error}"


def copy_not_run(error: LayerdiffError) -> str:
    return f"The copy loads, but was not run: {error}"


def copy_fails(failure: RunFailure) -> str:
    return (
        "Nothing was written, as the repaired copy does not run on random inputs (--shapes sets theirs): "
        f"{failure.words}"
    )


def after_failure(problems: Sequence[Problem], *, bisect_can_help: bool) -> str:
    """The lines that follow a runtime's own words in a comparison's error."""
    if findings := findings_of(problems)[:_MOST_IN_AN_ERROR]:
        return "\n".join(f"{each.cause}: {each.message} {each.advice}" for each in findings)
    if bisect_can_help:
        return "The reference runs it. `layerdiff bisect`, with these arguments, finds the nodes that do this."
    return "See that the inputs suit the model. `layerdiff check` lists what the runtimes do not support."


def copy_ran(rewritten: int, opset: int) -> str:
    same = f"Its {count(rewritten, 'converted node')} gave the same results as under opset {opset}."
    return joined("The copy passed these checks, and ran on random inputs.", same if rewritten else None)


def meaning_not_shown(node: Node, opset: int, error: Exception) -> str:
    return f"Nothing was written, as {node} would be converted, and cannot be compared with opset {opset}: {error}"


def meaning_in_doubt(doubt: Doubt) -> str:
    what = "would give other results than" if doubt.differs else "cannot be shown to compute what it does"
    return (
        f"Nothing was written, as {doubt.node} {what} under opset {doubt.opset} once it is converted. "
        "Export the model again with the later opset."
    )
