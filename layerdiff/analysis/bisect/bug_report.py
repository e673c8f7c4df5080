"""A reproducer's files, and the run that earns it the name."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import polygraphy

from layerdiff.analysis.bisect.region import Region
from layerdiff.analysis.job import Job, Subject
from layerdiff.backends import trt
from layerdiff.backends.ort import PROVIDERS, OnnxRuntime
from layerdiff.backends.trt_commands import Recipe, tensorrt_recipe
from layerdiff.core.errors import InputError
from layerdiff.core.report import Finding, Report, Reproducer, Side
from layerdiff.core.text import count, printable
from layerdiff.data import encode
from layerdiff.graph import files
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats
from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import Tally
from layerdiff.numerics.tolerance import round_down

# Without torch, which Polygraphy would otherwise take seconds to import.
_POLYGRAPHY = "import sys; sys.modules['torch'] = None; from polygraphy.tools._main import main; sys.exit(main())"


@dataclass
class Failing:
    region: Region
    expected: dict[str, Array]
    actual: dict[str, Array]


def _recipe(side: Side, typed: bool, building: list[str], running: list[str]) -> Recipe:
    """What makes Polygraphy run as this side did."""
    if side.backend.startswith("ort") or side.backend == "emulate":
        names = [name.lower() for name in PROVIDERS.get(side.backend, ["CPU"])]
        return Recipe({}, [["run", "model.onnx", "--onnxrt", "--providers", *names, *building, *running]])
    return tensorrt_recipe(
        "model.onnx", side.precision, building, running, rtx="TensorRT-RTX" in side.title, typed=typed
    )


def write_files(job: Job, subject: Subject, report: Report, finding: Finding, failing: Failing, folder: Path) -> None:
    backend, side, model = subject.backend, subject.traits.side, failing.region.model
    if not (subject.traits.live and isinstance(backend, OnnxRuntime | trt.TensorRT)):
        report.reproducer = write_folder(folder, model, failing, side, finding)
        return

    def fails(recipe: Recipe) -> bool:
        return _fails_alone(job, folder, recipe, refusal=not failing.expected)

    report.reproducer = write_folder(folder, backend.prepared(model), failing, side, finding, fails)


def write_folder(
    folder: Path,
    model: Model,
    failing: Failing,
    side: Side,
    finding: Finding,
    fails: Callable[[Recipe], bool] | None = None,
) -> Reproducer:
    """`model` is the region as the runtime gets it. Without `fails` to try it, it is only an extract."""
    region = failing.region
    building, running = [], ["--load-inputs", "inputs.json"]
    texts = {"inputs.json": encode.polygraphy_inputs([region.inputs])}
    for name, expected in failing.expected.items():
        tally = Tally().add(failing.actual.get(name, expected), expected)
        error = max(tally.peaks) if tally.finite else tally.magnitude
        atol = f"{round_down(error / 2):g}" if error else "0"
        running += ["--load-outputs", "expected.json", "--atol", atol, "--rtol", "0"]
        if len(region.model.outputs) > 1 and finding.cause != "optimization":
            building += ["--onnx-outputs", name]
        texts["expected.json"] = encode.polygraphy_outputs(failing.expected, "expected")
        texts["actual.json"] = encode.polygraphy_outputs(failing.actual, "actual")
    recipe = _recipe(side, bool(narrow_formats(model)), building, running)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.save(model, folder / "model.onnx")
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        names = [node.name for node in region.nodes]
        reproducer = Reproducer(str(folder), names, " && ".join(recipe.lines), bool(fails and fails(recipe)))
        (folder / "README.md").write_text(_text(side, finding, reproducer), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--repro {folder} cannot be written: {error.strerror}. Choose another folder.") from None
    return reproducer


def _fails_alone(job: Job, folder: Path, recipe: Recipe, refusal: bool) -> bool:
    job.progress("Running the reproducer without layerdiff")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **recipe.environment}
    try:
        for step in recipe.steps:
            result = subprocess.run(
                [sys.executable, "-c", _POLYGRAPHY, *step],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=job.options.timeout,
            )
            if result.returncode:
                compared = b"Comparing Output" in result.stdout
                started = re.search(rb"Activating|Configuring with|Could not parse", result.stdout)
                return bool(started and not compared) if refusal else compared
    except subprocess.TimeoutExpired:
        pass
    finally:
        (folder / "model.layerdiff.engine").unlink(missing_ok=True)
    return False


def _text(side: Side, finding: Finding, reproducer: Reproducer) -> str:
    status = (
        "This command was run, and it fails:" if reproducer.verified else "This command has **not** been seen to fail:"
    )
    lines = [
        f"# {side.title}: a wrong result from {count(len(reproducer.nodes), 'node')}",
        "",
        f"    {printable(finding.message)}",
        "",
        "## To reproduce",
        "",
        status,
        "",
        f"    {printable(reproducer.command)}",
        "",
        "`model.onnx` is cut from a larger model, and `inputs.json` holds the values that reached it there. "
        "If it runs,",
        "`expected.json` holds the right result and `actual.json` the one that was observed, in Polygraphy's format.",
        "",
        "## Versions",
        "",
        f"- {side.title}",
        f"- ONNX {onnx.__version__}, Polygraphy {polygraphy.__version__}",
        f"- Python {platform.python_version()} on {platform.system()} {platform.machine()}",
    ]
    if finding.level:
        lines += [
            "",
            "## Optimizer",
            "",
            f"- Lowest failing level: {finding.level}",
            f"- Right with these off: {', '.join(finding.passes) or 'none found'}",
        ]
    return "\n".join(lines) + "\n"
