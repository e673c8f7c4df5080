"""The change that reproduces a wrong result: in a few words, as a sentence, and what follows from it."""

from typing import Any

from layerdiff.core.text import count, figure, listing, plural
from layerdiff.graph.model import Node
from layerdiff.judge.as_if import changes
from layerdiff.judge.as_if.changes import Change
from layerdiff.judge.as_if.search import AsIf
from layerdiff.numerics.formats import is_float
from layerdiff.numerics.ops.base import Convention
from layerdiff.wording.say import say

_CONVENTIONS = {
    Convention.POOL_COUNTS_OVERHANG: "a last window's overhang counted as padding",
    Convention.WINDOW_BESIDE_THE_QUERY: "a local window of one more key",
    Convention.ROI_MAX_OF_SAMPLES: "the largest interpolated sample",
}


@say.register
def _as_if(found: AsIf) -> str:
    change = found.change
    if found.among_several and isinstance(change, changes.OtherOperator):
        return f"{_operator(change)} in place of {change.node}"
    return words(change) + (f" in {change.node}" if found.among_several else "")


def sentence(result: str, found: AsIf) -> str:
    """`result` says whose is reproduced."""
    when = "" if found.iteration is None else f", from iteration {found.iteration} on"
    closely = f"to {figure(found.left)}" if found.left else "exactly"
    return f"One change reproduces {result} {closely}: {say(found)}{when}."


def _operator(change: changes.OtherOperator) -> str:
    return f"{change.op} with {_settings(change.values)}" if change.values else change.op


def _settings(values: Any) -> str:
    given = [f"{name}={_value(value)}" for name, value in values.items() if value is not None]
    return listing(given) if given else f"{listing(values)} ignored"


def _value(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _operand(node: Node, position: int | None) -> str:
    return "the result" if position is None else f'"{node.inputs[position]}"'


def words(change: Change) -> str:
    """As the JSON's `as_if` has it."""
    node = change.node
    match change:
        case changes.OtherConvention(convention=convention):
            return _CONVENTIONS[convention]
        case changes.OtherAttributes(values=values, opset=opset):
            return _settings(values) + (f" (opset {opset}'s meaning)" if opset else "")
        case changes.OtherOperator():
            return f"{_operator(change)} in place of {node.op}"
        case changes.OtherSoftmax(flattens=True, axis=axis):
            return f"the meaning before opset 13: all axes from {axis} on taken as one"
        case changes.OtherSoftmax(axis=axis):
            return f"the meaning since opset 13: axis {axis} alone"
        case changes.NewerResize(values=values):
            return f"{_settings(values)} (the meaning since opset 11)"
        case changes.OtherRounding(op=op):
            return "halves rounded away from zero" if node.op == "Round" else f"{op} in place of truncation"
        case changes.OtherOrder(order=order):
            moved = [_operand(node, at) for at, position in enumerate(order) if at != position]
            return (
                f"the operands {listing(moved)} swapped"
                if len(moved) == 2
                else f"the operands in the order {list(order)}"
            )
        case changes.OtherParameter(role=role, value=value):
            return f"{role}={_value(float(value.item())) if is_float(value) else value.tolist()}"
        case changes.OtherTensor(tensor=tensor, writer=writer):
            return (
                f'its input "{tensor}" unchanged' if tensor in node.inputs or not writer else f"the result of {writer}"
            )
        case changes.OfOneTensor(position=position):
            return f"{_operand(node, position)} {_done_to_it(change)}"
        case changes.RepeatedIndices():
            return "another update than the last kept at repeated indices"
        case changes.UndefinedCast(low=low, high=high, saturates=True):
            return f"values out of range saturated at {low} and {high}"
        case changes.UndefinedCast(low=low, high=high):
            return f"results of its own for values outside {low} to {high}"
        case changes.OtherBranch(taken=taken):
            return f"the other branch ({taken}) taken"
        case changes.OtherTripCount(trips=trips, right=right):
            return f"{count(trips, 'iteration')} in place of {right}"
    return "a result of zeros"


def _done_to_it(change: changes.OfOneTensor) -> str:
    match change:
        case changes.Scaled(factor=0.0):
            return "left out"
        case changes.Scaled(factor=factor):
            return f"scaled by {_value(factor)}"
        case changes.Offset(offset=offset):
            return f"offset by {_value(offset)}"
        case changes.Transposed(order=order, undone=undone):
            return (
                f"transposed ({'read as if it had' if undone else 'stored with'} its axes in the order {list(order)})"
            )
        case changes.Reversed(axes=axes):
            return f"reversed along {'axis' if len(axes) == 1 else 'axes'} {listing(map(str, axes))}"
    assert isinstance(change, changes.PartLeftOut)
    span = str(change.start) if change.stop - change.start == 1 else f"{change.start} to {change.stop - 1}"
    if change.position is None:
        return f"zero at index {span} of axis {change.axis}"
    return f"with {plural('term', change.stop - change.start)} {span} of axis {change.axis} left out"


def advice(change: Change) -> str:
    """For a runtime that computes the node so."""
    match change:
        case changes.OtherSoftmax():
            return f"Transpose so that {change.node.op} works on the last axis, where every opset means the same."
        case changes.RepeatedIndices():
            return "ONNX does not say which update wins, and on a GPU they race. Make the indices unique."
        case changes.Transposed(position=position) | changes.Reversed(position=position):
            return f"Check the layout in which {_operand(change.node, position)} is stored, converted or handed over."
        case changes.Scaled(position=position) | changes.Offset(position=position):
            return f"Check what a converter or a fusion made of {_operand(change.node, position)}."
    return f"{_way_around(change)}, or try another version of the runtime."


def _way_around(change: Change) -> str:
    op = change.node.op
    match change:
        case changes.OtherAttributes(opset=opset) if opset:
            return f"The runtime gives {op} its older meaning. Export a form that means the same in both"
        case changes.OtherAttributes(values=values):
            return f"The runtime does not honour this {listing(values)}. Write the {op} so that it needs no such value"
        case changes.OtherParameter(role=role):
            return f"The runtime does not honour this {role}. Write the {op} so that it needs no such value"
        case changes.OtherOperator(op=other):
            return f"The runtime, or a tool before it, took {op} for {other}. Spell it out in other operators"
        case changes.OtherOrder():
            return "The runtime, or a tool before it, mixed the operands up. Write the node in another way"
        case changes.OtherTensor(tensor=tensor) if tensor in change.node.inputs:
            return "The node was dropped as if it did nothing. Write it with other operators"
        case changes.OtherBranch() | changes.OtherTripCount():
            return (
                f"Check what the {op}'s condition or count is computed from. Export the case that you need without it"
            )
        case changes.NewerResize():
            return "The runtime gives it the newer meaning. Export with opset 11 or later"
        case changes.OtherRounding():
            return "Round explicitly before this node, with Floor and the like"
        case changes.PartLeftOut():
            return "A kernel seems to skip part of that axis. Pad it to a multiple of 64"
    return "A buffer is probably reused, or never written. Put an Identity or an output there"
