"""One thing that is wrong at one node."""

from collections.abc import Iterable
from dataclasses import dataclass

from layerdiff.analysis.findings.case import quoted
from layerdiff.core.report import Finding


@dataclass
class Problem:
    cause: str
    node: str | None
    op: str
    what: str  # completes 'Conv "name" ...', or stands alone without a node
    advice: str
    opset: int | None = None  # the lowest in which the node is valid as it stands
    risk: bool = False  # only a note
    tensor: str | None = None  # whose declaration is wrong


def grouped(problems: Iterable[Problem]) -> list[Finding]:
    """The same problem in many nodes of one operator is one finding."""
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    for each in problems:
        groups.setdefault((each.cause, each.op, each.what, each.advice), []).extend(filter(None, [each.node]))
    findings = []
    for (cause, op, what, advice), nodes in groups.items():
        nodes = list(dict.fromkeys(nodes))
        message = f'{op} "{nodes[0]}" {what}' if nodes else what
        findings.append(
            Finding(cause, nodes, message + (f" Likewise {quoted(nodes[1:])}." if nodes[1:] else ""), advice)
        )
    return findings
