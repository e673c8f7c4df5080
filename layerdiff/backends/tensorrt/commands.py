"""A `Build` as the flags of trtexec and of Polygraphy, which make the same engine without layerdiff."""

import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from layerdiff.backends.recipes import PolygraphyRecipe
from layerdiff.backends.tensorrt.library import RTX_SWITCH
from layerdiff.backends.tensorrt.plan import Plan, pinned, with_profile
from layerdiff.backends.tensorrt.release import TEN, Release
from layerdiff.core.build import BOUNDS, POOLS, TYPES, WORKSPACE, Build, by_name, one_each
from layerdiff.core.options import Options
from layerdiff.core.text import command, dims
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.model import Model
from layerdiff.graph.retype import inlined

_MIB = 2**20
_OLD_WORKSPACE = 1024  # MiB. Before 8.4 the default is 16, which leaves most kernels out; since then it is all there is


@dataclass
class Flags:
    """`lacking` names the settings that this tool, in this version, has no way to say."""

    words: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)

    def add(self, what: str, is_known: bool, *words: str) -> None:
        if is_known:
            self.words += words
        else:
            self.lacking.append(what)

    def add_pairs(self, flag: str, pairs: Mapping[str, str], release: Release) -> None:
        """For trtexec, which splits at each comma and then at the last colon. So a colon in a name needs no quotes.

        Before 8.4 they would stay in the name, and it would run on random inputs without a word.
        """
        entries = []
        for name, value in pairs.items():
            spelled = _spelled(name, release)
            if spelled is None:
                self.lacking.append(f'"{name}" in {flag}')
            else:
                entries.append(f"{spelled}:{value}")
        self.words += [f"{flag}={','.join(entries)}"] if entries else []


def _spelled(name: str, release: Release) -> str | None:
    """A comma or a quote cannot be escaped. From version 9 on, a wildcard can stand for them."""
    odd = [at for at, character in enumerate(name) if character in ",'"]
    if not odd:
        return name
    return f"{name[: odd[0]]}*{name[odd[-1] + 1 :]}" if release.is_at_least(9) and "*" not in name else None


def trtexec_flags(build: Build, release: Release) -> Flags:
    flags, is_old = Flags(), not release.is_at_least(8, 4)
    if is_old:
        workspace = math.ceil(build.pools.get(WORKSPACE, _OLD_WORKSPACE * _MIB) / _MIB)
        flags.words += ["--explicitBatch", f"--workspace={workspace}"]
    pools = {name: size for name, size in build.pools.items() if not is_old or name != WORKSPACE}
    if pools:
        sizes = ",".join(f"{name}:{size / _MIB:.12g}" for name, size in pools.items())
        flags.add("the memory pools", not is_old, f"--memPoolSize={sizes}")
    flags.words += [f"--{name}" for name in build.precisions]
    flags.words += ["--stronglyTyped"] if build.strongly_typed and release.flags else []
    flags.words += [] if build.tf32 else ["--noTF32"]
    flags.words += [f"--calib={build.calibration_cache}"] if build.calibration_cache else []
    if build.constraints:
        flags.add("the pinned layers", not is_old, f"--precisionConstraints={build.constraints}")
    if not is_old:
        flags.add_pairs("--layerPrecisions", build.layer_precisions, release)
        flags.add_pairs("--layerOutputTypes", {k: "+".join(x) for k, x in build.layer_output_types.items()}, release)
    for flag, types in (("--inputIOFormats", build.input_types), ("--outputIOFormats", build.output_types)):
        flags.words += [f"{flag}={','.join(f'{each}:chw' for each in types)}"] if types else []
    plugin_flag = "--staticPlugins" if release.is_at_least(8, 6) else "--plugins"
    flags.words += [f"{plugin_flag}={path}" for path in build.plugins]
    if build.sparse_weights:
        flags.add("sparsity", release.is_at_least(8), "--sparsity=enable")
    if (level := build.optimization_level) is not None:
        flags.add("the optimization level", release.is_at_least(8, 6), f"--builderOptimizationLevel={level}")
    flags.words += [] if build.dla_core is None else [f"--useDLACore={build.dla_core}"]
    flags.words += ["--allowGPUFallback"] if build.gpu_fallback else []
    for bound, shapes in build.shapes.items():
        flags.add_pairs(f"--{bound}Shapes", {name: dims(shape) for name, shape in shapes.items()}, release)
    return flags


