"""ONNX Runtime's integer kernels, where they overflow 16 bits: on x86 without VNNI."""

from layerdiff.analysis.evidence import final
from layerdiff.analysis.findings.case import Case, quoted
from layerdiff.analysis.replay.integers import SATURATED
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding
from layerdiff.core.text import figure
from layerdiff.data.store import Store
from layerdiff.graph.quantizers import is_quantized

_ADVICE = (
    'Quantize with reduce_range=True or unsigned weights, or set the session option "session.x64quantprecision" to "1".'
)


def without_saturation(case: Case) -> Store | None:
    """If switching to exact kernels changes the outputs, says what saturation costs and returns the exact ones."""
    evidence = case.evidence
    job, sweep = evidence.job, evidence.candidate
    seen = sweep.having(lambda each: each.detail == SATURATED)
    exact = None
    if job.candidate.backend.name == "ort" and is_quantized(job.candidate.model):
        try:
            exact = job.candidate.backend.run(job.candidate.model, job.inputs, exact_integers=True)
        except RunFailure:
            exact = None
    costs = (
        {name: evidence.tally(name, final(job.candidate), exact).rel_l2 for name in evidence.outputs} if exact else {}
    )
    cost = max(costs.values(), default=0.0)
    if not seen and not cost:
        return None
    nodes = [sweep.units[name].last.name for name in seen]
    where = quoted(nodes) or "the integer kernels that the Q/DQ nodes are fused into"
    message = f"On x86 without VNNI, ONNX Runtime adds 8-bit products in 16 bits. Those sums saturate in {where}."
    message += f" That moves the outputs by {figure(cost)}." if cost else ""
    past = [name for name in evidence.past_limit if costs.get(name, 0) > job.options.max_error]
    if past and not job.quantized:
        case.findings.append(Finding("overflow", nodes[:1], message, _ADVICE, tensor=next(iter(seen), past[0])))
        case.accounted.update(past)
    else:
        case.notes.append(f"{message} {_ADVICE}")
    evidence.coarse = True
    return exact if cost else None
