"""The search for the inputs that saved tensors were really made from: screen on one sample, and confirm on all."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import COARSE_FLOATS, Precision
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import SideEvidence
from layerdiff.diagnosis.honest import LARGEST_EMULATED, OTHER_FP32
from layerdiff.diagnosis.input_guesses import Guess, Mistake, combined_mistakes, single_mistakes
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.ledger import Ledger
from layerdiff.graph.cut import cut, declare_tensor, sources
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model
from layerdiff.graph.nested import may_never_end
from layerdiff.graph.operators import Trait
from layerdiff.judge.decide import judge_stretch
from layerdiff.judge.judgement import Status
from layerdiff.judge.replay import decides
from layerdiff.judge.stretch import LONG_STRETCH, Stretch
from layerdiff.numerics.formats import Array, is_unquantized_float, storage, varied
from layerdiff.numerics.likeness import bits_foretold, nearest_order
from layerdiff.numerics.stats import distance
from layerdiff.session.emulation import Emulations
from layerdiff.session.session import Session

FAR_NEARER = 5  # times; in BF16 a deep network errs by 0.02, and a mild mistake such as BGR may cost only 0.15
_MOST_GUESSES = 80  # of single mistakes, and again of combined ones; each costs a run of one sample
_MOST_ORDERED = 256  # samples or rows; each is compared with each
_MOST_FITTING = 3  # guesses; a result that more of them give hardly depends on its input
_TOLD_APART = 2  # times; of two guesses within rounding, the one that leaves so much more is not what was fed
_SAME_INPUTS = 1e-5  # two ways to one input differ by FP32 rounding, magnified where a mean cancels
_LEAST_BITS = 16  # so that of a hundred wrong guesses, one fits by chance in fewer than one search of 500
# Times the ledger's limit, which here every sample must meet, on inputs far from the usual range. A format that is only
# presumed gets none: it would excuse a near miss in FP32.
_MARGIN = 2


@dataclass(frozen=True)
class Fit:
    """A guess that reproduces these tensors to within `left`, where the given inputs leave `before`."""

    guess: Guess
    tensors: Sequence[str]
    left: float
    before: float


def read_inputs(stretch: Stretch, inputs: Store) -> list[str]:
    """The model's inputs whose values this stretch reads."""
    nodes = [node for node in stretch.working if not node.has(Trait.READS_SHAPE)]
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name in inputs))


