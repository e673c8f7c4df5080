"""What the installed runtimes refuse, and the quantized forms that no TensorRT takes."""

import re
from collections.abc import Callable, Iterator

import numpy as np
from onnx import helper

from layerdiff.analysis.check.problem import Problem
from layerdiff.analysis.check.validity import Validity
from layerdiff.core.errors import RunFailure
from layerdiff.graph.cut import assemble, sources
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait

_FOR_TENSORRT = (
    "For TensorRT, quantize to Q/DQ form, symmetric and signed, with biases left in float. In ONNX Runtime's "
    "quantizer: QDQ, QInt8, ActivationSymmetric=True and QuantizeBias=False."
)


def _last_words(failure: RunFailure) -> str:
    """Polygraphy ends every refusal with the same sentence; the cause comes before it."""
    lines = [line for line in failure.words.splitlines() if "Could not parse ONNX" not in line] or [str(failure)]
    return re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|cpp|h):\d+:? |^\[E\] ", "", lines[-1])[-240:]


def refused(
    validity: Validity, runtime: str, load: Callable[[Model], None], skip: set[str | None]
) -> Iterator[Problem]:
    """If the runtime refuses the model, each kind of node is offered to it alone."""
    model, types = validity.model, validity.types
    try:
        load(model)
    except RunFailure as error:
        whole = error
    else:
        return
    if re.search(r"IR version|under development|not supported.*opset|opset.*not supported", whole.words, re.IGNORECASE):
        advice = "Upgrade the runtime, or export with an older opset."
        yield Problem("unsupported", None, "", f"{runtime} refuses the model's version: {_last_words(whole)}", advice)
        return
    answers: dict[object, str | None] = {}
    for node in model.nodes:
        if node.name in skip or node.op == "Constant" or not all(name in types for name in node.reads):
            continue
        kind = (
            node.op,
            node.proto.domain,
            *(str(types[name].tensor_type.elem_type) for name in node.reads),
            *(item.SerializeToString() for item in node.proto.attribute),
        )
        if kind not in answers:
            try:
                load(_alone(validity, node))
                answers[kind] = None
            except RunFailure as error:
                answers[kind] = _last_words(error).replace(node.name, "…")
        if answers[kind]:
            advice = "Rewrite it with other operators or types, or supply it as a plugin."
            yield Problem("unsupported", node.name, node.op, f"is refused by {runtime}: {answers[kind]}", advice)
    if not any(answers.values()) and not skip:
        blamed = next(
            (node for node in model.nodes if re.search(rf"[(\"' ]{re.escape(node.name)}[)\"' ]", whole.words)), None
        )
        what = f"{'is refused by ' + runtime if blamed else runtime + ' refuses the model'}: {_last_words(whole)}"
        yield Problem(
            "unsupported",
            blamed.name if blamed else None,
            blamed.op if blamed else "",
            what,
            "`layerdiff bisect` narrows it down.",
        )


def _alone(validity: Validity, node: Node) -> Model:
    """The node with its constants, which a parser may need to see."""
    model, types = validity.model, validity.types
    constant = [name for name in node.reads if name in model.producer and model.value(name) is not None]
    nodes = [*model.behind(constant), node]
    stored = {name for each in nodes for name in each.reads if name in model.initializers}
    inputs = [helper.make_value_info(name, types[name]) for name in sources(model, nodes)]
    unknown = helper.make_tensor_type_proto(1, None)
    outputs = [helper.make_value_info(name, types.get(name, unknown)) for name in node.writes]
    return model.derive(
        assemble(model, [each.proto for each in nodes], inputs, outputs, map(model.initializers.__getitem__, stored))
    )


def quantized_forms(validity: Validity) -> Iterator[Problem]:
    model = validity.model
    for node in model.nodes:
        what, risk = None, False
        if (
            node.has(Trait.QUANTIZED)
            and node.op not in ("QuantizeLinear", "DequantizeLinear")
            and not node.op.startswith("TRT")
        ):
            what = "is an integer operator, which TensorRT does not have."
        elif node.op in ("QuantizeLinear", "DequantizeLinear") and len(node.inputs) > 1 and node.writes:
            scale, zero = (model.value(name) for name in [*node.inputs, ""][1:3])
            codes = validity.types.get(node.inputs[0] if node.op[0] == "D" else node.writes[0])
            kind = (
                helper.tensor_dtype_to_np_dtype(codes.tensor_type.elem_type).name
                if codes and codes.tensor_type.elem_type
                else ""
            )
            if zero is not None and np.any(zero.astype(np.float32)):
                what = "has a zero point other than 0, and TensorRT quantizes only symmetrically."
            elif kind.startswith("uint") or kind in ("int16", "int32"):
                what = f"quantizes to {kind}, which TensorRT does not accept."
            elif node.inputs[1] not in model.static and not node.attributes.get("block_size"):
                what = "computes its scale at run time, and TensorRT needs a constant."
            elif scale is not None and scale.size > 1 and node.op[0] == "Q" and node.inputs[0] not in model.static:
                what, risk = "scales an activation by channel, which TensorRT may not fuse or build.", True
        if what:
            yield Problem("unsupported", node.name, node.op, what, _FOR_TENSORRT, risk=risk)
