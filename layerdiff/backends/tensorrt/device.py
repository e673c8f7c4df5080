"""What to type on a device that cannot run layerdiff, and afterwards here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from layerdiff.backends.tensorrt import commands
from layerdiff.backends.tensorrt.commands import operand
from layerdiff.backends.tensorrt.plan import Plan, with_profile
from layerdiff.backends.tensorrt.release import EIGHT, ELEVEN, RTX, SEVEN, TEN, Release
from layerdiff.core.build import Build
from layerdiff.core.options import Options
from layerdiff.core.text import command, dims
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.graph.sizes import shape_inputs

_MARKED, _PLAIN = ("marked.json", "plain.json")


class Tool(str, Enum):
    """What builds and runs a model there."""

    TRTEXEC = "trtexec"
    POLYGRAPHY = "Polygraphy"


# In the order in which they are printed.
TARGETS = (
    *((Tool.TRTEXEC, release) for release in (TEN, SEVEN, EIGHT, ELEVEN)),
    *((Tool.POLYGRAPHY, release) for release in (TEN, EIGHT, ELEVEN, RTX)),
)


@dataclass(frozen=True)
class Conversion:
    """For the versions that have no flag for a precision: the model in that, and the names of its two files."""

    model: Model
    marked: Path
    plain: Path


@dataclass(frozen=True)
class Lines:
    """The commands for the marked and the plain model, and the settings that they cannot say."""

    lines: list[str]
    lacking: list[str]


@dataclass(frozen=True)
class DeviceFiles:
    """The files that travel. On the device they lie in one folder, so only their names count."""

    source: str
    model: Model
    samples: Store
    options: Options
    marked: Path
    folder: Path
    raw: Mapping[str, str]  # input to file, of the first sample
    narrowed: Mapping[str, str]  # the same with int64 as int32
    conversions: Mapping[Precision, Conversion]

    def lines_for(self, tool: Tool, release: Release) -> Lines | None:
        """None if that version has no way to the precision."""
        plan = Plan(release, self.options, self.options.precision)
        if plan.lacks(self.model):
            return None
        model, paths = self.model, (self.marked, Path(self.source))
        if precision := plan.conversion(model):
            converted = self.conversions[precision]
            model, paths = converted.model, (converted.marked, converted.plain)
        plain = with_profile(plan.build_of(model), model, self.samples)
        marked = replace(plain, output_types=())  # those were given for the model's own outputs
        write = self._trtexec if tool is Tool.TRTEXEC else self._polygraphy
        first = write(paths[0].name, model, marked, _MARKED, release)
        second = write(paths[1].name, model, plain, _PLAIN, release)
        understood = plan.understood(plan.pins)
        patterns = [f'the wildcard in "{pin}"' for pin in plan.pins if pin not in understood]
        return Lines([*first.lines, *second.lines], [*second.lacking, *patterns])

    def _trtexec(self, path: str, model: Model, build: Build, results: str, release: Release) -> Lines:
        """It takes a shape tensor's values from --shapes. Without them it uses ones, whatever file it is given."""
        by_value, samples = shape_inputs(model), self.samples
        first = {
            name: samples.get(name).reshape(-1).tolist() if name in by_value else list(samples.shape(name))
            for name in build.shapes.get("opt", ())
        }
        is_one_shape = all(shapes == first for shapes in build.shapes.values())
        flags = commands.trtexec_flags(replace(build, shapes={}) if is_one_shape else build, release)
        flags.add_pairs("--shapes", {name: dims(shape) for name, shape in first.items()}, release)
        files = self.raw if release.is_at_least(10) else self.narrowed
        loads = {name: f"{self.folder.name}/{file}" for name, file in files.items() if name not in by_value}
        flags.add_pairs("--loadInputs", loads, release)
        return Lines([command("trtexec", f"--onnx={path}", *flags.words, f"--exportOutput={results}")], flags.lacking)

    def _polygraphy(self, path: str, model: Model, build: Build, results: str, release: Release) -> Lines:
        running = ["--load-inputs", operand(f"{self.folder.name}/inputs.json"), "--save-outputs", results]
        recipe = commands.polygraphy_recipe(path, model, build, release, running=running)
        return Lines(recipe.lines, commands.polygraphy_flags(build, release, model).lacking)

    def comparison(self, inputs: str) -> list[str]:
        options = self.options
        words = [operand(self.source), "--inputs", operand(str(self.folder / inputs))]
        words += ["--candidate", _MARKED, "--candidate-plain", _PLAIN]
        words += ["--precision", options.precision.value] if options.precision else []
        words += ["--calibration-cache", operand(options.calibration_cache)] if options.calibration_cache else []
        words += [f"--like-trtexec={options.like_trtexec}"] if options.like_trtexec else []
        return [command("layerdiff", "run", *words)]
