"""Command lines that make Polygraphy alone build and run a model in TensorRT, as layerdiff would."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from layerdiff.core.text import command


@dataclass
class Recipe:
    environment: dict[str, str]
    steps: list[list[str]]  # Polygraphy's arguments

    @property
    def lines(self) -> list[str]:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return [command(*settings, "polygraphy", *step) for step in self.steps]


def tensorrt_recipe(
    model: str,
    precision: str | None,
    building: Sequence[str],
    running: Sequence[str],
    *,
    rtx: bool,
    typed: bool = False,
) -> Recipe:
    """`typed` says that the model's own types set the precision, and no flag."""
    environment = {"NVIDIA_TF32_OVERRIDE": "0"} if precision == "fp32" else {}
    if rtx:  # only `convert` can build for the GPU at hand
        engine = str(PurePath(model).with_suffix(".layerdiff.engine"))
        steps = [["convert", model, "--use-gpu", *building, "-o", engine], ["run", engine, "--trt", *running]]
        return Recipe({"POLYGRAPHY_USE_TENSORRT_RTX": "1", **environment}, steps)
    flags = ["--trt"] + ["--tf32"] * (precision != "fp32")
    if precision not in (None, "fp32", "tf32"):
        flags.append("--strongly-typed" if typed else f"--{precision}")
    return Recipe(environment, [["run", model, *flags, *building, *running]])
