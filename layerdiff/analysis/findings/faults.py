"""Nodes whose result no arithmetic explains."""

import math

import numpy as np

from layerdiff.analysis.findings.case import Case, quoted, subject_of
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.analysis.replay.unit import Unit
from layerdiff.analysis.weigh import weigh
from layerdiff.core.report import Finding
from layerdiff.core.text import command, figure, listing
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.numerics.formats import is_unquantized_float
from layerdiff.numerics.locate import whereabouts
from layerdiff.numerics.stats import Tally, gap

_MOST_WEIGHED = 8
_SAME_NAMED = 16


def wrong_inputs(case: Case, sweep: Sweep) -> set[str]:
    """If every reader of an input fails on saved outputs, their tensors; the doubt is recorded."""
    if sweep.subject.backend.name != "file":
        return set()
    job, model = sweep.job, sweep.model
    suspects: set[str] = set()
    for name in job.inputs.names:
        readers = [
            target
            for target, unit in sweep.units.items()
            if target not in model.static
            and any(name in node.reads and not node.has(Trait.READS_SHAPE) for node in unit.working)
        ]
        if readers and all(sweep.judgements[target].status == "fault" for target in readers):
            suspects.update(readers)
            units = [sweep.units[target] for target in readers]
            case.doubts.append(
                f'Every node that reads the input "{name}" looks faulty, so the inputs probably differ from those that '
                f"the {sweep.subject.role}'s outputs were made from. Give those as --inputs. If they are the same, "
                f"the fault is in {quoted([node.name for node in units[0].working])}.{_narrowing(sweep, units[0])}"
            )
    return suspects


def find_faults(case: Case, sweep: Sweep, excused: set[str]) -> None:
    model = sweep.model
    live = {node.index for node in model.behind(model.outputs)}
    by_node: dict[int, str] = {}
    for name in sweep.having(lambda judgement: judgement.status == "fault"):
        node = model.producer[name]
        if name in excused:
            continue
        if node.index not in live:
            case.notes.append(f"{node} computes a wrong result, but no output depends on it.")
        elif sweep.subject.role == "candidate" or not _same_in_candidate(case, name):
            by_node.setdefault(node.index, name)
    groups = _grouped(sweep, list(by_node.values()))
    effects = weigh(sweep, [group[0] for group in groups[:_MOST_WEIGHED] if len(group) == 1])
    for group in groups:
        name = group[0]
        unit, judgement = sweep.units[name], sweep.judgements[name]
        if (
            sweep.subject.role == "candidate"
            and name in effects
            and case.absent_when_plain(effects[name], judgement.sample)
        ):
            case.marking_hurts = True
            case.notes.append(
                f"Marking created a fault in {unit.last}: it is wrong only while tensors are returned. "
                "The unmarked model, which is what ships, does not have it."
            )
            continue
        nodes = list(dict.fromkeys(node.name for each in group for node in sweep.units[each].working))
        message = _what_happened(case, sweep, name)
        if len(group) > 1:
            message += f" The same cause shows in {quoted([sweep.units[each].last.name for each in group[1:]])}."
        finding = Finding("fault", nodes, message, _advice(sweep, unit), tensor=name, sample=judgement.sample)
        finding.side = sweep.subject.role
        case.add(case.weighed(finding, effects.get(name)))
        if (
            finding.side == "candidate"
            and name in effects
            and (moved := case.moved_by_marking(effects[name], finding.sample))
        ):
            finding.share = None
            finding.message += (
                f" Marking moved the outputs by {figure(moved)}, so the unmarked model may not have this fault."
            )
        case.accounted |= model.reach(group)


def _same_in_candidate(case: Case, name: str) -> bool:
    judgement, tally = case.evidence.candidate.judgements.get(name), case.evidence.totals.get(name)
    return bool(judgement and judgement.status == "fault" and tally and not tally.outside)


def changed_weights(model: Model, other: Model, unit: Unit) -> list[str]:
    """The weights of this unit that the other model holds with other values."""
    shared = [
        name for node in unit.nodes for name in node.reads if name in model.initializers and name in other.initializers
    ]
    return [name for name in shared if Tally().add(other.weight(name), model.weight(name)).outside]


