"""The README of a reproducer."""

import platform

import onnx
import polygraphy

from layerdiff.core.report import Finding, Reproducer, Side
from layerdiff.core.text import count, printable
from layerdiff.graph.model import Node


def bug_report(side: Side, reproducer: Reproducer, subject: Finding | Node) -> str:
    """`subject` is a node only if that has no finding."""
    message = subject.message if isinstance(subject, Finding) else f"{subject} has no finding."
    status = (
        "This command was run, and it fails:" if reproducer.verified else "This command has **not** been seen to fail:"
    )
    far = side.interpreter
    python = far.python if far else platform.python_version()
    system = far.platform if far else f"{platform.system()} {platform.machine()}"
    lines = [
        f"# {side.title}: a wrong result from {count(len(reproducer.nodes), 'node')}",
        "",
        f"    {printable(message)}",
        "",
        "## To reproduce",
        "",
        status,
        "",
        f"    {printable(reproducer.command)}",
        "",
        "`model.onnx` is cut from a larger model, and `inputs.json` holds the values that reached it there. "
        "If it runs,",
        "`expected.json` holds the right result and `actual.json` the one that was observed, in Polygraphy's format.",
        "",
        "## Versions",
        "",
        f"- {side.title}",
        f"- ONNX {onnx.__version__}, Polygraphy {polygraphy.__version__}",
        *(f"- Provider option `{printable(key)}={printable(value)}`" for key, value in side.options.items()),
        f"- Python {python} on {system}",
    ]
    if isinstance(subject, Finding) and subject.level:
        lines += [
            "",
            "## Optimizer",
            "",
            f"- Lowest failing level: {subject.level}",
            f"- Right with these off: {', '.join(subject.passes) or 'none found'}",
        ]
    return "\n".join(lines) + "\n"
