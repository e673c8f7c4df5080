"""What to type on a device that cannot run layerdiff, and afterwards here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from layerdiff.backends.tensorrt.commands import polygraphy_recipe
from layerdiff.core.options import Shapes
from layerdiff.core.text import command, dims
from layerdiff.core.vocabulary import Precision


@dataclass(frozen=True)
class DeviceFiles:
    """The files that travel. On the device they lie in one folder, so only their names count."""

    model: str
    marked: Path
    folder: Path
    raw: Mapping[str, str]  # input to file, of the first sample
    narrowed: Mapping[str, str]  # the same with int64 as int32
    first: Shapes  # of the inputs whose shapes are open
    least: Shapes
    most: Shapes
    precision: Precision | None

    def _models_and_results(self) -> list[tuple[str, str]]:
        return [(_operand(self.marked.name), "marked.json"), (_operand(Path(self.model).name), "plain.json")]

    def trtexec(self, old: bool) -> list[str]:
        """`old` is the trtexec of TensorRT 7 or 8."""

        def named(name: str) -> str:  # trtexec splits at a colon unless the name is in single quotes
            return f"'{name}'" if ":" in name else name

        flags = ["--explicitBatch", "--workspace=1024"] if old else []
        if self.first:
            flags.append("--shapes=" + ",".join(f"{named(name)}:{dims(shape)}" for name, shape in self.first.items()))
        if files := self.narrowed if old else self.raw:
            loads = (f"{named(name)}:{self.folder.name}/{file}" for name, file in files.items())
            flags.append("--loadInputs=" + ",".join(loads))
        if self.precision is Precision.FP32:
            flags.append("--noTF32")
        elif self.precision not in (None, Precision.TF32):
            flags.append(f"--{self.precision}")
        return [
            command("trtexec", f"--onnx={model}", *flags, f"--exportOutput={out}")
            for model, out in self._models_and_results()
        ]

    def polygraphy(self, rtx: bool) -> list[str]:
        building, lines = [], []
        for bound, shapes in (("min", self.least), ("opt", self.most), ("max", self.most)) if self.most else ():
            building += [
                f"--trt-{bound}-shapes",
                *(f"{name}:[{','.join(map(str, each))}]" for name, each in shapes.items()),
            ]
        for model, outputs in self._models_and_results():
            running = ["--load-inputs", _operand(f"{self.folder.name}/inputs.json"), "--save-outputs", outputs]
            lines += polygraphy_recipe(model, self.precision, building, running, rtx=rtx).lines
        return lines

    def comparison(self, inputs: str) -> list[str]:
        sides = ["--candidate", "marked.json", "--candidate-plain", "plain.json"]
        sides += ["--precision", self.precision] if self.precision else []
        return [
            command("layerdiff", "run", _operand(self.model), "--inputs", _operand(str(self.folder / inputs)), *sides)
        ]


def _operand(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
