"""A diagnosis as a report."""

from layerdiff.core.report import Finding, Report, Tolerance
from layerdiff.diagnosis.facts import Diagnosis, FindingFact
from layerdiff.diagnosis.rules.hidden import HiddenFault
from layerdiff.session.session import Session

# Importing these registers their sentences.
from layerdiff.wording import (  # noqa: F401
    amplified,
    bisect,
    caveats,
    choices,
    conventions,
    export,
    faults,
    hidden,
    inputs,
    outputs,
    precision,
    quantization,
    ranges,
    summary,
    unjudged,
)
from layerdiff.wording.say import explain, say


def finding_of(fact: FindingFact) -> Finding:
    words, cure = explain(fact), fact.pass_cure
    # A cure that was seen to work outranks the advice of the finding's kind. A workaround came after it, and is finer.
    has_workaround = isinstance(fact, HiddenFault) and fact.workaround is not None
    return Finding(
        cause=fact.cause,
        nodes=list(fact.nodes),
        message=words.message,
        advice=bisect.advice_for(cure) if cure and not has_workaround else words.advice,
        passes=list(cure.passes) if cure else [],
        side=fact.side,
        share=fact.share,
        tensor=fact.tensor,
        sample=fact.sample,
        level=cure.failing_level if cure else None,
        cured_by_marking=list(fact.cured_by_marking),
        intermittent=fact.intermittent,
        module=fact.module,
        source=fact.source,
        evidence=list(fact.evidence),
        as_if=None if fact.as_if is None else say(fact.as_if),
        inner=fact.inner,
    )


def choices_of(session: Session) -> list[str]:
    return [say(choice) for choice in session.choices]


def report_of(command: str, session: Session, diagnosis: Diagnosis) -> Report:
    options, stages = session.options, diagnosis.stages
    return Report(
        command=command,
        model=session.model.label,
        verdict=diagnosis.verdict,
        summary=say(diagnosis.summary),
        findings=[finding_of(each) for each in diagnosis.findings],
        notes=[say(each) for each in diagnosis.notes],
        candidate=session.candidate.traits.side,
        reference=session.reference.traits.side,
        samples=len(session.inputs),
        tolerance=Tolerance(*options.tolerance),
        max_error=None if options.tolerance_given else options.max_error,
        setup=choices_of(session),
        first_divergence=diagnosis.first_divergence,
        outputs=list(diagnosis.outputs),
        allowed=[finding_of(each) for each in diagnosis.allowed],
        unjudged=list(diagnosis.unjudged),
        unverified=list(diagnosis.unverified),
        unobserved=list(diagnosis.unobserved),
        emulated=dict(diagnosis.emulated),
        stages={"PyTorch to ONNX": stages.export, "ONNX to the candidate": stages.runtime} if stages else {},
        pairing=diagnosis.pairing,
        quantizers=list(diagnosis.quantizers),
        steps=[say(each) for each in diagnosis.steps],
        builds=session.builds,
        inside=list(diagnosis.inside),
        layers=list(diagnosis.layers),
    )
