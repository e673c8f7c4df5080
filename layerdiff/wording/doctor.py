"""What `doctor` concludes."""

from collections.abc import Sequence

from layerdiff.core.answers import DoctorReport
from layerdiff.core.report import Report
from layerdiff.core.text import count, listing, quoted, relative
from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.specimens import Kind

TF32_IS_OFF = "NVIDIA_TF32_OVERRIDE=0 is set, so TF32 is off, whatever it is where the model ships."


def commands_are_for(host: str) -> str:
    return f"Run these commands on {host}, or in the container that has this Python."


def summary_of(candidates: Sequence[str], *, is_far: bool) -> str:
    if is_far:
        usable = f"You can use {listing(candidates, len(candidates))}" if candidates else "No runtime works"
        return f"{usable} in that interpreter."
    if not candidates:
        return "ONNX Runtime does not work, and every comparison needs it."
    return f"You can use {listing([*candidates, 'saved outputs'], len(candidates) + 1)} as --candidate."


def specimen_title(kind: str, precision: Precision) -> str:
    what = {Kind.HEALTHY: "a healthy model", Kind.FAULT: "a planted fault", Kind.OVERFLOW: "a square past 65,504"}
    return f"{what[Kind(kind)]} in {precision.upper()}"


def answer_of(report: Report) -> str:
    if found := [f"{x.cause} at {quoted(x.nodes, 2)}" if x.nodes else x.cause for x in report.findings]:
        return listing(found)
    return f"{report.verdict}, off by {relative(max((each.rel_l2 or 0.0 for each in report.outputs), default=None))}"


def not_recorded(error: OSError) -> str:
    return f"No recording could be written here: {error.strerror}. Run it again in another folder."


def selftest_summary(report: DoctorReport, runtime: str) -> str:
    ran = [each for each in report.selftest if each.holds is not None]
    if not ran:
        return f"{runtime} ran none of the models."
    skipped = listing(dict.fromkeys(each.precision.upper() for each in report.selftest if each.holds is None))
    untested = f" It did not run all of those in {skipped}, so that is untested." if skipped else ""
    if not (wrong := [each for each in ran if not each.holds]):
        return f"On {runtime}, all {len(ran)} verdicts are the expected ones.{untested}"
    attach = (
        f" Attach {report.recording} to a report. It holds those runs, the names of your runtime and device, and none "
        "of your models. Nothing was sent."
    )
    return (
        f"On {runtime}, {len(wrong)} of {count(len(ran), 'verdict')} {'is' if len(wrong) == 1 else 'are'} not the "
        f"expected, so either it has a fault or layerdiff misjudges it.{untested}{attach if report.recording else ''}"
    )
