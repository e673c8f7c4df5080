"""The tensors whose values decide a shape."""

from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait


def _size_operands(node: Node) -> list[str]:
    if node.op in ("Range", "ConstantOfShape"):
        return list(node.inputs)
    return list(node.inputs[1:]) if node.has(Trait.TAKES_SIZES) else []


def computed_sizes(model: Model) -> list[str]:
    """The operands that are sizes, and depend on some input's values."""
    sizes = (name for node in model.nodes for name in _size_operands(node))
    return list(dict.fromkeys(name for name in sizes if name and name not in model.static))


def shape_inputs(model: Model) -> list[str]:
    """The inputs that TensorRT calls shape tensors. A profile holds their values, where it holds another's shape.

    They are whole numbers of a fixed count, and become a size by way of scalars and vectors alone.
    """
    short = [spec for spec in model.inputs if spec.shape is not None and len(spec.shape) <= 1]
    fixed = [spec for spec in short if all(isinstance(size, int) for size in spec.shape or ())]
    names = [spec.name for spec in fixed if spec.dtype is not None and spec.dtype.kind == "i"]
    if not names:
        return []

    def is_no_size(name: str) -> bool:
        return name in model.static or len(model.specs[name].shape or ()) > 1

    sizes = [name for node in model.nodes for name in _deciding(node) if name and not is_no_size(name)]
    read = {*sizes, *(name for node in model.behind(sizes, is_no_size) for name in node.reads)}
    return [name for name in names if name in read]


def _deciding(node: Node) -> list[str]:
    """Pad's third operand is the value to pad with."""
    return list(node.inputs[1:2]) if node.op in ("Pad", "TopK", "OneHot") else _size_operands(node)
