"""Every fact has words, also those that only a GPU or a rare model brings about."""

import importlib
import pkgutil
import typing

import numpy as np
import pytest
from onnx import helper

import layerdiff
from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.check import problems
from layerdiff.diagnosis.facts import Fact, FindingFact, PassCure
from layerdiff.diagnosis.rules.hidden import HiddenFault, Repeats, Workaround
from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Reason, Why
from layerdiff.wording.check import findings_of
from layerdiff.wording.phrases import because
from layerdiff.wording.report import finding_of
from layerdiff.wording.say import explain, say

for package in ("diagnosis", "wording"):
    path = [f"{layerdiff.__path__[0]}/{package}"]
    for module in pkgutil.walk_packages(path, f"layerdiff.{package}."):
        importlib.import_module(module.name)


@pytest.mark.parametrize(("base", "function"), [(Fact, say), (FindingFact, explain)])
def test_each_kind_of_fact_is_registered(base, function):
    kinds = base.__subclasses__()
    assert len(kinds) > 10 and [kind for kind in kinds if kind not in function.registry] == []


def test_each_reason_has_its_own_phrase():
    assert len({because(Reason(why, "x", ((1,), (2,)))) for why in Why}) == len(Why)


def test_each_defect_has_its_own_message():
    examples = {str: "name", int: 2, float: 1.5, bool: True, typing.Any: np.dtype("int8"), int | None: 3}
    defects = [*problems.Plain, problems.OtherOpset(problems.Plain.NOT_IN_OPSET, 13, 11)]
    for kind in set(typing.get_args(problems.Defect)) - {problems.Plain, problems.OtherOpset}:
        defects.append(kind(*(examples[hint] for hint in typing.get_type_hints(kind).values())))
    node = Node(helper.make_node("Conv", [], [], "conv"))
    found = findings_of(
        problems.Problem(Cause.INVALID, None if isinstance(each, problems.VersionRefused) else node, each)
        for each in defects
    )
    assert len({each.message for each in found}) == len(defects) and all(each.advice for each in found)


def hidden(**more):
    return finding_of(HiddenFault(tensor="y", plain_error=0.5, marked_error=1e-3, live=True, has_passes=False, **more))


def test_a_fault_that_comes_and_goes():
    racing, other_build = hidden(repeats=Repeats(8, 1e-3, 0.5)), hidden(repeats=Repeats(8, 1e-3, 1.1e-3))
    assert racing.message.endswith("is off by 1.0e-03 to 5.0e-01, so a kernel races.")
    assert other_build.message.endswith("a second build is off by only 1.1e-03.")
    assert racing.advice.startswith("Test each engine") and hidden().advice == "`layerdiff bisect` finds the region."


def test_the_finest_cure_is_the_advice():
    level = PassCure("ALL", "level = BASIC")
    assert (hidden(pass_cure=level).advice, hidden(pass_cure=level).level) == ("Set `level = BASIC`.", "ALL")
    marked = hidden(pass_cure=level, cured_by_marking=["t"], workaround=Workaround(0.5, "w.onnx"), nodes=["a"])
    assert marked.advice == 'Returning "t" as an output cures it (was 5.0e-01). w.onnx is that model.'
    assert marked.message.endswith('marking breaks it. It lies in 1 node: "a".')


def test_a_name_that_reads_like_a_sentence_changes_nothing():
    assert hidden(nodes=[" It lies in "]).message.startswith(hidden().message)
