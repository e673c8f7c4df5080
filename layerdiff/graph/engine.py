"""Which ONNX tensor an engine's tensor is."""

from collections.abc import Sequence

from layerdiff.data.layers import EngineLayer
from layerdiff.graph.cut import ends
from layerdiff.graph.model import Model


def onnx_names(model: Model, layers: Sequence[EngineLayer]) -> dict[str, str]:
    """Engine tensor to ONNX tensor, wherever the layer that makes it leaves no doubt.

    The engine's own names mislead: a tensor may be called after the node that reads it. What counts is the layer's
    list of ONNX nodes. It must end in one tensor, whose node no later layer goes on with.
    """
    last_layer = {name: index for index, layer in enumerate(layers) for name in layer.nodes}
    found = {}
    for index, layer in enumerate(layers):
        nodes = sorted(
            (model.by_name[name] for name in layer.nodes if name in model.by_name), key=lambda node: node.index
        )
        results = [name for name in ends(model, nodes) if name not in model.static]
        if len(results) == len(layer.outputs) == 1 and last_layer[model.producer[results[0]].name] == index:
            found[layer.outputs[0].name] = results[0]
    return found


def step_at_edge(model: Model, name: str) -> float | None:
    """The one scale of the quantizer that alone reads this input, or of the node that dequantizes this output."""
    node = model.producer.get(name) or model.only_reader(name, "QuantizeLinear")
    if node is None or node.op not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    scale = model.value(node.inputs[1])
    return float(scale.item()) if scale is not None and scale.size == 1 else None
