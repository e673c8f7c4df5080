"""Places that are sound on most inputs and fail on a few: an epsilon that a format loses, and a rounded length."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.repeats import multiplies
from layerdiff.graph.sizes import computed_sizes
from layerdiff.numerics.formats import Format, Mode, is_unquantized_float, round_to

_LARGEST_EPSILON = 1e-3  # that is in use, in Keras's norms. A larger term is a bias, and the sum is rarely just that
_LONGEST = 8  # nodes from a guard to what it protects: a root, a reciprocal, and Casts and Reshapes between
_BOUNDS = ("Max", "Min", "Clip", "Where")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_SUMS_OF_SQUARES = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "Sqrt", "Cast")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Log": np.log,
    "Atanh": np.arctanh,
}


@dataclass(frozen=True)
class Guard:
    """At `node`, a constant keeps a division or a logarithm finite. It does so only while `nodes` have FP32."""

    node: Node
    value: float
    nodes: Sequence[Node]


def dead_guards(graphs: AllGraphs, fmt: Format) -> list[Guard]:
    """Each constant is followed through the arithmetic below it, as on zeros: exactly, and in the format."""
    follower = _Follower(graphs, fmt)
    with np.errstate(all="ignore"):
        return [guard for node in graphs.nodes if not graphs.is_static(node) for guard in follower.dead_at(node)]


class _Follower:
    def __init__(self, graphs: AllGraphs, fmt: Format) -> None:
        self.graphs, self.format = graphs, fmt

    def dead_at(self, node: Node) -> Iterator[Guard]:
        if node.op not in ("Add", "Sum", *_BOUNDS, *_COMPARISONS):
            return
        for value in filter(None, map(self._scalar, node.inputs)):
            narrow = self._stored(value)
            if node.op in _COMPARISONS:
                below = [] if narrow else [node]
            elif node.op in _BOUNDS or abs(value) <= _LARGEST_EPSILON:
                below = self._to_failures(node.writes[0], value, narrow, _LONGEST)
            else:
                continue
            if below:
                # What an epsilon that vanishes is added to matters down to that size, and would vanish too.
                above = [] if narrow else self._squares_behind(node)
                yield Guard(node, value, [*above, node, *below])

    def _scalar(self, name: str) -> float | None:
        if name not in self.graphs.static or math.prod(self.graphs.stored_shape(name) or ()) != 1:
            return None
        value = self.graphs.value(name)
        return float(value.item()) if value is not None and value.size == 1 and is_unquantized_float(value) else None

    def _stored(self, value: float) -> float:
        return float(round_to(np.array(value), self.format, Mode.CLAMP))

    def _result(self, node: Node, name: str, value: float, constant: Callable[[float], float] = float) -> float | None:
        """If that tensor holds this value; None if it depends on the data. A dividend is taken to be 1."""
        if node.has(Trait.CARRIES_INDICES):
            return value if node.inputs[0] == name else None
        if node.op not in _FUNCTIONS:
            return None
        operands = []
        for position, each in enumerate(node.inputs):
            if each == name:
                operands.append(value)
            elif (scalar := self._scalar(each)) is not None:
                operands.append(constant(scalar))
            elif node.op == "Div" and position == 0:
                operands.append(1.0)
            else:
                return None
        return float(_FUNCTIONS[node.op](*operands))

    def _to_failures(self, name: str, exact: float, narrow: float, steps: int) -> list[Node]:
        """The nodes on the ways from this tensor to a result that is finite only in FP32."""
        found = []
        for reader in self.graphs.readers.get(name, ()) if steps else ():
            right, ours = self._result(reader, name, exact), self._result(reader, name, narrow, self._stored)
            if right is None or ours is None or not math.isfinite(np.float32(right)):
                continue
            if not math.isfinite(ours := float(round_to(np.array(ours), self.format))):
                found += [reader, *self._while_too_large(reader.writes[0], right, steps - 1)]
            elif below := self._to_failures(reader.writes[0], right, ours, steps - 1):
                found += [reader, *below]
        return found

    def _while_too_large(self, name: str, value: float | None, steps: int) -> list[Node]:
        if value is None or abs(value) <= self.format.largest or not steps:
            return []
        found = []
        for reader in (each for each in self.graphs.readers.get(name, ()) if not multiplies(each)):
            found += [reader, *self._while_too_large(reader.writes[0], self._result(reader, name, value), steps - 1)]
        return found

    def _squares_behind(self, node: Node) -> list[Node]:
        found = []
        for name in (each for each in node.inputs if each not in self.graphs.static):
            for writer in self.graphs.writers.get(name, ()):
                if writer.op in _SUMS_OF_SQUARES:
                    found += [*self._squares_behind(writer), writer]
                elif writer.op == "Pow" or (writer.op == "Mul" and len(writer.reads) == 1):
                    found.append(writer)
        return found


def behind_lengths(model: Model) -> dict[Node, list[Node]]:
    """Each node that rounds the data to a length, with all that the length is computed by.

    The least error there makes a tensor one longer on some input. A count of what a ranking picked is left out.
    """
    found: dict[Node, list[Node]] = {}
    for name in computed_sizes(model):
        if (rounding := _last_rounding(model, name)) is not None:
            found.setdefault(rounding, []).extend(model.behind([name], model.static.__contains__))
    return found


def _last_rounding(model: Model, size: str) -> Node | None:
    """A Cast is named only where nothing has rounded its operand before."""

    def ends(name: str) -> bool:
        writer = model.producer.get(name)
        return name in model.static or bool(
            writer and (writer.has(Trait.RANKS, Trait.REORDERS) or writer.op == "NonZero")
        )

    roundings = [node for node in model.behind([size], ends) if _rounds_to_whole(model, node)]
    return max(roundings, key=lambda node: (node.op != "Cast", node.index), default=None)


def _rounds_to_whole(model: Model, node: Node) -> bool:
    if node.op != "Cast":
        return node.op in ("Ceil", "Floor", "Round")
    before, after = (model.specs[name].dtype for name in (node.inputs[0], node.outputs[0]))
    return before is not None and after is not None and before.kind == "f" and after.kind in "iu"
