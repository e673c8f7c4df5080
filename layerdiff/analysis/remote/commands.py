"""What to type on the device, and afterwards here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from layerdiff.core.options import Shapes
from layerdiff.core.text import command, dims


@dataclass
class Kit:
    """The files that travel. On the device they lie in one folder, so only their names count."""

    model: str
    marked: Path
    folder: Path
    raw: Mapping[str, str]  # input to file, of the first sample
    narrowed: Mapping[str, str]  # the same with int64 as int32
    first: Shapes  # of the inputs whose shapes are open
    least: Shapes
    most: Shapes
    precision: str | None

    def _each(self) -> list[tuple[str, str]]:
        return [(_operand(self.marked.name), "marked.json"), (_operand(Path(self.model).name), "plain.json")]

    def trtexec(self, old: bool) -> list[str]:
        def named(name: str) -> str:  # trtexec splits at a colon unless the name is in single quotes
            return f"'{name}'" if ":" in name else name

        flags = ["--explicitBatch", "--workspace=1024"] * old
        if self.first:
            flags.append("--shapes=" + ",".join(f"{named(name)}:{dims(shape)}" for name, shape in self.first.items()))
        if files := self.narrowed if old else self.raw:
            loads = (f"{named(name)}:{self.folder.name}/{file}" for name, file in files.items())
            flags.append("--loadInputs=" + ",".join(loads))
        flags += {None: [], "tf32": [], "fp32": ["--noTF32"]}.get(self.precision, [f"--{self.precision}"])
        return [command("trtexec", f"--onnx={model}", *flags, f"--exportOutput={out}") for model, out in self._each()]

    def polygraphy(self, rtx: bool) -> list[str]:
        flags = ["--trt", "--load-inputs", _operand(f"{self.folder.name}/inputs.json")]
        for bound, shapes in (("min", self.least), ("opt", self.most), ("max", self.most)) if self.most else ():
            flags += [
                f"--trt-{bound}-shapes",
                *(f"{name}:[{','.join(map(str, each))}]" for name, each in shapes.items()),
            ]
        if rtx:
            start = ["POLYGRAPHY_USE_TENSORRT_RTX=1", *["NVIDIA_TF32_OVERRIDE=0"] * (self.precision == "fp32")]
            flags.append("--use-gpu")
        else:
            start = []
            flags += {"fp32": [], None: ["--tf32"], "tf32": ["--tf32"]}.get(
                self.precision, ["--tf32", f"--{self.precision}"]
            )
        return [
            command(*start, "polygraphy", "run", model, *flags, "--save-outputs", out) for model, out in self._each()
        ]

    def back(self, inputs: str) -> list[str]:
        sides = ["--candidate", "marked.json", "--candidate-plain", "plain.json"]
        sides += ["--precision", self.precision] if self.precision else []
        return [
            command("layerdiff", "run", _operand(self.model), "--inputs", _operand(str(self.folder / inputs)), *sides)
        ]


def _operand(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
