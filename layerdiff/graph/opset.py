"""A model under a newer opset, with the nodes whose form changed on the way converted."""

import onnx
from onnx import version_converter

from layerdiff.core.errors import InputError
from layerdiff.graph.model import Model, drop_inputs

_FIRST_OPSET_WITH_NEAREST_MODE = 11


def raise_opset(model: Model, target: int) -> Model:
    proto = model.proto
    if proto.functions:
        from onnx import inliner

        proto = inliner.inline_local_functions(proto)
    try:
        converted = version_converter.convert_version(proto, target)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise InputError(
            f"{model.label} cannot be converted to opset {target}: {cause} Export it again with that opset."
        ) from None
    needed = onnx.helper.find_min_ir_version_for(list(converted.opset_import), ignore_unknown=True)
    converted.ir_version = max(converted.ir_version, needed)
    for node in converted.graph.node:  # the converter drops PyTorch's module names and source lines
        if node.name in model.by_name and not node.metadata_props:
            node.metadata_props.extend(model.by_name[node.name].proto.metadata_props)
    if model.opset < _FIRST_OPSET_WITH_NEAREST_MODE <= target:
        _keep_nearest_pixels(model, converted)
    if model.proto.ir_version < 4:
        drop_inputs(converted, model.initializers)
    return model.derive(converted)


def _keep_nearest_pixels(model: Model, converted: onnx.ModelProto) -> None:
    """The old Resize rounds a position up where it shrinks, and the converter always rounds down."""
    for node in (each for each in converted.graph.node if each.op_type == "Resize" and len(each.input) == 3):
        scales = model.value(node.input[2])
        if scales is not None and scales.size and scales.min() < 1 >= scales.max():
            for attribute in (each for each in node.attribute if each.name == "nearest_mode"):
                attribute.s = b"ceil"
