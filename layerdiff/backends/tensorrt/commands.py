"""Command lines that build and run a model in TensorRT without layerdiff."""

from collections.abc import Sequence
from pathlib import PurePath

from layerdiff.backends.recipes import PolygraphyRecipe
from layerdiff.backends.tensorrt.library import RTX_SWITCH
from layerdiff.core.text import command
from layerdiff.core.vocabulary import Precision
from layerdiff.graph.model import Model


def polygraphy_recipe(
    model: str,
    precision: Precision | None,
    building: Sequence[str],
    running: Sequence[str],
    *,
    rtx: bool,
    typed: bool = False,
) -> PolygraphyRecipe:
    """`typed` says that the model's own types set the precision, and no flag."""
    environment = {"NVIDIA_TF32_OVERRIDE": "0"} if precision is Precision.FP32 else {}
    if rtx:  # only `convert` can build for the GPU at hand
        engine = str(PurePath(model).with_suffix(".layerdiff.engine"))
        steps = [["convert", model, "--use-gpu", *building, "-o", engine], ["run", engine, "--trt", *running]]
        return PolygraphyRecipe(steps, {RTX_SWITCH: "1", **environment}, leaves=engine)
    flags = ["--trt"] if precision is Precision.FP32 else ["--trt", "--tf32"]
    if precision not in (None, Precision.FP32, Precision.TF32):
        flags.append("--strongly-typed" if typed else f"--{precision}")
    return PolygraphyRecipe([["run", model, *flags, *building, *running]], environment)


def pinning_commands(model: Model, precision: Precision, kept: Sequence[str]) -> dict[str, str]:
    """By tool: for the FP32 model in a TensorRT that still has builder flags. Its layers have the nodes' names."""
    trtexec, polygraphy = [f"--{precision}"], [f"--{precision}"]
    if kept:
        nodes = sorted((model.by_name[name] for name in kept if name in model.by_name), key=lambda node: node.index)
        pinned = ",".join(f"{node.name}:fp32" for node in nodes)
        trtexec += ["--precisionConstraints=obey", f"--layerPrecisions={pinned}", f"--layerOutputTypes={pinned}"]
        polygraphy += ["--precision-constraints", "obey", "--layer-precisions"]
        polygraphy += [f"{node.name}:float32" for node in nodes]
    return {
        "trtexec": command("trtexec", f"--onnx={model.label}", *trtexec),
        "polygraphy": command("polygraphy", "run", model.label, "--trt", *polygraphy),
    }
