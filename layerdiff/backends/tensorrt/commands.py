"""Command lines that build and run a model in TensorRT without layerdiff."""

from collections.abc import Sequence
from pathlib import PurePath

from layerdiff.backends.recipes import PolygraphyRecipe
from layerdiff.backends.tensorrt.library import RTX_SWITCH
from layerdiff.core.text import command
from layerdiff.core.vocabulary import Precision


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


def pinning_commands(model: str, precision: Precision, kept: Sequence[str], *, tf32: bool) -> dict[str, str]:
    """By tool: for the FP32 model in a TensorRT that still has builder flags. Its layers have the nodes' names."""
    trtexec, polygraphy = [f"--{precision}"], [f"--{precision}"]
    if not tf32:  # Polygraphy leaves it off anyway
        trtexec.append("--noTF32")
    if kept:
        pinned = ",".join(f"{name}:fp32" for name in kept)
        trtexec += ["--precisionConstraints=obey", f"--layerPrecisions={pinned}", f"--layerOutputTypes={pinned}"]
        polygraphy += ["--precision-constraints", "obey", "--layer-precisions"]
        polygraphy += [f"{name}:float32" for name in kept]
    return {
        "trtexec": command("trtexec", f"--onnx={model}", *trtexec),
        "polygraphy": command("polygraphy", "run", model, "--trt", *polygraphy),
    }
