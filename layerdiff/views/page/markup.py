"""HTML from text. Whatever is not `Html` is escaped, so a name from a model can only ever be text."""

import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from layerdiff.core.text import printable
from layerdiff.wording.terms import TERMS

_OPEN_ROWS = 10  # of a long table; the others are one click away


class Html(str):
    """Markup that was made here."""


def join(*children: str | Iterable[str] | None) -> Html:
    parts = []
    for child in filter(None, children):
        if isinstance(child, str):
            parts.append(child if isinstance(child, Html) else html.escape(printable(child)))
        else:
            parts.append(join(*child))
    return Html("".join(parts))


def tag(name: str, *children: str | Iterable[str] | None, **attributes: object) -> Html:
    """`data_label` is written as data-label, and `class_` as class. An attribute that is None is left out."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{join(*children)}</{name}>")


def about(cost: str) -> str:
    """In small type, a screen's ~ for an estimate reads as a minus."""
    return cost.replace("~", "≈")


def prose(sentence: str) -> Html:
    """A browser would break a line at the minus of an exponent."""
    pieces = re.split(r"(\d[\d.]*e-\d+)", sentence)
    return join(tag("span", piece, class_="figure") if number % 2 else piece for number, piece in enumerate(pieces))


def node_link(node: str, text: str | None = None) -> Html:
    return tag("a", text or node, href=f"#node={quote(printable(node))}")


def copyable(command: str) -> Html:
    button = tag("button", "Copy", type="button", class_="copy", aria_label=f"Copy {command}")
    return tag("span", tag("code", command), button, class_="command")


def with_commands(sentence: str, commands: Sequence[str]) -> Html:
    """Only these become code. A name in the sentence may look like a command too."""
    if not commands:
        return prose(sentence)
    pieces = re.split(f"`({'|'.join(map(re.escape, commands))})`", sentence)
    return join(copyable(piece) if number % 2 else prose(piece) for number, piece in enumerate(pieces))


def facts(pairs: Iterable[tuple[str, str | Iterable[str] | None]], kind: str = "facts") -> Html:
    items = [tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs if value]
    return tag("dl", items, class_=kind) if items else Html()


def terms(*names: str | None) -> Html:
    return facts(((name, TERMS[name]) for name in dict.fromkeys(names) if name), "terms")


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    """Each cell carries its head, which a narrow window shows in place of the row of heads."""

    def line(cells: Sequence[str]) -> Html:
        return tag("tr", (tag("td", cell, data_label=head) for head, cell in zip(heads, cells, strict=True)))

    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in heads)))
    return tag("table", head, tag("tbody", map(line, rows))) if rows else Html()


def long_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    rest = rows[_OPEN_ROWS:]
    return join(table(heads, rows[:_OPEN_ROWS]), folded(f"The other {len(rest):,}", table(heads, rest)))


def folded(summary: str, *content: str | Iterable[str] | None) -> Html:
    inside = join(*content)
    return tag("details", tag("summary", summary), inside) if inside else Html()


def items(lines: Iterable[str]) -> Html:
    listed = [tag("li", each if isinstance(each, Html) else prose(each)) for each in lines]
    return tag("ul", listed) if listed else Html()
