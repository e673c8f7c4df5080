"""The checks in their order, and a repaired copy that has passed them and run."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from layerdiff.analysis.check import constants, support
from layerdiff.analysis.check.problem import Problem, grouped
from layerdiff.analysis.check.repair import repair
from layerdiff.analysis.check.validity import Validity
from layerdiff.backends import trt
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.core.answers import CheckReport
from layerdiff.core.errors import BackendError, InputError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.text import count, listing
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.model import Model, trivial_model
from layerdiff.graph.synthesize import random_samples
from layerdiff.numerics.stats import distance

Loaders = dict[str, Callable[[Model], None]]


def _problems(validity: Validity, loaders: Loaders) -> list[Problem]:
    model = validity.model
    found = [*validity.problems, *constants.scales(validity), *support.quantized_forms(validity)]
    for runtime, load in loaders.items():
        found += support.refused(
            validity,
            runtime,
            load,
            {each.node for each in found if not each.risk and (each.cause != "unsupported" or "TensorRT" in runtime)},
        )
    for node in model.namesakes:
        what = "shares its name with another node in the file, which ONNX Runtime refuses."
        found.append(Problem("unsupported", node.name, node.op, what, "Rename it; `check -o` does."))
    return [*found, *constants.outside_fp16(model)]


def explanation(model: Model) -> str:
    """What `check` would say of a model that did not load."""
    validity = Validity(model)
    findings = grouped([*validity.problems, *constants.scales(validity)])
    return "".join(f"\n{each.cause}: {each.message} {each.advice}" for each in findings[:5])


def check(source: str, target: Path | None, options: Options, progress: Progress) -> CheckReport:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(contextlib.closing(Scratch()))
        runtime = stack.enter_context(contextlib.closing(OnnxRuntime("ort", options, scratch)))
        progress("Checking the model")
        model = files.load(source, scratch.new("model"))
        if target:
            files.check_output(target, files.weight_files(model))
        report = CheckReport(command="check", model=model.label, opset=model.opset, nodes=len(model.nodes))
        loaders: Loaders = {runtime.traits().side.title: runtime.load}
        if trt.installed():
            tensorrt = stack.enter_context(contextlib.closing(trt.TensorRT(options, scratch, None)))
            try:
                tensorrt.load(trivial_model())
                loaders[f"TensorRT {tensorrt.facts['version']}'s parser"] = tensorrt.load
            except BackendError:
                report.notes.append("TensorRT's parser does not start here, so it was not asked.")
        report.runtimes = list(loaders)
        validity = Validity(model)
        problems = _problems(validity, loaders)
        report.findings = grouped(each for each in problems if not each.risk)
        report.notes += [each.message for each in grouped(each for each in problems if each.risk)]
        report.verdict = "failed" if report.findings else "ok"
        causes = listing(dict.fromkeys(each.cause for each in report.findings))
        report.summary = (
            f"{count(len(report.findings), 'finding')}: {causes}."
            if causes
            else f"It is valid, and loads in {listing(loaders)}."
        )
        if target:
            progress("Repairing the model")
            _write(report, validity, loaders, runtime, target)
        return report


def _write(report: CheckReport, validity: Validity, loaders: Loaders, runtime: OnnxRuntime, target: Path) -> None:
    try:
        repaired, report.repairs = repair(validity)
    except InputError as error:
        report.summary += f" Nothing was written: {error}"
        return
    left = [each for each in _problems(Validity(repaired), loaders) if not each.risk]
    if any(each.cause == "invalid" for each in left) or (left and not report.repairs):
        report.summary += " Nothing was written, as no repair of that would be sure to keep the model's meaning."
    elif failure := _fails_to_run(validity.model, repaired, runtime, report):
        report.verdict = "failed"
        report.summary += f" Nothing was written, as the repaired copy {failure}"
    else:
        files.save(repaired, target)
        report.output = str(target)
        report.summary += f" Wrote {target}: {listing(report.repairs) or 'nothing needed repair'}."
        if left:
            report.summary += f" It still has {count(len(grouped(left)), 'finding')}."
        elif report.findings:
            report.verdict = "repaired"


def _fails_to_run(model: Model, repaired: Model, runtime: OnnxRuntime, report: CheckReport) -> str | None:
    try:
        samples = [sample.items() for sample in random_samples(repaired, runtime.options.shapes, 1, 0)]
    except InputError as error:
        report.notes.append(f"The copy loads, but was not run: {error}")
        return None
    inputs = Store.write(runtime.scratch.new("inputs"), samples)
    try:
        after = runtime.run(repaired, inputs, level="none")
    except RunFailure as error:
        return f"does not run on random inputs (--shapes sets theirs): {error.words}"
    report.notes.append("The copy passed these checks, and ran on random inputs.")
    with contextlib.suppress(RunFailure):
        before = runtime.run(model, inputs, level="none")
        if any(distance(after.get(name), before.get(name)) > 1e-4 for name in model.outputs):
            return "gives other outputs than the original."
    return None
