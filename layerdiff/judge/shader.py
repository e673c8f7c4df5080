"""Whether a side of unknown origin rounds each step in FP16, as a shader does and a tensor core does not.

A small fault has the size of that error. But it stands out among nodes of its kind, and a way to compute does not.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping

from layerdiff.core.vocabulary import Precision
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Judgement
from layerdiff.judge.stretch import Stretch

# Times the typical error of its kind. A sum's grows as the root of its length, and one layer's lengths are 4 to 1.
_STANDS_OUT = 2.5


def is_the_rule(explained: Collection[str], judged: Mapping[str, Judgement], stretches: Mapping[str, Stretch]) -> bool:
    """`explained` are the suspects that a shader's arithmetic would clear. A node without peers cannot stand out."""
    errors_by_kind: dict[str, dict[str, float]] = defaultdict(dict)
    for name, judgement in judged.items():
        if judgement.own_error is not None and (name in explained or judgement.arithmetic is Precision.FP16):
            node = stretches[name].last
            errors_by_kind["product" if node.has(Trait.PRODUCT) else node.op][name] = judgement.own_error
    for errors in errors_by_kind.values():
        suspects = [error for name, error in errors.items() if name in explained]
        if suspects and statistics.median_low(suspects) <= _STANDS_OUT * statistics.median_low(errors.values()):
            return True
    return False