class InputSearch:
    """`stretches` are all that read the inputs on one side, by the tensor that each ends in. Some are `wrong`."""

    def __init__(
        self, session: Session, side: SideEvidence, stretches: Mapping[str, Stretch], wrong: Sequence[str]
    ) -> None:
        self._session, self._side, self._stretches, self._wrong = session, side, stretches, wrong
        self._given = session.inputs
        self._reads = {name: read_inputs(stretch, self._given) for name, stretch in stretches.items()}
        self._holders = {
            name: stretch.store
            for stretch in stretches.values()
            for name in stretch.sources
            if name in stretch.store and name not in stretches and name not in self._given
        }

    def run(self) -> list[Fit]:
        """The guesses that fit equally well, the best first. Mostly there is one, or none."""
        try:
            sample = self.worst_sample
        except RunFailure:
            return []
        read = {name for tensor in self._wrong for name in self._reads[tensor]}
        names = [name for name in self._given.names if name in read]
        # Other values could take any time or room. Another order of the same ones cannot.
        names = [] if may_never_end(self._part) else [name for name in names if not _sets_a_size(self._part, name)]
        singles = itertools.chain(self._reorderings(), single_mistakes(self._given, names, sample))
        for guesses in (singles, combined_mistakes(self._given, names, sample)):
            likely = self._screen(list(itertools.islice(self._distinct(guesses), _MOST_GUESSES)))
            if fits := [fit for guess in likely[: _MOST_FITTING + 1] if (fit := self._confirm(guess))]:
                return _equally_good(fits)
        return []

    @cached_property
    def worst_sample(self) -> int:
        return max(self._session.samples, key=lambda each: self._error(self._wrong, each, self._unchanged, each))

    @cached_property
    def _part(self) -> Model:
        """The nodes of the stretches. What else they read is fed as the side returned it."""
        model, tensors = self._side.model, list(self._stretches)
        nodes = model.behind(tensors, self._holders.__contains__)
        holders = {name: self._holders.get(name, self._given) for name in sources(model, nodes)}
        declared = [
            declare_tensor(name, model.specs[name].dtype or holder.get(name).dtype, holder.common_shape(name))
            for name, holder in holders.items()
            if name in holder
        ]
        piece = cut(model, nodes, declared, [])
        return model.derive(mark(piece, tensors, typed=True))

    @cached_property
    def _unchanged(self) -> Store:
        samples = ((each, self._given.sample(each)) for each in self._session.samples)
        return self._session.experiment(self._part, self._feeds(samples))

    def _feeds(self, samples: Iterable[tuple[int, Mapping[str, Array]]]) -> Store:
        """Each of these sets of inputs, with what else the part reads in that sample."""
        specs = self._side.model.specs

        def completed(sample: int, inputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
            yield from inputs.items()
            for name, holder in self._holders.items():
                value = holder.get(name, sample)
                yield name, value.astype(specs[name].dtype or value.dtype, copy=False)

        return Store.write(self._session.scratch.new("guesses"), itertools.starmap(completed, samples))

    def _seen(self, name: str, sample: int) -> Array:
        return self._stretches[name].store.get(name, sample)

    def _readers(self, guess: Guess) -> list[str]:
        return [name for name, read in self._reads.items() if not set(read).isdisjoint(guess.inputs)]

    def _error(self, tensors: Sequence[str], sample: int, run: Store, place: int) -> float:
        """How far the result in this place of a run is from what was seen in this sample."""
        return max(distance(run.get(name, place), self._seen(name, sample)) for name in tensors)

    def _reorderings(self) -> Iterator[Guess]:
        """Read off the results, by which is nearest to which."""
        given, samples = self._given, self._session.samples
        name = max(self._wrong, key=lambda each: self._seen(each, 0).size)
        seen = [self._seen(name, sample) for sample in samples[:_MOST_ORDERED]]
        expected = [self._unchanged.get(name, sample) for sample in samples[:_MOST_ORDERED]]
        if len(samples) > _MOST_ORDERED or any(each.dtype.kind in "USc" for each in (*seen, *expected)):
            return
        yield Guess(tuple(given.names), (Mistake.SAMPLE_ORDER,), (nearest_order(seen, expected),))
        rows = [each.shape[:1] for each in seen]
        batched = tuple(each for each in given.names if [given.shape(each, at)[:1] for at in samples] == rows)
        alike = all(ours.shape == theirs.shape for ours, theirs in zip(seen, expected, strict=True))
        if batched and alike and all(each and each[0] <= _MOST_ORDERED for each in rows):
            orders = (nearest_order(list(ours), list(theirs)) for ours, theirs in zip(seen, expected, strict=True))
            yield Guess(batched, (Mistake.ROW_ORDER,), tuple(orders))

    def _distinct(self, guesses: Iterable[Guess]) -> Iterator[Guess]:
        """Those that feed something new, and that are not as well told as a fault of the node that reads it."""

        def digest(inputs: Mapping[str, Array]) -> tuple[bytes, ...]:
            return tuple(hashlib.blake2b(inputs[name].tobytes()).digest() for name in self._given.names)

        tried = {digest(self._given.sample(self.worst_sample))}
        for guess in guesses:
            if not set(self._readers(guess)).isdisjoint(self._wrong) and not self._is_a_nodes_doing(guess):
                key = digest(guess.fed(self._given, self.worst_sample))
                if key not in tried:
                    tried.add(key)
                    yield guess

    def _is_a_nodes_doing(self, guess: Guess) -> bool:
        """One node alone may as well have swapped its operands, left one out, or rounded the wrong way."""
        nodes = {node for name in self._readers(guess) for node in self._stretches[name].working}
        if len(nodes) != 1:
            return False
        [node] = nodes
        if guess.steps in ((Mistake.SWAPPED,), (Mistake.ZEROS,)):
            return sum(name in self._given for name in node.reads) > 1
        return guess.steps == (Mistake.TRUNCATED,) and decides(node)

    def _screen(self, guesses: Sequence[Guess]) -> list[Guess]:
        """Those that come far nearer on one sample, each way of feeding once.

        The first are those that would explain the most wrong tensors, and of those the nearest.
        """
        sample, left = self.worst_sample, dict(self._errors_on_one_sample(guesses))
        likely: list[Guess] = []
        for guess in left:
            before = self._error(self._readers(guess), sample, self._unchanged, sample)
            if FAR_NEARER * left[guess] < min(before, 1) and not any(self._feed_alike(guess, each) for each in likely):
                likely.append(guess)
        return sorted(likely, key=lambda each: (-len(set(self._readers(each)).intersection(self._wrong)), left[each]))

    def _errors_on_one_sample(self, guesses: Sequence[Guess]) -> list[tuple[Guess, float]]:
        """A guess that the oracle refuses, such as indices out of range, is left out."""
        if not guesses:
            return []
        session, sample = self._session, self.worst_sample
        feeds = self._feeds((sample, guess.fed(self._given, sample)) for guess in guesses)
        try:
            results = session.experiment(self._part, feeds)
        except RunFailure:
            half = len(guesses) // 2
            halves = (guesses[:half], guesses[half:]) if half else ()
            return [found for each in halves for found in self._errors_on_one_sample(each)]
        finally:
            session.scratch.discard(feeds.folder)
        errors = [(guess, self._error(self._readers(guess), sample, results, at)) for at, guess in enumerate(guesses)]
        session.scratch.discard(results.folder)
        return errors

    def _feed_alike(self, one: Guess, other: Guess) -> bool:
        ours, theirs = (each.fed(self._given, self.worst_sample) for each in (one, other))
        return all(distance(ours[name], theirs[name]) <= _SAME_INPUTS for name in ours)

    def _confirm(self, guess: Guess) -> Fit | None:
        """On every sample: far nearer than the given inputs, by more than chance, and within rounding."""
        session, tensors = self._session, self._readers(guess)
        feeds = self._feeds((each, guess.fed(self._given, each)) for each in session.samples)
        try:
            predicted = session.experiment(self._part, feeds)
        except RunFailure:
            return None
        left, before = (
            max(self._error(tensors, each, run, each) for each in session.samples)
            for run in (predicted, self._unchanged)
        )
        bits = sum(
            bits_foretold(self._seen(name, each), predicted.get(name, each), self._unchanged.get(name, each))
            for name in tensors
            for each in session.samples
        )
        if not FAR_NEARER * left < min(before, 1) or bits < _LEAST_BITS:
            return None
        changed = dataclasses.replace(session, model=self._part, inputs=feeds)
        emulations = Emulations(changed)
        for name in tensors:
            if len(self._stretches[name].working) < LONG_STRETCH:
                within_rounding = self._is_sound(name, guess)
            else:
                within_rounding = self._costs_as_emulated(name, changed, predicted, emulations)
            if not within_rounding:
                return None
        return Fit(guess, tensors, left, before)

    def _is_sound(self, name: str, guess: Guess) -> bool:
        """A few nodes are judged as any others are."""
        side, formats = self._side, self._formats(name)
        inputs = self._session.store(*(guess.fed(self._given, each) for each in self._session.samples))
        presumed = tuple(each for each in side.assumed.presumed if each in formats)
        assumed = dataclasses.replace(side.assumed, presumed=presumed)
        return judge_stretch(side.evaluator, self._stretches[name], inputs, assumed)[name].status is Status.SOUND

    def _costs_as_emulated(self, name: str, changed: Session, predicted: Store, emulations: Emulations) -> bool:
        """Along many nodes the replay's allowance is loose, so the measure is an honest run on the changed inputs."""
        ledger = Ledger(Layout(changed), [name], self._stretches[name].store, predicted)
        rows = [row for row in ledger.rows if not ledger.is_fp32_noise(row)]
        if not rows:
            return True
        for run, scale in self._honest_runs(name, emulations):
            costs = [ledger.in_run(row, run).rel_l2 for row in rows] if run else []
            times = (ledger.times_honest(row, scale * cost) for row, cost in zip(rows, costs, strict=True))
            if costs and max(costs) <= LARGEST_EMULATED and max(times) <= 1:
                return True
        return False

    def _honest_runs(self, name: str, emulations: Emulations) -> Iterator[tuple[Store | None, float]]:
        """Each with the factor for its error."""
        shown, formats = self._shown_formats(name), self._formats(name)
        yield from ((emulations.to_nearest(each), _MARGIN if each in shown else 1) for each in formats)
        if Precision.TF32 in formats:
            products = [node.name for node in self._part.nodes if node.has(Trait.PRODUCT)]
            yield emulations.truncating(frozenset(itertools.product(products, (0, 1)))), 1.0
        yield emulations.in_float64(name), OTHER_FP32

    def _formats(self, name: str) -> list[Precision]:
        """Those that the side may have computed in. BF16 would excuse a near miss, so it is never presumed."""
        presumed = (Precision.FP16, Precision.TF32) if self._side.setup.traits.side.precision is None else ()
        return [each for each in COARSE_FLOATS if each in presumed or each in self._shown_formats(name)]

    def _shown_formats(self, name: str) -> set[Precision]:
        """By the user's word, the model's types or other nodes, or else by how the values are stored."""
        side, values = self._side, self._seen(name, self.worst_sample)
        formats = set(side.assumed.formats_of(self._stretches[name]))
        if side.setup.traits.side.precision is None and is_unquantized_float(values) and varied(values):
            formats.update(each.name for each in storage(values))
        return formats


def _sets_a_size(model: Model, name: str) -> bool:
    """Whether an input's values, and not just its shape, decide how large some tensor is."""
    sizes = [each for node in model.nodes if node.op in ("Range", "ConstantOfShape") for each in node.reads]
    sizes += [each for node in model.nodes if node.op in ("Expand", "Tile", "Resize") for each in node.reads[1:]]
    above = model.behind([each for each in sizes if each not in model.static], model.static.__contains__)
    return name in sizes or any(name in node.reads for node in above)


def _equally_good(fits: Sequence[Fit]) -> list[Fit]:
    """Of those on the first one's tensors. None if these ignore their input: many guesses fit, or one beside zeros."""
    fits = [fit for fit in fits if fit.tensors == fits[0].tensors]
    least = min(fit.left for fit in fits)
    good = [fit for fit in fits if fit.left <= _TOLD_APART * least + _SAME_INPUTS]
    like_zeros = len(good) > 1 and any(fit.guess.steps == (Mistake.ZEROS,) for fit in good)
    return [] if like_zeros or len(good) > _MOST_FITTING else good
