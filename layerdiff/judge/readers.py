"""The witness `readers`: do the nodes that read a suspect fit the value that was returned, or the right one?"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from layerdiff.judge.judgement import Judgement, Status
from layerdiff.judge.stretch import Stretch

# Times. Two faults in a row add up, so from further up the second is no nearer. A reader of another value is.
NEARER = 3
_STEPS_ONE_BY_ONE = 4  # a converter moves a name along the few nodes that it folds
_ROUNDS = 8  # after those, each takes in all the suspects that follow
_GROSS = 0.1  # own error; a name that means another tensor is off by about its whole size


@dataclass(frozen=True)
class Bypass:
    """These tensors are not what their readers read: from further up, the readers are sound."""

    dropped: Sequence[str]
    stretches: Sequence[Stretch]
    results: Sequence[dict[str, Judgement]]


class Readers:
    """`across` gives a stretch from above some tensors, `error_of` its own error, and `judge` its judgements."""

    def __init__(
        self,
        stretches: Collection[Stretch],
        judgements: Mapping[str, Judgement],
        outputs: Collection[str],
        across: Callable[[Stretch, Collection[str]], Stretch],
        error_of: Callable[[Stretch, str], float],
        judge: Callable[[Sequence[Stretch]], list[dict[str, Judgement]]],
    ) -> None:
        self._judgements, self._outputs = judgements, outputs
        self._across, self._error_of, self._judge = across, error_of, judge
        self._readers: dict[str, list[Stretch]] = defaultdict(list)
        self._hopeless: set[str] = set()  # inside a long attempt that failed
        for stretch in stretches:
            for name in stretch.sources:
                self._readers[name].append(stretch)

    def bypass(self, first: str) -> Bypass | None:
        """Leave out this suspect, and ever more after it, until the readers are sound from further up."""
        nearest = [first, *self._suspects_among(self._following([first]))]
        gross = first not in self._hopeless and not all((self._judgements[x].own_error or 0) < _GROSS for x in nearest)
        if not self._is_followed_by_a_suspect(first, _STEPS_ONE_BY_ONE if gross else 1):
            return None
        dropped = [first]
        for step in range(_ROUNDS if gross else _STEPS_ONE_BY_ONE):
            if step >= _STEPS_ONE_BY_ONE:
                self._take_in_suspects(dropped)
                self._hopeless.update(dropped)
            following = self._following(dropped)
            suspects = self._suspects_among(following)
            if any(name in self._outputs for name in dropped) or not following or not (suspects or gross):
                return None
            joined = [self._across(each, dropped) for each in following]
            targets = [(each, name) for each in joined for name in each.targets]
            # What is made from a tensor that was never written may be as empty, and so look sound.
            failing = [name for each, name in targets if gross and name not in suspects and self._departs(each, name)]
            failing = failing or [name for each, name in targets if name in suspects and not self._nears(each, name)]
            if not failing:
                results = self._judge(joined)
                failing = [name for each in results for name in each if each[name].status is not Status.SOUND]
                if not failing:
                    return Bypass(dropped, joined, results) if suspects else None
            dropped += failing
        return None

    def _is_followed_by_a_suspect(self, first: str, steps: int) -> bool:
        passed = [first]
        for _ in range(steps):
            following = self._following(passed)
            if self._suspects_among(following):
                return True
            passed += [name for each in following for name in each.targets]
        return False

    def _following(self, dropped: Collection[str]) -> list[Stretch]:
        gone = set(dropped)
        found = {id(each): each for name in dropped for each in self._readers[name] if gone.isdisjoint(each.targets)}
        return [each for each in found.values() if all(name in self._judgements for name in each.targets)]

    def _suspects_among(self, stretches: Sequence[Stretch]) -> list[str]:
        return [name for each in stretches for name in each.targets if self._judgements[name].status is Status.FAULT]

    def _take_in_suspects(self, dropped: list[str]) -> None:
        while more := [name for name in self._suspects_among(self._following(dropped)) if name not in self._outputs]:
            dropped += more

    def _nears(self, joined: Stretch, name: str) -> bool:
        before = self._judgements[name].own_error or 0.0
        return NEARER * self._error_of(joined, name) < before

    def _departs(self, joined: Stretch, name: str) -> bool:
        return self._error_of(joined, name) > max(_GROSS, NEARER * (self._judgements[name].own_error or 0.0))
