"""A look inside the unchanged engine, through TensorRT's unfused debug tensors."""

from layerdiff.analysis.evidence import Evidence
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Layer, Report
from layerdiff.core.text import count, figure


def look(evidence: Evidence, report: Report, hidden: Finding | None) -> None:
    job, model = evidence.job, evidence.model
    job.progress("Looking inside the unmarked engine")
    try:
        store = job.build(debug=True)
    except RunFailure:
        report.steps.append("The engine did not build with its unfused tensors exposed.")
        return
    reference = job.reference.trace
    for name in model.tensors:
        # An engine may pad or transpose a tensor for its own use; such a one is not compared.
        if name in store and name in reference and store.shape(name) == reference.get(name).shape:
            node = model.producer[name]
            report.inside.append(Layer(node.name, node.op, name, **evidence.tally(name, store, reference).figures()))
    if not report.inside:
        return
    worst = max(report.inside, key=lambda row: row.rel_l2 or 0)
    step = (
        f"Inside the unmarked engine, {count(len(report.inside), 'tensor')}: "
        f'the largest error is {figure(worst.rel_l2)}, at "{worst.node}".'
    )
    if hidden:
        limit = min(evidence.outputs[str(hidden.tensor)].rel_l2, 1.0) / 4
        departed = next((row for row in report.inside if not (row.rel_l2 or 0) <= limit), None)
        step += f' It first goes wrong at or before "{departed.node}".' if departed else ""
    report.steps.append(step)
