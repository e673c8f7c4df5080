from pathlib import Path

import numpy as np
import pytest

from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.guards import dead_guards
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import BF16, FP16
from tests.support import parsed

ROOT = "s = Mul(x, x) a = Add(s, c) r = Sqrt(a) i = Reciprocal(r) m = Mul(x, i) y = Tanh(m)"
NORMALIZE = "n = ReduceL2(x) k = Clip(n, c) d = Div(x, k) y = MatMul(d, x)"
LOGIT = 'k = Clip(x, "", c) rest = Sub(one, k) y = Log(rest)'


@pytest.mark.parametrize(
    ("text", "constant", "fmt", "protected"),
    [
        (ROOT, 1e-12, FP16, "s a r i m"),
        (ROOT, 1e-6, FP16, ""),
        (ROOT, 1e-12, BF16, ""),
        (NORMALIZE, 1e-12, FP16, "n k d"),
        (NORMALIZE, 1e-4, FP16, ""),
        ("a = Add(x, c) i = Reciprocal(a) y = Mul(x, i)", 1e-6, FP16, "a i y"),  # it is held, and its reciprocal is not
        ("a = Add(x, c) i = Reciprocal(a) y = Mul(x, i)", 1e-4, FP16, ""),
        ("a = Max(x, c) y = Log(a)", 1e-10, FP16, "a y"),
        ("a = Add(x, c) y = Tanh(a)", 1e-10, FP16, ""),  # it guards nothing
        ("a = Add(x, c) rest = Sub(a, one) y = Log(rest)", 1 + 1e-6, FP16, ""),  # a term of that size is a bias
        (LOGIT, 1 - 1e-6, FP16, "k rest y"),
        (LOGIT, 0.999, BF16, "k rest y"),
        (LOGIT, 0.999, FP16, ""),
        ("small = Less(x, c) y = Where(small, one, x)", 1e-12, FP16, "small"),
        ("small = Less(x, c) y = Where(small, one, x)", 1e-5, FP16, ""),
        ("hidden = Less(x, one) masked = Where(hidden, c, x) y = Softmax(masked)", -3e38, FP16, ""),
    ],
)
def test_which_guards_a_format_defeats(text, constant, fmt, protected):
    proto = parsed(f"(float[4,4] x) => (float[4,4] y) {{{text}}}", c=np.float32(constant), one=np.float32(1))
    guards = dead_guards(AllGraphs(Model(proto, Path(), "m")), fmt)
    assert list(dict.fromkeys(node.outputs[0] for each in guards for node in each.nodes)) == protected.split()
