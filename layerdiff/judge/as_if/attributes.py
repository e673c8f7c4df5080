"""Other values that a node's attributes could have had, from its operator's schema."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerdiff.graph.model import Node
from layerdiff.graph.schema_types import schema_of
from layerdiff.judge.as_if.rewrite import Site

_RESIZE_MODES = ("nearest", "linear", "cubic")
# A schema names the values of a text attribute only in its prose. By attribute, or by operator and attribute.
_WORDS: dict[str | tuple[str, str], tuple[str, ...]] = {
    "approximate": ("none", "tanh"),
    "auto_pad": ("SAME_UPPER", "SAME_LOWER", "VALID"),
    "coordinate_transformation_mode": (
        *("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
        *("half_pixel_symmetric", "tf_half_pixel_for_nn"),
    ),
    "direction": ("forward", "reverse"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "nearest_mode": ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil"),
    "padding_mode": ("zeros", "border", "reflection"),
    "reduction": ("none", "add", "mul", "max", "min"),
    ("BitShift", "direction"): ("LEFT", "RIGHT"),
    ("DepthToSpace", "mode"): ("DCR", "CRD"),
    ("SpaceToDepth", "mode"): ("DCR", "CRD"),
    ("GridSample", "mode"): _RESIZE_MODES,
    ("NegativeLogLikelihoodLoss", "reduction"): ("mean", "sum"),
    ("Pad", "mode"): ("constant", "reflect", "edge", "wrap"),
    ("Resize", "mode"): _RESIZE_MODES,
    ("RoiAlign", "coordinate_transformation_mode"): ("half_pixel", "output_half_pixel"),
    ("RoiAlign", "mode"): ("avg", "max"),
    ("SoftmaxCrossEntropyLoss", "reduction"): ("mean", "sum"),
    ("Upsample", "mode"): _RESIZE_MODES[:2],
}
_GRID_MODES_BEFORE_20 = ("nearest", "bilinear", "bicubic")
# What an older opset made of a node, in today's attributes.
OLDER_MEANINGS: dict[str, tuple[int, Mapping[str, Any]]] = {
    "Resize": (10, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
    "RoiAlign": (10, {"coordinate_transformation_mode": "output_half_pixel"}),
}
_TYPES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision", "output_datatype", "precision")
_MOST_PAIRED = 8  # single changes, for their pairs to be tried too
_HIGHEST_RANK_PERMUTED = 4  # 24 orders; with five axes they are 120


def settings_of(node: Node, opset: int) -> dict[str, tuple[int, Any]]:
    """Each attribute that the node has or could have: its type and its value, which is None if it has no default."""
    schema, found = schema_of(node.op, opset) if node.standard else None, {}
    for name, each in sorted(schema.attributes.items()) if schema else ():
        default = helper.get_attribute_value(each.default_value) if each.default_value.type else None
        found[name] = int(each.type), default.decode() if isinstance(default, bytes) else default
    return found | {item.name: (item.type, node.attributes[item.name]) for item in node.proto.attribute if item.type}


def other_values(site: Site) -> Iterator[dict[str, Any]]:
    """One attribute at a time. Floats are left out, since they are fitted."""
    for name, (kind, value) in settings_of(site.node, site.opset).items():
        if kind == onnx.AttributeProto.STRING:
            others: list[Any] = list(_words(site, name))
        elif kind == onnx.AttributeProto.INT and name not in _TYPES:
            others = other_numbers(name, value, _rank(site))
        elif kind == onnx.AttributeProto.INTS:
            others = other_lists(name, value, _rank(site))
        else:
            continue
        excluded = {"auto_pad": "pads", "pads": "auto_pad"}.get(name, "")
        unset = {excluded: None} if excluded in site.node.attributes else {}
        yield from ({name: other, **unset} for other in others if other != value)


def other_pairs(site: Site) -> Iterator[dict[str, Any]]:
    """Two at a time, as frameworks differ in how they interpolate; and two or all that are ignored."""
    node = site.node
    singles = [values for values in other_values(site) if not {"axes", "keep_aspect_ratio_policy"} & set(values)]
    if node.op in ("Resize", "GridSample") or len(singles) <= _MOST_PAIRED:
        yield from (one | other for one, other in itertools.combinations(singles, 2) if one.keys() != other.keys())
    schema = schema_of(node.op, site.opset) if node.standard else None
    optional = [name for name in node.attributes if schema and not getattr(schema.attributes.get(name), "required", 1)]
    optional = [name for name in optional if name not in _TYPES]
    if len(optional) > 1:
        yield from map(dict.fromkeys, dict.fromkeys([*itertools.combinations(optional, 2), tuple(optional)]))


def fitted_floats(node: Node, opset: int) -> dict[str, float]:
    """Each float attribute, with a value to start from."""
    settings = settings_of(node, opset).items()
    return {
        name: 1.0 if value is None else value for name, (kind, value) in settings if kind == onnx.AttributeProto.FLOAT
    }


def _rank(site: Site) -> int:
    return max(np.ndim(each) if isinstance(each, np.ndarray) else 0 for each in (site.operand(0), site.result))


def _words(site: Site, name: str) -> tuple[str, ...]:
    if (site.node.op, name) == ("GridSample", "mode") and site.opset < 20:
        return _GRID_MODES_BEFORE_20
    return _WORDS.get((site.node.op, name), _WORDS.get(name, ()))


def other_numbers(name: str, value: int | None, rank: int) -> list[int]:
    if name.endswith("axis"):  # counted from the same end as the node's own
        others = [axis - rank if value is not None and value < 0 else axis for axis in range(rank)]
        return [axis for axis in others if value is None or axis != value]
    if value is None:
        return [0, 1]
    if value in (0, 1) and name not in ("k", "sampling_ratio", "p"):
        return [1 - value]
    return list(dict.fromkeys(each for each in (value - 1, value + 1, 0, 1, 2) if each != value))


def other_lists(name: str, value: list[int] | None, rank: int) -> list[list[int]]:
    if name == "perm":
        orders = [*itertools.permutations(range(rank))][1:] if rank <= _HIGHEST_RANK_PERMUTED else []
        return [*([np.argsort(value).tolist()] if value else []), *map(list, orders)]
    if not value:
        return []
    if name == "axes":
        chosen = itertools.combinations(range(rank), len(value))
        return [[axis - rank if value[0] < 0 else axis for axis in axes] for axes in chosen]
    if name == "pads":
        return _other_pads(value)
    if name.endswith("directions"):
        return [[1 - each for each in value]]
    return [value[::-1], [0 if name == "output_padding" else 1] * len(value)]


def _other_pads(pads: list[int]) -> list[list[int]]:
    """Ends exchanged, another framework's order, none at all, or the window moved by one along one axis or all."""
    axes = len(pads) // 2
    before, after = pads[:axes], pads[axes:]
    found = [after + before, before[::-1] + after[::-1], pads[0::2] + pads[1::2], [0] * len(pads)]
    for moved, step in itertools.product([*([axis] for axis in range(axes)), range(axes)], (1, -1)):
        shifts = [step * (axis in moved) for axis in range(axes)]
        found.append([pad + shift for pad, shift in zip(pads, [*shifts, *(-each for each in shifts)], strict=False)])
    return [list(each) for each in dict.fromkeys(map(tuple, found)) if min(each) >= min(0, *pads)]
