"""A cure as TensorRT sees it: what the kept nodes ran in, how fast it is, and the flags that pin them."""

import contextlib
from collections.abc import Sequence

from layerdiff.analysis import observe
from layerdiff.analysis.findings.case import quoted
from layerdiff.analysis.job import Job, Subject
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.backends.trt import TensorRT
from layerdiff.core.answers import FixReport
from layerdiff.core.errors import RunFailure
from layerdiff.core.text import command
from layerdiff.graph.model import Model


def measure(job: Job, report: FixReport, cure: Model, all_low: Model | None) -> None:
    """Straight after the build that verified `cure`."""
    backend = job.candidate.backend
    assert isinstance(backend, TensorRT)
    built = backend.last
    report.latency_ms = {"fixed": built.latency or 0.0}
    for name, model in (("fp32", job.model), (report.precision, all_low)):
        job.progress(f"Timing the model in {name.upper()}")
        with contextlib.suppress(RunFailure):
            if model:
                job.build(model=model, timed=True)
            report.latency_ms[name] = (backend.last if model else built).latency or 0.0
    if report.latency_ms["fixed"] >= report.latency_ms.get("fp32", float("inf")):
        report.notes.append("It is no faster than FP32 at these shapes. `layerdiff inspect --profile` shows why.")
    if report.precision == "int8":
        return
    for kept in report.kept:
        types = {each.type for layer in built.described if kept.node in layer.nodes for each in layer.inputs}
        kept.ran_in = "fp32" if types == {"fp32"} else None
    if unsure := [kept for kept in report.kept if kept.ran_in is None]:
        # A fused layer shows only the types at its edge, so the numbers have to tell.
        job.progress("Checking the kept nodes' arithmetic")
        subject = job.candidate = Subject("candidate", backend, cure)
        tensors = {kept.node: cure.by_name[kept.node].writes[0] for kept in unsure}
        markable = set(backend.markable(cure))
        observe.observe(job, subject, [name for name in tensors.values() if name in markable])
        sweep = Sweep(job, subject, cure)
        sweep.judge()
        for kept in unsure:
            if (judgement := sweep.judgements.get(tensors[kept.node])) and judgement.status == "sound":
                kept.ran_in = judgement.arithmetic if judgement.coarse else "fp32"
    if doubtful := [kept.node for kept in report.kept if kept.ran_in not in ("fp32", "tf32")]:
        report.notes.append(
            f"The engine does not show that {quoted(doubtful)} ran in FP32, though it meets the target."
        )


def tf32_note(on_gpu: bool) -> str:
    if on_gpu:
        return "Products that are kept in FP32 may run in TF32, TensorRT's default. The cure was verified that way."
    return "Products are kept in FP32, and were verified without TF32. Build with --noTF32, or verify on the GPU."


def pinning_flags(model: Model, precision: str, kept: Sequence[str]) -> dict[str, str]:
    """For the FP32 model in a TensorRT that still has builder flags. Its layers have the ONNX nodes' names."""
    trtexec, polygraphy = [f"--{precision}"], [f"--{precision}"]
    if kept:
        nodes = sorted((model.by_name[name] for name in kept if name in model.by_name), key=lambda node: node.index)
        pinned = ",".join(f"{node.name}:fp32" for node in nodes)
        trtexec += ["--precisionConstraints=obey", f"--layerPrecisions={pinned}", f"--layerOutputTypes={pinned}"]
        polygraphy += ["--precision-constraints", "obey", "--layer-precisions"]
        polygraphy += [f"{node.name}:float32" for node in nodes]
    return {
        "trtexec": command("trtexec", f"--onnx={model.label}", *trtexec),
        "polygraphy": command("polygraphy", "run", model.label, "--trt", *polygraphy),
    }
