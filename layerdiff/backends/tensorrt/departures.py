"""Where the engine that is built here is not the one that --like-trtexec describes."""

from collections.abc import Iterator, Sequence

from layerdiff.backends.capabilities import Departure, Obstacle
from layerdiff.backends.tensorrt.plan import Plan, codes_in
from layerdiff.core.build import Build, matches, one_each
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.float_types import format_of
from layerdiff.graph.model import Model
from layerdiff.graph.retype import inlined


def departures_of(plan: Plan, model: Model) -> list[Departure]:
    """`model` is the user's, before any conversion."""
    command = plan.options.trtexec
    if command is None:
        return []
    asked, built = command.build, plan.build_of(model)
    if plan.follows_command:
        found = [*_in_precisions(plan, model, asked, built), *_in_pins(plan, model, asked)]
    else:
        flags = [*(f"--{name}" for name in asked.precisions), *_given(stronglyTyped=asked.strongly_typed)]
        found = [Departure(Obstacle.REPLACED, [*flags, *_pin_flags(asked), *_type_flags(model, asked)])]
    if asked.dla_core is not None and built.dla_core is None:
        found.append(Departure(Obstacle.LACKING, ["--useDLACore"], str(plan.release), changes_numbers=True))
    if command.prunes_weights:
        found.append(Departure(Obstacle.PRUNING, ["--sparsity=force"], changes_numbers=True))
    found.append(Departure(Obstacle.UNREAD, command.unread))
    return [each for each in found if each.flags]


def _in_precisions(plan: Plan, model: Model, asked: Build, built: Build) -> Iterator[Departure]:
    release, conversion = str(plan.release), plan.conversion(model)
    if conversion:
        yield Departure(Obstacle.CONVERTED, [f"--{conversion}"], release, plan.pinned_to_fp32(model))
    if Precision.INT8 in asked.precisions and not codes_in(model) and not built.calibration_cache:
        if asked.calibration_cache:
            yield Departure(Obstacle.LACKING, ["--int8", "--calib"], release, changes_numbers=True)
        else:
            yield Departure(Obstacle.NO_SCALES, ["--int8"], changes_numbers=True)
    lacking = [f"--{name}" for name in asked.precisions if name in SIXTEEN_BIT and name not in plan.formats]
    lacking += _given(stronglyTyped=asked.strongly_typed and not built.strongly_typed)
    if not plan.takes_flags(model):
        are_kept = conversion and {*asked.layer_precisions.values()} <= {Precision.FP32, conversion}
        lacking += _given(layerPrecisions=asked.constraints and asked.layer_precisions and not are_kept)
        are_implied = are_kept and not asked.own_output_types
        lacking += _given(layerOutputTypes=asked.constraints and asked.layer_output_types and not are_implied)
        lacking += _type_flags(model, asked)
    yield Departure(Obstacle.LACKING, lacking, release)


def _in_pins(plan: Plan, model: Model, asked: Build) -> Iterator[Departure]:
    """trtexec passes over these as well, and says little or nothing."""
    pins = dict.fromkeys([*asked.layer_precisions, *asked.layer_output_types])
    if not pins or not asked.constraints:
        yield Departure(Obstacle.UNCONSTRAINED, _pin_flags(asked))
        return
    nodes, understood = [node.name for node in AllGraphs(inlined(model)).nodes], plan.understood(pins)
    if idle := [pin for pin in pins if pin not in understood or not any(matches(pin, name) for name in nodes)]:
        yield Departure(Obstacle.NO_SUCH_NODE, _pin_flags(asked), names=idle)


def _pin_flags(asked: Build) -> list[str]:
    return _given(layerPrecisions=asked.layer_precisions, layerOutputTypes=asked.layer_output_types)


def _type_flags(model: Model, asked: Build) -> list[str]:
    """Those that would give an input or an output another float type than the model does."""

    def differ(tensors: Sequence[str], types: Sequence[str]) -> bool:
        pairs = zip(tensors, one_each(types, len(tensors)), strict=False)
        return any(format_of(model, name) not in (None, wanted) for name, wanted in pairs)

    inputs = [spec.name for spec in model.inputs if not spec.optional]
    return _given(
        inputIOFormats=differ(inputs, asked.input_types), outputIOFormats=differ(model.outputs, asked.output_types)
    )


def _given(**values: object) -> list[str]:
    return [f"--{name}" for name, value in values.items() if value]
