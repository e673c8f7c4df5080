"""What honest rounding would cost the outputs, to set beside what a GPU's run did cost."""

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.job import Job
from layerdiff.backends.emulate import emulated
from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.graph.retype import narrow_formats
from layerdiff.numerics.formats import is_unquantized_float


def costs(evidence: Evidence) -> dict[str, float]:
    """In the engine's precision, or in each where that is unknown."""
    job, candidate = evidence.job, evidence.job.candidate
    blind = not candidate.traits.live and all(name in job.model.outputs for name in evidence.totals)
    precisions = ["tf32", "fp16", "bf16"] if blind or candidate.backend.name == "engine" else [evidence.format.name]
    reference, found = final(job.reference), {}
    names = [name for name in evidence.outputs if is_unquantized_float(reference.get(name))]
    for precision in precisions if names else ():
        job.progress("Emulating the rounding")
        if results := outputs(job, precision):
            found[precision] = max(evidence.tally(name, results, reference).rel_l2 for name in names)
    return found


def outputs(job: Job, precision: str) -> Store | None:
    """None where there is nothing to learn: the CPU was the candidate, or the model itself says how it rounds."""
    if job.candidate.traits.gpu is False or job.quantized or narrow_formats(job.model) or precision == "fp32":
        return None
    if precision not in job.emulations:
        try:
            job.emulations[precision] = job.oracle.run(emulated(job.model, precision, job.scratch), job.inputs)
        except RunFailure:
            job.emulations[precision] = None
    return job.emulations[precision]
