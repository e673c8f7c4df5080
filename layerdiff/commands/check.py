"""`layerdiff check`: all that is wrong with a model file, and a repaired copy that has passed the checks and run."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from layerdiff.backends import select
from layerdiff.backends.base import Request, Settings
from layerdiff.backends.capabilities import Loader
from layerdiff.core.answers import CheckReport
from layerdiff.core.errors import BackendError, InputError, LinkError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.vocabulary import Cause, Verdict
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.diagnosis.check.meaning import SAME, Conversion
from layerdiff.diagnosis.check.repair import Repair, repair
from layerdiff.diagnosis.check.review import all_problems
from layerdiff.diagnosis.check.validity import Validity
from layerdiff.graph import files
from layerdiff.graph.draws import Noise
from layerdiff.graph.model import Model, trivial_model
from layerdiff.graph.synthesize import random_samples
from layerdiff.hosts.opening import open_host
from layerdiff.numerics.stats import distance
from layerdiff.wording import check as words
from layerdiff.wording.phrases import joined


def check(source: str, target: Path | None, options: Options, progress: Progress) -> CheckReport:
    if python := [each for each in options.ops if each not in options.op_libraries]:
        raise InputError(f"`check` asks what the runtimes can load, which {python[0]} does not change. Leave it out.")
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(contextlib.closing(Scratch()))
        opened = select.open_loaders(options, scratch, stack.enter_context(open_host(options.candidate_python)))
        essential, *others = (stack.enter_context(contextlib.closing(each)) for each in opened)
        progress("Checking the model")
        model = files.load(source, scratch.new("model"))
        if target:
            files.check_output(target, files.weight_files(model))
        loaders = [essential, *filter(_starts, others)]
        validity = Validity(model)
        report = CheckReport(command="check", model=model.label, opset=model.opset, nodes=len(model.nodes))
        report.runtimes = [loader.loader_title for loader in loaders]
        problems = all_problems(validity, loaders)
        report.findings = words.findings_of(each for each in problems if not each.risk)
        report.notes = [words.parser_not_asked(loader.label) for loader in others if loader not in loaders]
        report.notes += [each.message for each in words.findings_of(each for each in problems if each.risk)]
        report.verdict = Verdict.FAILED if report.findings else Verdict.OK
        report.summary = words.summary_of(report.findings, report.runtimes)
        if target:
            progress("Repairing the model")
            report.summary = joined(report.summary, _write_repaired(report, validity, loaders, target))
        return report


def _starts(loader: Loader) -> bool:
    try:
        loader.load(trivial_model())
    except LinkError:
        raise
    except BackendError:
        return False
    return True


def _write_repaired(report: CheckReport, validity: Validity, loaders: Sequence[Loader], target: Path) -> str:
    """Returns the sentence on how that went."""
    try:
        repaired = repair(validity)
    except InputError as error:
        return words.not_repaired(error)
    report.repairs = words.repairs_of(repaired)
    left = [each for each in all_problems(Validity(repaired.model), loaders) if not each.risk]
    if any(each.cause is Cause.INVALID for each in left) or (left and not repaired.changed_anything):
        return words.NO_SAFE_REPAIR
    if objection := _try_copy(report, validity.model, repaired, loaders[0].settings):
        report.verdict = Verdict.FAILED
        return objection
    files.save(repaired.model, target)
    report.output = str(target)
    if report.findings and not left:
        report.verdict = Verdict.REPAIRED
    return words.wrote(target, repaired, left)


def _with_noise(model: Model, noise: Noise) -> Model:
    """One whose opset is too old for that keeps its own."""
    with contextlib.suppress(InputError):
        return noise.fixed_in(model)
    return model


def _try_copy(report: CheckReport, model: Model, repaired: Repair, settings: Settings) -> str | None:
    """Run both on random inputs. Returns why the copy must not be written, if there is a reason."""
    options, scratch, conversion = settings.options, settings.scratch, Conversion(model, repaired)
    try:
        inputs = Store.write(
            scratch.new("inputs"), [each.items() for each in random_samples(repaired.model, options.shapes, 1, 0)]
        )
    except InputError as error:
        if conversion.rewritten:
            return words.meaning_not_shown(conversion.rewritten[0], model.opset, error)
        report.notes.append(words.copy_not_run(error))
        return None
    noise = Noise(options.seed, [repaired.model, model])
    with contextlib.closing(select.open_oracle(options, scratch)) as oracle:
        try:
            after = oracle.run(Request(_with_noise(repaired.model, noise), inputs, conversion.marks))
        except RunFailure as failure:
            return words.copy_fails(failure)
        if doubt := conversion.first_doubt(oracle, inputs.sample(0) | after.sample(0)):
            return words.meaning_in_doubt(doubt)
        with contextlib.suppress(RunFailure):  # an original that does not run is why there is a copy
            before = oracle.run(Request(_with_noise(model, noise), inputs))
            if any(distance(after.get(name), before.get(name)) > SAME for name in model.outputs):
                return words.COPY_DIFFERS
    report.notes.append(words.copy_ran(len(conversion.rewritten), model.opset))
    return None
