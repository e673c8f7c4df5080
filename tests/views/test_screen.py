"""The pieces of the terminal views."""

import io

import pytest
from rich.console import Console

from layerdiff.views.screen import Screen


@pytest.mark.parametrize(
    "name", ["/a/very/long/way/down/to/the/encoder/layers.11/attention/output/dense/MatMul", "x" * 90]
)
def test_a_shortened_name_keeps_its_mark_and_indent(name):
    text = io.StringIO()
    screen = Screen(Console(file=text, width=50))
    screen.table(["  node", "op"], [([f"✗ {name}", "Add"], ""), ([f"  {name}", "Add"], "")])
    _, marked, plain = text.getvalue().splitlines()
    assert (marked[:2], plain[:2]) == ("✗ ", "  ") and marked[2:] == plain[2:]
    assert "…" in marked and marked.endswith(f"{name[-6:]}  Add") and len(marked) <= 50
