"""Outputs past their limit although no node is wrong: near-ties that flipped, or rounding that grew."""

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.findings.case import Case, quoted
from layerdiff.analysis.replay.unit import decides
from layerdiff.analysis.weigh import Change, Trial, effect_of_values, effects, share
from layerdiff.core.report import Finding
from layerdiff.core.text import count, figure
from layerdiff.graph.operators import Trait
from layerdiff.numerics import task
from layerdiff.numerics.formats import FP32, is_unquantized_float
from layerdiff.numerics.ops.base import FP32_UNIT

_MOST_WEIGHED = 8
_MAGNIFIES = 3


def _flipped(evidence: Evidence) -> list[str]:
    """Observed decisions that differ from the reference's, each sound on its own inputs."""
    sweep = evidence.candidate

    def differs(name: str) -> bool:
        unit, tally = sweep.units[name], evidence.totals.get(name)
        if tally is None or not tally.outside:
            return False
        if unit.last.op == "DequantizeLinear" and evidence.job.paired:
            return tally.rel_l2 > 1e-6  # the codes themselves were not seen on both sides
        if not any(map(decides, unit.working)):
            return False
        if any(node.has(Trait.QUANTIZED) for node in unit.working):
            return not evidence.job.quantized
        stepped = tally.exact or (decides(unit.last) and unit.last.op != "TopK")
        return stepped and evidence.incoming(name) <= evidence.job.options.max_error

    return list(filter(differs, sweep.having(lambda judgement: judgement.status == "sound")))


def explain_near_ties(case: Case) -> None:
    evidence = case.evidence
    job, options = evidence.job, evidence.job.options
    ours, theirs = final(job.candidate), final(job.reference)
    flipped = [name for name in _flipped(evidence) if name not in case.accounted]
    after = evidence.model.reach(flipped)
    excused = []
    for name in evidence.past_limit:
        if name in case.accounted:
            continue
        pairs = ((ours.get(name, sample), theirs.get(name, sample)) for sample in range(len(job.inputs)))
        if name in evidence.model.ranked and all(task.reordered(a, b, options.max_error) for a, b in pairs):
            case.notes.append(
                f'"{name}" holds the same rows as the reference in another order: scores were nearly tied.'
            )
            excused.append(name)
        elif name in after:
            sample = evidence.worst_sample(name)
            effect = effect_of_values(job, {each: job.candidate.trace.get(each, sample) for each in flipped}, sample)
            if effect is None or name not in effect or share(effect, {name: case.observed(sample)[name]}) >= 0.3:
                excused.append(name)
    if flipped:
        evidence.coarse = True
        nodes = list(dict.fromkeys(evidence.candidate.units[name].last.name for name in flipped))
        result = f" That is why {quoted(excused)} differ{'s' * (len(excused) == 1)} by more." if excused else ""
        case.notes.append(
            f"Near-ties fell the other way in {count(len(nodes), 'node')} ({quoted(nodes, 2)}), "
            f"which is rounding.{result}"
        )
    if excused and not options.tolerance_given:
        evidence.coarse = True
        case.accounted.update(excused)


def find_amplified(case: Case, names: list[str]) -> None:
    """One finding for these outputs, at the node that magnifies the worst one's error most."""
    evidence = case.evidence
    sweep, options = evidence.candidate, evidence.job.options
    name = max(names, key=lambda each: evidence.outputs[each].rel_l2)
    tally, sample, fmt = evidence.outputs[name], evidence.worst_sample(name), evidence.format
    floor = FP32_UNIT if fmt is FP32 else fmt.unit
    behind = [
        each
        for node in evidence.model.behind([name])
        for each in node.writes
        if each in evidence.totals and each in sweep.units
    ]
    gains = {each: min(evidence.totals[each].rel_l2, 1e3) / max(evidence.incoming(each), floor) for each in behind}
    ranked = [each for each in sorted(gains, key=gains.__getitem__, reverse=True) if gains[each] >= _MAGNIFIES]
    culprit = _reaching(case, ranked[:_MOST_WEIGHED], name, sample)
    if options.tolerance_given:
        atol, rtol = options.tolerance
        message = (
            f'"{name}" is outside --atol {atol:g} --rtol {rtol:g}, by rounding alone: '
            f"its error is {figure(tally.rel_l2)}."
        )
    else:
        message = (
            f'"{name}" is off by {figure(tally.rel_l2)}, past --max-error {options.max_error:g}, by rounding alone.'
        )
    if culprit:
        total, incoming = evidence.totals[culprit].rel_l2, evidence.incoming(culprit)
        grows = (
            f"from {figure(incoming)} to {figure(total)}"
            if incoming
            else f"from the rounding of its operands to {figure(total)}"
        )
        message += f" {sweep.units[culprit].last} magnifies it most, {grows}."
    else:
        culprit = max(behind, key=lambda each: evidence.totals[each].rel_l2 - evidence.incoming(each), default=name)
        if culprit in sweep.units and len(behind) > 1:
            message += f" No node magnifies it much; it grows most at {sweep.units[culprit].last}."
    if options.tolerance_given and tally.rel_l2 <= options.max_error and not tally.exact:
        advice = (
            f"Values reach {tally.magnitude:.3g}, so this tolerance cannot hold in {fmt.name.upper()}. "
            "Run without it to get one that does"
        )
        advice += "." if fmt is FP32 else ", or use --precision fp32."
    elif fmt.name in ("fp16", "bf16"):
        advice = f"`layerdiff fix --precision {fmt.name}` finds the fewest nodes to keep in FP32."
    else:
        advice = (
            "Use --precision fp32."
            if fmt is not FP32
            else "Even FP32 is too coarse here: rewrite the step that cancels."
        )
    nodes = [node.name for node in sweep.units[culprit].working] if culprit in sweep.units else []
    case.findings.append(Finding("amplified", nodes, message, advice, share=1.0, tensor=culprit, sample=sample))
    case.accounted.update(names)


def _reaching(case: Case, ranked: list[str], output: str, sample: int) -> str | None:
    """The first whose error is really what arrives. A mean near zero errs hugely, and harmlessly."""
    job = case.evidence.job
    ours, theirs = job.candidate.trace, job.reference.trace
    usable = [
        name
        for name in ranked
        if is_unquantized_float(ours.get(name, sample)) and case.evidence.totals[name].reference_shape is None
    ]

    def trial(name: str) -> Trial:
        return lambda: {name: Change.towards(ours.get(name, sample), theirs.get(name, sample))}

    weighed = effects(job, usable, [trial(name) for name in usable], sample) if usable else None
    observed = case.observed(sample)
    shares = {
        name: share(effect, {output: observed[output]}) for name, effect in zip(usable, weighed or [], strict=False)
    }
    return next((name for name in ranked if shares.get(name, 1.0) >= 0.3), None)
