"""An error that may be rounding, for all that its size says, is none if one small change takes it away."""

from dataclasses import replace

from layerdiff.core.vocabulary import SIXTEEN_BIT
from layerdiff.judge.as_if.search import Search
from layerdiff.judge.judgement import Judgement, Reason, Status, Why
from layerdiff.judge.trace import JudgedTrace

_MOST_SEARCHED = 2  # in a healthy run in an undeclared format, every stretch is in doubt, and every search in vain


def settle_doubts(judged: JudgedTrace) -> dict[str, Judgement]:
    """The new judgements of those that turn out to be faults."""

    def is_in_doubt(each: Judgement) -> bool:
        return each.reason == Reason(Why.BORDERLINE) or (each.presumed and each.arithmetic in SIXTEEN_BIT)

    search, settled = Search(), {}
    for name in judged.having(is_in_doubt)[:_MOST_SEARCHED]:
        if (found := search.find(judged, name)) and found.is_decisive:
            fault = replace(judged.judgements[name], status=Status.FAULT, reason=None, presumed=False)
            settled[name] = replace(fault, arithmetic=None, detail=None, event=None)
    return settled
