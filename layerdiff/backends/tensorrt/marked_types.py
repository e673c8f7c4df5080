"""The types to return tensors in, where the builder chooses each layer's precision.

The parser gives a returned tensor the type that the model declares. That is FP32, which then spreads to the layers
before it, so that the marked engine would not overflow where the plain one does.
"""

from collections.abc import Sequence

from layerdiff.core.build import Build, entry_for
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.layers import EngineLayer
from layerdiff.graph.mark import likely_type
from layerdiff.graph.model import Model

_FLOATS = (Precision.FP32, *SIXTEEN_BIT)


def chosen_format(build: Build) -> str | None:
    """The 16-bit format that the builder is free to choose. With both, it is FP16 that can overflow."""
    return next((name for name in build.precisions if name in SIXTEEN_BIT), None)


def types_when_unmarked(
    model: Model, marks: Sequence[str], build: Build, plain: Sequence[EngineLayer]
) -> dict[str, str]:
    """Of the marks that are declared FP32: as the plain engine stores it, else as its node is pinned or computes.

    Inside a region that the description does not open, it is the format that the builder may choose.
    """
    stored = {tensor.name: tensor.type for layer in plain for tensor in layer.outputs}
    computed = {node: layer.precision for layer in plain for node in layer.nodes}
    found = {}
    for name in marks:
        node = model.producer[name].name
        outputs = entry_for(build.layer_output_types, node)
        pinned = outputs[0] if outputs else entry_for(build.layer_precisions, node)
        known = (stored.get(name), pinned, computed.get(node), chosen_format(build))
        kind = next((each for each in known if each in _FLOATS), None)
        if kind in SIXTEEN_BIT and kind and likely_type(model, name).name == "float32":
            found[name] = kind
    return found
