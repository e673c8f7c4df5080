"""A reproducer's files, and the run that earns it the name."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import polygraphy

from layerdiff.analysis.bisect.region import Region
from layerdiff.analysis.job import Job, Subject
from layerdiff.backends import trt
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.backends.trt_commands import Recipe, tensorrt_recipe
from layerdiff.core.errors import InputError
from layerdiff.core.report import Finding, Report, Reproducer
from layerdiff.core.text import count, printable
from layerdiff.data import encode
from layerdiff.graph import files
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


def _recipe(subject: Subject, building: list[str], running: list[str]) -> Recipe:
    """What makes Polygraphy run as this side did."""
    backend, precision = subject.backend, subject.traits.side.precision
    if isinstance(backend, OnnxRuntime):
        names = [name.removesuffix("ExecutionProvider").lower() for name, _ in backend.providers]
        return Recipe({}, [["run", "model.onnx", "--onnxrt", "--providers", *names, *building, *running]])
    rtx, typed = (
        (backend.rtx, precision not in backend.facts["flags"]) if isinstance(backend, trt.TensorRT) else (False, False)
    )
    return tensorrt_recipe("model.onnx", precision, building, running, rtx=rtx, typed=typed)


def write_files(job: Job, subject: Subject, report: Report, finding: Finding, failing: Failing, folder: Path) -> None:
    backend, region = subject.backend, failing.region
    live = subject.traits.live and isinstance(backend, OnnxRuntime | trt.TensorRT)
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
    recipe = _recipe(subject, building, running)
    line = " && ".join(recipe.lines)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.save(backend.prepared(region.model) if live else region.model, folder / "model.onnx")  # type: ignore[attr-defined]
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        verified = live and _fails_alone(job, folder, recipe, refusal=not failing.expected)
        report.reproducer = Reproducer(str(folder), [node.name for node in region.nodes], line, verified)
        (folder / "README.md").write_text(_text(subject, finding, report.reproducer), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--repro {folder} cannot be written: {error.strerror}. Choose another folder.") from None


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


def _text(subject: Subject, finding: Finding, reproducer: Reproducer) -> str:
    side = subject.traits.side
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
        "`model.onnx` is cut from a larger model, and `inputs.json` holds the values that reached it there. If it runs,",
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
