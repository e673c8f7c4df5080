"""The pieces of the terminal views."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.core.report import Layer
from layerdiff.views import comparison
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


def test_rounded_constants_leave_the_table_to_the_nodes_that_compute():
    layers = [Layer(f"epsilon{at}", "Constant", f"e{at}", own_error=1e-3) for at in range(10)]
    layers += [Layer(f"sum{at}", "Add", f"s{at}", own_error=1e-4) for at in range(10)]
    b = Builder()
    report = compare(b.model(b("Relu", b.input("x", [4]))), {"x": b.normal(4)}, candidate="ort")
    text = io.StringIO()
    comparison.show(Screen(Console(file=text, width=120)), replace(report, layers=layers))
    assert "sum0" in text.getvalue() and "epsilon" not in text.getvalue()
