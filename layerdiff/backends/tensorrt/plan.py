"""What to build, for one model in one version: from --precision and the model's types, or from a trtexec command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from layerdiff.backends.tensorrt.corners import profile_of, sizes_in
from layerdiff.backends.tensorrt.release import Release
from layerdiff.core.build import BOUNDS, PRECISION_FLAGS, WORKSPACE, Build, Value, by_name, entry_for
from layerdiff.core.errors import BackendError
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.store import Store
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.float_types import format_of, narrow_formats
from layerdiff.graph.model import Model, graphs
from layerdiff.graph.retype import inlined, retype
from layerdiff.graph.sizes import shape_inputs

_INTEGERS = "int8"
# By a part of the codes' type name, in order: the flag that a weakly typed build needs for them.
_CODES = (("float8", "fp8"), ("float4", "fp4"), ("int4", "int4"), ("", _INTEGERS))


@dataclass(frozen=True)
class Plan:
    """What the user asked of one version. `precision` and `converted_to` are as in a runtime's `Settings`.

    A model goes through `converted` first, and the result of that through `build_of`.
    """

    release: Release
    options: Options
    precision: Precision | None
    converted_to: Precision | None = None

    @cached_property
    def _asked(self) -> Build:
        """The command, with what other options say in its place."""
        options, command = self.options, self.options.trtexec.build if self.options.trtexec else Build()
        return replace(
            command,
            tf32=uses_tf32(options, self.precision),
            shapes={bound: shapes for bound, shapes in options.profile.items() if shapes},
            pools={**command.pools, WORKSPACE: options.workspace} if options.workspace else command.pools,
            plugins=list(options.plugins),
            calibration_cache=options.calibration_cache,
        )

    @property
    def follows_command(self) -> bool:
        """In its arithmetic. Another --precision takes the place of that, and so does the choice of `fix`."""
        command = self.options.trtexec
        return command is not None and command.precision is self.precision and not self.converted_to

    @property
    def tf32(self) -> bool:
        return self._asked.tf32

    @property
    def _named(self) -> Sequence[str]:
        """The formats besides FP32 that the builder is to choose from."""
        if self.follows_command:
            return self._asked.precisions
        return [name for name in PRECISION_FLAGS if name == self.precision]

    @property
    def formats(self) -> frozenset[Precision]:
        """The coarse ones that a node may compute in, whatever its types say."""
        names = [name for name in self._named if name in self.release.flags and name in SIXTEEN_BIT]
        names += [Precision.TF32] if self.tf32 else []
        names += [self._low] if self._low else []
        names += [_INTEGERS] if self._calibrates else []
        names += self.pins.values() if self.release.flags else []
        return frozenset(Precision(name) for name in names if name in (*SIXTEEN_BIT, Precision.TF32, _INTEGERS))

    @property
    def is_weakly_typed(self) -> bool:
        """Whether the builder may choose a 16-bit format, which it does otherwise for a tensor that is returned."""
        return not self.release.types_strongly or not self.release.flags.isdisjoint({*self._named} & {*SIXTEEN_BIT})

    @property
    def _low(self) -> Precision | None:
        return next((each for each in (Precision.FP16, Precision.BF16) if each in self._named), None)

    @property
    def _calibrates(self) -> bool:
        return _INTEGERS in self._named and _INTEGERS in self.release.flags and bool(self._asked.calibration_cache)

    @property
    def pins(self) -> Mapping[str, str]:
        asked = self._asked
        return asked.layer_precisions if self.follows_command and asked.constraints and not asked.strongly_typed else {}

    def takes_flags(self, model: Model) -> bool:
        """Whether builder flags set this model's precision. Else its own types do."""
        release = self.release
        if self.follows_command:
            return bool(release.flags) and not self._asked.strongly_typed
        if not release.flags or (release.types_strongly and codes_in(model) - {_INTEGERS}):
            return False  # Polygraphy has no flag for four bits, and NVIDIA asks for strong types with FP8 too
        return bool(self._named) or not narrow_formats(model)

    def lets_builder_choose(self, model: Model) -> bool:
        """Whether a node that is typed FP32 may be given a 16-bit format."""
        return self.takes_flags(model) and any(name in SIXTEEN_BIT for name in self.build_of(model).precisions)

    def lacks(self, model: Model) -> Precision | None:
        """The precision that was asked for, if this version has no way to it."""
        keeps_bf16 = Precision.BF16 in narrow_formats(model) and self.conversion(model) is not Precision.FP32
        if (self._low is Precision.BF16 or keeps_bf16) and not self.release.types_strongly:
            return Precision.BF16
        if self.precision is Precision.INT8 and not self.release.flags and not codes_in(model):
            return Precision.INT8
        return None

    def conversion(self, model: Model) -> Precision | None:
        """The format that the model's types have to be given, where no builder flag does that."""
        if self.converted_to or (self._low and self.takes_flags(model)):
            return None
        if not self.follows_command and self.precision in (Precision.FP32, Precision.TF32) and narrow_formats(model):
            return Precision.FP32
        return self._low

    def converted(self, model: Model, folder: Path) -> Model:
        if self.lacks(model) is Precision.BF16:
            raise BackendError(f"{self.release} has no BF16. Upgrade it, or use --candidate emulate.")
        if self.lacks(model) and not self.follows_command:
            raise BackendError(f"{self.release} takes no calibration cache. Give a model with Q/DQ nodes.")
        precision = self.conversion(model)
        return retype(model, precision, folder, self.pinned_to_fp32(model)) if precision else model

    def pinned_to_fp32(self, model: Model) -> list[str]:
        names = AllGraphs(inlined(model)).formats if self.pins else ()
        return [name for name in names if entry_for(self.pins, name) == Precision.FP32]

    def build_of(self, model: Model, *, is_part: bool = False) -> Build:
        """`is_part` says that the model is cut from the user's, whose inputs and outputs it then has not."""
        asked = self._asked
        if is_part:
            asked = replace(asked, shapes={}, input_types=(), output_types=())
        if self.release.rtx:
            pools = {name: size for name, size in asked.pools.items() if name == WORKSPACE}
            asked = replace(asked, dla_core=None, gpu_fallback=False, pools=pools)
        if self.follows_command and self.takes_flags(model):
            return self._as_commanded(model, asked)
        plain = replace(asked, strongly_typed=False, precisions=(), calibration_cache=None, constraints=None)
        plain = replace(plain, layer_precisions={}, layer_output_types={}, input_types=(), output_types=())
        if self.takes_flags(model):
            return self._with_flags(model, plain, self._named)
        if self.release.types_strongly:
            return replace(plain, strongly_typed=True)
        return pinned(self._with_flags(model, plain, ()), model, _nodes_in_fp32(model))

    def _with_flags(self, model: Model, build: Build, named: Sequence[str]) -> Build:
        """Types and quantizers in the graph need their flags too."""
        codes = codes_in(model)
        wanted = {*named, *narrow_formats(model), *codes} & self.release.flags
        cache = self._asked.calibration_cache if self._calibrates and not codes else None
        return replace(build, precisions=[name for name in PRECISION_FLAGS if name in wanted], calibration_cache=cache)

    def _as_commanded(self, model: Model, asked: Build) -> Build:
        quantized = bool(codes_in(model))
        usable = self.release.flags if quantized or self._calibrates else self.release.flags - {_INTEGERS}
        return replace(
            asked,
            precisions=[name for name in asked.precisions if name in usable],
            calibration_cache=asked.calibration_cache if self._calibrates and not quantized else None,
            layer_precisions=self.understood(self.pins),
            layer_output_types=self.understood(asked.layer_output_types if asked.constraints else {}),
        )

    def understood(self, pins: Mapping[str, Value]) -> dict[str, Value]:
        """Before version 9, a `*` is a wildcard only by itself."""
        knows_wildcards = self.release.is_at_least(9)
        return {name: pin for name, pin in pins.items() if knows_wildcards or name == "*" or "*" not in name}