def _grouped(sweep: Sweep, names: list[str]) -> list[list[str]]:
    """Failing units have one root cause if they share an unobserved node, or a weight that was changed."""
    groups: list[tuple[set[str], list[str]]] = []
    for name in names:
        unit = sweep.units[name]
        roots = {node.writes[0] for node in unit.working}
        if sweep.subject.model is not sweep.model and len(names) <= _SAME_NAMED:
            roots.update(changed_weights(sweep.model, sweep.subject.model, unit))
        for shared, members in groups:
            if shared & roots:
                members.append(name)
                break
        else:
            groups.append((roots, [name]))
    return [members for _, members in groups]


def _what_happened(case: Case, sweep: Sweep, name: str) -> str:
    unit, judgement = sweep.units[name], sweep.judgements[name]
    subject = subject_of(unit)
    if sweep.subject.role == "reference":
        subject = f"The reference is the one that is wrong here. {subject}"
    if judgement.reason:
        return f'{subject} is wrong: "{name}" {judgement.reason}.'
    with np.errstate(all="ignore"):
        actual, exact = unit.store.get(name, judgement.sample), sweep.replay(name, judgement.sample).exact(name)
    tally = Tally(0, 0).add(actual, exact)
    if judgement.steps:
        size = (
            f"it is off by up to {judgement.steps:.3g} quantization step{'s' * (judgement.steps > 1.5)}, "
            "and not only at near-ties"
        )
    elif not is_unquantized_float(exact):
        size = f"{tally.outside:,} of its {tally.count:,} values differ, and no near-tie explains that"
    elif math.isinf(tally.rel_l2) and not tally.finite:
        size = "it gives NaN or infinity where its inputs give a number, or the reverse"
    else:
        size = f"it is off by {figure(judgement.own_error)}, which no rounding explains"
    message = f"{subject} does not compute what the model says: on the inputs that it was given, {size}."
    if actual.shape == exact.shape and exact.dtype.kind not in "USc" and (places := whereabouts(gap(actual, exact))):
        message += f" The error lies {listing(places)}."
    if tally.worst and len(unit.working) == 1:
        worst = tally.worst
        message += f" At {worst.index} it gives {worst.candidate:.6g} for {worst.reference:.6g}."
    same = sweep.subject.role == "candidate" and _same_in_candidate(case, name)
    return message + (
        " The reference gives the same wrong values." if same and case.evidence.totals[name].count else ""
    )


def _narrowing(sweep: Sweep, unit: Unit) -> str:
    if len(unit.working) == 1 or sweep.subject.traits.live:
        return ""
    span = ["--from", unit.working[0].name, "--to", unit.last.name]
    return (
        " To narrow it down, "
        f"run again with `{command('layerdiff', 'mark', sweep.subject.model.label, *span, '-o', 'narrow.onnx')}`."
    )


def _advice(sweep: Sweep, unit: Unit) -> str:
    subject, model = sweep.subject, sweep.model
    if subject.role == "reference":
        return "Choose another --reference, or another version of it."
    if subject.model is not model:
        twin = subject.model.producer.get(unit.targets[0])
        if twin and len(unit.working) == 1 and twin.op != unit.last.op:
            return f"In {subject.model.label} it is a {twin.op}. Undo that change."
        if twin and len(unit.working) == 1 and twin.attributes != unit.last.attributes:
            keys = [
                key
                for key in {**twin.attributes, **unit.last.attributes}
                if twin.attributes.get(key) != unit.last.attributes.get(key)
            ]
            return f"In {subject.model.label} it has another {listing(keys)}. Undo that change."
        if changed := changed_weights(model, subject.model, unit):
            return f"{subject.model.label} holds other values for {quoted(changed)}. Restore them."
        return f"Compare this place in {subject.model.label} with {model.label}."
    if narrowing := _narrowing(sweep, unit):
        return narrowing.strip()
    checking = "" if subject.traits.live else "Check that the outputs came from this very model. Then "
    advice = (
        "rewrite the node with other operators, or try another version of the runtime. "
        "`layerdiff bisect --repro DIR` writes a bug report."
    )
    return checking + advice if checking else advice[0].upper() + advice[1:]
