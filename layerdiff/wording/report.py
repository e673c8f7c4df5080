"""A diagnosis as a report."""

import dataclasses

from layerdiff.core.report import Finding, Layer, Report, Tolerance
from layerdiff.diagnosis.facts import Diagnosis, FindingFact
from layerdiff.diagnosis.rules.hidden import HiddenFault
from layerdiff.session.numbering import Numbering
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
    metrics,
    outputs,
    precision,
    quantization,
    ranges,
    sides,
    summary,
    unjudged,
)
from layerdiff.wording.say import Words, explain, say


def finding_of(fact: FindingFact) -> Finding:
    words, cure = explain(fact), fact.pass_cure
    # A cure that was seen to work outranks the advice of the finding's kind. A workaround came after it, and is finer.
    has_workaround = isinstance(fact, HiddenFault) and fact.workaround is not None
    if cure and not has_workaround:
        words = Words(words.message, bisect.advice_for(cure), bisect.code_of(cure))
    return Finding(
        cause=fact.cause,
        nodes=list(fact.nodes),
        message=words.message,
        advice=words.advice,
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
        cost=fact.impact.size if fact.impact else None,
        commands=list(words.commands),
    )


def choices_of(session: Session) -> list[str]:
    return choices.sentences_for(session.choices)


def _numbered_finding(fact: FindingFact, numbering: Numbering) -> Finding:
    return dataclasses.replace(finding_of(fact), sample=numbering.number_of(fact.sample))


def _numbered_layer(row: Layer, numbering: Numbering) -> Layer:
    if row.worst is None or numbering.chosen is None:
        return row
    return dataclasses.replace(row, worst=dataclasses.replace(row.worst, sample=numbering.number_of(row.worst.sample)))


def report_of(command: str, session: Session, diagnosis: Diagnosis) -> Report:
    """Its samples have the user's numbers, also where the session holds only a few."""
    options, stages, numbering = session.options, diagnosis.stages, session.numbering
    judged = session.candidate.model if session.quantized else session.model
    return Report(
        command=command,
        model=session.model.label,
        verdict=diagnosis.verdict,
        summary=" ".join(say(each) for each in (diagnosis.summary, diagnosis.versions) if each),
        findings=[_numbered_finding(each, numbering) for each in diagnosis.findings],
        notes=[say(each) for each in diagnosis.notes],
        candidate=session.candidate.traits.side,
        reference=session.reference.traits.side,
        samples=numbering.total,
        tolerance=Tolerance(*options.tolerance),
        max_error=None if options.tolerance_given else options.max_error,
        setup=choices_of(session),
        first_divergence=diagnosis.first_divergence,
        outputs=list(diagnosis.outputs),
        worst=diagnosis.worst,
        past_limit=list(diagnosis.past_limit),
        metrics=list(diagnosis.metrics),
        other_metrics=list(diagnosis.other_metrics),
        generation=diagnosis.generation,
        padding=list(session.workspace.padding or ()),
        layer_samples=None if numbering.chosen is None else list(numbering.chosen),
        allowed=[_numbered_finding(each, numbering) for each in diagnosis.allowed],
        unjudged=list(diagnosis.unjudged),
        unverified=list(diagnosis.unverified),
        unobserved=list(diagnosis.unobserved),
        handed_over={provider: list(nodes) for provider, nodes in diagnosis.handed_over.items()},
        emulated=dict(diagnosis.emulated),
        stages={"PyTorch to ONNX": stages.export, "ONNX to the candidate": stages.runtime} if stages else {},
        pairing=diagnosis.pairing,
        quantizers=list(diagnosis.quantizers),
        steps=[say(each) for each in diagnosis.steps],
        builds=session.builds,
        inside=[_numbered_layer(row, numbering) for row in diagnosis.inside],
        layers=[_numbered_layer(row, numbering) for row in diagnosis.layers],
        candidate_model=None if options.candidate_model is None else session.candidate.model.label,
        unobserved_activations=[name for name in diagnosis.unobserved if name not in judged.static],
    )