def polygraphy_flags(build: Build, release: Release, model: Model) -> Flags:
    """Polygraphy has no wildcards, so it gets the names of the model's nodes."""
    flags = Flags(["--use-gpu"] if release.rtx else ["--tf32"] if build.tf32 else [])
    for name in build.precisions:
        flags.add(name.upper(), name != "int4", f"--{name}")
    flags.words += ["--strongly-typed"] if build.strongly_typed and release.flags else []
    flags.words += ["--calibration-cache", operand(build.calibration_cache)] if build.calibration_cache else []
    flags.words += ["--precision-constraints", build.constraints] if build.constraints else []
    _add_list(flags, "--layer-precisions", {name: TYPES[pin] for name, pin in _pins_by_node(build, model).items()})
    flags.lacking += ["the layers' output types"] if build.own_output_types else []
    inputs = [spec.name for spec in model.inputs if not spec.optional]
    types = dict(zip(inputs, one_each(build.input_types, len(inputs)), strict=False))
    types |= zip(model.outputs, one_each(build.output_types, len(model.outputs)), strict=False)
    _add_list(flags, "--tensor-dtypes", {name: TYPES[each] for name, each in types.items()})
    _add_list(flags, "--pool-limit", {POOLS[name].lower(): str(size) for name, size in build.pools.items()})
    flags.words += _plugin_flags(build)
    flags.words += ["--sparse-weights"] if build.sparse_weights else []
    if build.optimization_level is not None:
        flags.words += ["--builder-optimization-level", str(build.optimization_level)]
    if build.dla_core is not None:
        flags.words += ["--use-dla", *(["--allow-gpu-fallback"] if build.gpu_fallback else [])]
        flags.lacking += [f"DLA core {build.dla_core}"] if build.dla_core else []
    for bound in filter(build.shapes.__contains__, BOUNDS):
        shapes = {glob.escape(name): f"[{','.join(map(str, each))}]" for name, each in build.shapes[bound].items()}
        _add_list(flags, f"--trt-{bound}-shapes", shapes)
    return flags


def _add_list(flags: Flags, flag: str, pairs: Mapping[str, str]) -> None:
    """A name that starts with a dash would be read as a flag."""
    entries = [f"{name}:{value}" for name, value in pairs.items() if not name.startswith("-")]
    flags.words += [flag, *entries] if entries else []
    flags.lacking += [f'"{name}" in {flag}' for name in pairs if name.startswith("-")]


def _pins_by_node(build: Build, model: Model) -> dict[str, str]:
    if not any("*" in name for name in build.layer_precisions):
        return dict(build.layer_precisions)
    graphs = AllGraphs(inlined(model))
    nodes = [name for name, node in graphs.convertible(Precision.FP16).items() if not graphs.is_static(node)]
    return {name: pin for name, pin in by_name(build.layer_precisions, nodes).items() if "*" not in name}


def _plugin_flags(build: Build) -> list[str]:
    return ["--plugins", *map(operand, build.plugins)] if build.plugins else []


def operand(path: str) -> str:
    """So that no program takes it for a flag."""
    return f"./{path}" if path.startswith("-") else path


def polygraphy_recipe(
    path: str, model: Model, build: Build, release: Release, building: Sequence[str] = (), running: Sequence[str] = ()
) -> PolygraphyRecipe:
    """`building` and `running` are further flags, for the model in this file."""
    building = [*polygraphy_flags(build, release, model).words, *building]
    environment = {} if build.tf32 else {"NVIDIA_TF32_OVERRIDE": "0"}
    if not release.rtx:
        return PolygraphyRecipe([["run", operand(path), "--trt", *building, *running]], environment)
    engine = operand(str(PurePath(path).with_suffix(".layerdiff.engine")))  # only `convert` builds for the GPU at hand
    steps = [
        ["convert", operand(path), *building, "-o", engine],
        ["run", engine, "--trt", *_plugin_flags(build), *running],
    ]
    return PolygraphyRecipe(steps, {RTX_SWITCH: "1", **environment}, leaves=engine)


def pinning_commands(
    model: Model, samples: Store, options: Options, precision: Precision, kept: Sequence[str], *, tf32: bool
) -> dict[str, str]:
    """By tool: for the FP32 model in a version that still has builder flags. None where those would not do."""
    plan = Plan(TEN, options, precision)
    if not plan.takes_flags(model):
        return {}
    build = pinned(replace(plan.build_of(model), tf32=tf32 and plan.tf32), model, kept)
    return commands_by_tool(model.label, model, with_profile(build, model, samples), TEN)


def commands_by_tool(path: str, model: Model, build: Build, release: Release) -> dict[str, str]:
    return {
        "trtexec": command("trtexec", f"--onnx={path}", *trtexec_flags(build, release).words),
        "polygraphy": polygraphy_recipe(path, model, build, release).command,
    }