def uses_tf32(options: Options, precision: Precision | None) -> bool:
    """It is on by default. It is known before the version is, since the worker has to start with it."""
    if precision in (Precision.FP32, Precision.TF32):
        return precision is Precision.TF32
    return options.trtexec is None or options.trtexec.build.tf32


def pinned(build: Build, model: Model, nodes: Sequence[str]) -> Build:
    """With these nodes held in FP32. One that gives no floats, such as a comparison, keeps the type of its result."""
    models = AllGraphs(inlined(model)).models
    floats = {x.name for each in models for x in each.nodes if all(format_of(each, name) for name in x.writes)}
    return replace(
        build,
        constraints="obey" if nodes else None,
        layer_precisions=dict.fromkeys(nodes, Precision.FP32.value),
        layer_output_types={name: [Precision.FP32.value] for name in nodes if name in floats},
    )


def with_profile(build: Build, model: Model, samples: Store) -> Build:
    """For a command: the shapes of the inputs that need any, as our own build finds them for these samples."""
    by_value = shape_inputs(model)
    seen = {name: sizes_in(samples, name, by_value=name in by_value) for name in samples.names}
    given = {bound: by_name(shapes, seen) for bound, shapes in build.shapes.items()}
    profile = profile_of(seen, given)
    open_shapes = [spec.name for spec in model.inputs if not all(isinstance(x, int) for x in spec.shape or [None])]
    names = [name for name in profile if name in by_value or (name in open_shapes and profile[name][0])]
    shapes = {bound: {name: profile[name][at] for name in names} for at, bound in enumerate(BOUNDS)}
    return replace(build, shapes=shapes if names else {})


def codes_in(model: Model) -> set[str]:
    """The builder flags of the types that it quantizes to."""
    if not any(node.op_type == "DequantizeLinear" for graph in graphs(model.proto.graph) for node in graph.node):
        return set()
    readers = [(each, x) for each in AllGraphs(model).models for x in each.nodes if x.op == "DequantizeLinear"]
    types = {str(each.specs[node.inputs[0]].dtype) for each, node in readers}
    return {next(flag for part, flag in _CODES if part in name) for name in types}


def _nodes_in_fp32(model: Model) -> list[str]:
    """Those that a weakly typed builder would be free to narrow. A pin on a quantized product would undo its INT8."""
    every = AllGraphs(inlined(model))
    dequantized = {name for node in every.nodes if node.op == "DequantizeLinear" for name in node.writes}
    return [
        name
        for name, node in every.convertible(Precision.FP16).items()
        if every.formats[name] is Precision.FP32
        and not every.is_static(node)
        and node.op != "Cast"
        and dequantized.isdisjoint(node.reads)
    ]
