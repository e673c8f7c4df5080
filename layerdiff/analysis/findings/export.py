"""Nodes that do not compute what the PyTorch module did, and which stage lost the accuracy."""

from layerdiff.analysis.evidence import final
from layerdiff.analysis.findings.case import Case, quoted, subject_of
from layerdiff.analysis.job import Job
from layerdiff.analysis.pytorch import causes, pairing
from layerdiff.analysis.weigh import weigh
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Report
from layerdiff.core.text import count, figure
from layerdiff.data.capture import Paired, Step
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.origin import module_of, source_of

_MOST_WEIGHED = 8
_ANOTHER_CHECKPOINT = 3  # nodes with other weights; from here on they have one cause


def find_export_faults(case: Case, report: Report, paired: Paired) -> None:
    sweep = case.evidence.reference
    report.pairing = pairing.modules(paired)
    faulty = list({sweep.units[name].last: name for name in sweep.having(lambda each: each.status == "fault")}.values())
    found = {name: causes.diagnose(sweep, name, paired.span(name)) for name in faulty}
    kinds = [cause.kind for cause in found.values()]
    groups: dict[object, list[str]] = {}
    for name, cause in found.items():
        shared = cause.kind in (*causes.UNSTABLE, "quantizer off") or (
            cause.kind in ("weights", "grid") and kinds.count(cause.kind) >= _ANOTHER_CHECKPOINT
        )
        key = cause.kind if shared else cause.sentence if cause.kind == "branch" else cause.node or name
        groups.setdefault(key, []).append(name)
    effects = weigh(sweep, [names[0] for names in groups.values() if len(names) == 1][:_MOST_WEIGHED])
    for names in groups.values():
        case.add(case.weighed(_finding(case, paired, names, found[names[0]]), effects.get(names[0])))
        case.accounted |= sweep.model.reach(names)
    _notes(case, report, paired, set(faulty))
    _stages(case, report, paired)


def _finding(case: Case, paired: Paired, names: list[str], cause: causes.Cause) -> Finding:
    sweep, name = case.evidence.reference, names[0]
    unit, judgement = sweep.units[name], sweep.judgements[name]
    span = [step for step in paired.span(name) if step.op != "output"] or paired.span(name)
    # A Conv with a folded batch norm is the Conv's module, though its values are the norm's.
    step = cause.step or next((step for step in span if step.weights), span[-1])
    where = f'the module "{step.module}"' if step.module else "the module"
    size = (
        f'in PyTorch "{name}" {judgement.reason}'
        if judgement.reason
        else f"on the same inputs they differ by {figure(judgement.own_error)}"
    )
    if judgement.steps and judgement.steps >= 0.5:
        size = f"on the same inputs they differ by up to {count(round(judgement.steps), 'step')}, and not only at ties"
    source = step.source or source_of(unit.last)
    message = (
        f"{cause.node or subject_of(unit)} does not compute what {where} did{f' ({source})' if source else ''}: {size}."
    )
    sentence, advice = cause.sentence, cause.advice
    if cause.kind in causes.UNSTABLE:
        state, advice = causes.UNSTABLE[cause.kind]
        sentence = f"That module {state}."
    if len(names) > 1:
        sentence += f" The same cause shows in {quoted([sweep.units[each].last.name for each in names[1:]])}."
    nodes = [cause.node.name] if cause.node else [node.name for node in unit.working]
    finding = Finding("export", nodes, f"{message} {sentence}".strip(), advice, tensor=name, sample=judgement.sample)
    finding.side, finding.module, finding.source = "reference", step.module, source
    return finding


def _notes(case: Case, report: Report, paired: Paired, faulty: set[str]) -> None:
    sweep, steps, modules = case.evidence.reference, paired.capture.steps, report.pairing
    assert modules
    total = len(modules.modules) + len(modules.unpaired)
    note = f"{len(modules.modules)} of {count(total, 'leaf module')} are paired with ONNX tensors"
    note += f"; {len(modules.folded)} more were folded with a batch norm" if modules.folded else ""
    case.notes.append(note + (f". Unpaired: {quoted(modules.unpaired)}." if modules.unpaired else "."))
    unstable: dict[str, Step] = {str(step.unstable): step for step in reversed(steps.values()) if step.unstable}
    for kind, step in unstable.items():
        state, advice = causes.UNSTABLE[kind]
        if not any(state in finding.message for finding in case.findings):
            case.notes.append(f'The module "{step.module}" {state}. {advice}')
    for name, unit in sweep.units.items():
        twin = steps.get(paired.keys[name])
        if name in faulty or unit.last.op != "DequantizeLinear" or not twin or not twin.quantizes or twin.unstable:
            continue
        if differences := causes.grid_differences(sweep.model, unit.last, twin, unit.store.shape(name, paired.sample)):
            case.notes.append(f"{unit.last} agrees on these inputs, but {differences[0]}.")
    open_units = [
        name
        for name in sweep.having(lambda each: each.status in ("unjudged", "disputed"))
        if name not in case.accounted
    ]
    if open_units and any(tally.outside for tally in case.evidence.outputs.values()):
        first = open_units[0]
        case.doubts.append(
            f"The export could not be judged at {sweep.units[first].last}, because {sweep.judgements[first].reason}."
        )


def _stages(case: Case, report: Report, paired: Paired) -> None:
    evidence = case.evidence
    job = evidence.job
    if paired.exported is None or not evidence.outputs:
        return
    sides: dict[str, tuple[Store | Trace, Store | Trace]] = {
        "PyTorch to ONNX": (paired.exported, final(job.reference)),
        "ONNX to the candidate": (final(job.candidate), paired.exported),
    }
    report.stages = {
        stage: max(evidence.tally(name, *pair).rel_l2 for name in evidence.outputs) for stage, pair in sides.items()
    }
    export, runtime = report.stages.values()
    if max(export, runtime) > 1e-5 and not export / 3 < runtime < export * 3:
        where = "between PyTorch and ONNX" if export > runtime else "after the export, in the candidate"
        case.notes.append(f"Most of the difference arises {where}.")


def frozen_shape(job: Job, failure: RunFailure) -> Finding | None:
    """For a model that loads, but does not run on inputs that its module takes."""
    if job.paired is None or job.paired.stuck is None:
        return None
    try:
        job.oracle.load(job.model)
    except RunFailure:
        return None
    node = job.model.by_name[job.paired.stuck]
    message = (
        f"{node} cannot run on inputs that the module takes, so a shape was frozen at export. "
        f"The runtime says: {failure.words.splitlines()[-1][-300:] if failure.words else failure}"
    )
    finding = Finding("export", [node.name], message, causes.FROZEN_SHAPE, side="reference", sample=job.paired.sample)
    finding.module, finding.source = module_of(node), source_of(node)
    return finding
