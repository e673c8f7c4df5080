"""Further inputs, made from a sample: longer, larger and all zeros. A cure must not break on them."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff.core.errors import InputError, RunFailure
from layerdiff.core.vocabulary import VariationKind
from layerdiff.data.spec import Spec
from layerdiff.data.store import Store
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import FEW, Gap, Standing
from layerdiff.graph.language import LanguageModel
from layerdiff.graph.measure import tensor_bytes
from layerdiff.graph.model import Model
from layerdiff.graph.nested import may_never_end
from layerdiff.graph.state import cache_of, open_axes
from layerdiff.graph.synthesize import index_limit
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.session.emulation import Emulations
from layerdiff.session.excerpts import excerpt
from layerdiff.session.session import Session

LARGER = 4  # times. The headroom covers that for a sum, but not for a square or an exponential
_LONGER = (4, 2)  # times. The second is for a model whose table of positions ends before the first
_SHORTEST_PREFILL = 32  # tokens, for a sample that is one step of decoding
_MOST_BYTES = 4 << 30  # of a longer run's tensors, which are all written down
Feed = Mapping[str, Array]


@dataclass(frozen=True)
class Variations:
    """Those that the reference runs, and on which it stays finite. `expected` has its outputs on each of `feeds`."""

    session: Session
    feeds: Mapping[VariationKind, Feed]
    expected: Mapping[VariationKind, Feed]

    @classmethod
    def of(cls, session: Session) -> "Variations":
        """From the first sample, which for a sequence of steps is its start."""
        model, sample, feeds, expected = session.model, session.inputs.sample(0), {}, {}
        for kind, feed in () if may_never_end(model) else _candidates(session, sample):
            if kind in feeds or all(np.array_equal(feed[name], sample[name]) for name in sample):
                continue
            with contextlib.suppress(RunFailure):
                outputs = session.experiment(model, session.store(feed)).sample(0)
                if all(is_sound(outputs[name]) for name in session.scope.outputs):
                    feeds[kind], expected[kind] = feed, outputs
        return cls(session, feeds, expected)

    def session_for(self, *kinds: VariationKind) -> Session:
        return excerpt(self.session, [0] * len(kinds), inputs=self.session.store(*map(self.feeds.__getitem__, kinds)))

    def gaps(self, model: Model) -> dict[VariationKind, Gap]:
        """The worst on each, under emulated rounding. An engine would have to be built for other shapes."""
        if not self.feeds:
            return {}
        session = self.session_for(*self.feeds).with_candidate_model(model)
        results = Emulations(session).as_typed()
        if results is None:
            return {}
        expected: Store = session.store(*self.expected.values())
        gaps = sorted(Standing(Layout(session), results, expected).gaps, key=lambda gap: (gap.broken, gap.error))
        for store in (session.inputs, results, expected):
            session.scratch.discard(store.folder)
        worst = {gap.sample: gap for gap in gaps}
        return {kind: worst[number] for number, kind in enumerate(self.feeds) if number in worst}


def is_sound(values: Array) -> bool:
    """Minus infinity may be a mask."""
    return not is_unquantized_float(values) or bool(np.all(values < np.inf))


def _candidates(session: Session, sample: Feed) -> Iterator[tuple[VariationKind, Feed]]:
    model, allowed = session.model, session.options.max_shapes
    for times in _LONGER:
        longer = _prefill(model, sample, times) or _repeated(model, sample, times)
        shapes = {name: value.shape for name, value in longer.items()}
        fits = all(
            size <= most for name in allowed for size, most in zip(shapes.get(name, ()), allowed[name], strict=False)
        )
        if fits and sum(tensor_bytes(model, shapes).values()) <= _MOST_BYTES:
            yield VariationKind.LONGER, longer
    data = [name for name, value in sample.items() if _is_data(value)]
    state = session.feedback.state if session.feedback else cache_of(model)  # whose size the model itself decides
    with np.errstate(over="ignore"):
        larger = {x: LARGER * sample[x] for x in data if is_unquantized_float(sample[x]) and x not in state}
    yield VariationKind.LARGER, {**sample, **larger}
    zeroed = [*data, *(name for name in sample if index_limit(model, name))]
    yield VariationKind.ZEROS, {**sample, **{name: np.zeros_like(sample[name]) for name in zeroed}}


def _is_data(values: Array) -> bool:
    """A few numbers are settings or sizes, and two distinct ones are a mask."""
    is_signal = is_unquantized_float(values) or values.dtype == np.uint8
    return is_signal and values.size >= FEW and np.unique(values).size > 2


def _prefill(model: Model, sample: Feed, times: int) -> Feed | None:
    """For a decoder: its tokens and random ones, after an empty cache. A first token has by far the largest values."""
    language = LanguageModel.of(model, cache_of(model))
    if language is None or not language.has_growing_cache:
        return None
    name, (batch, length) = language.ids.name, sample[language.ids.name].shape
    known = index_limit(model, name) or int(sample[name].max(initial=0)) + 1
    more = np.random.default_rng(0).integers(known, size=(batch, max(times * length, _SHORTEST_PREFILL) - length))
    tokens = np.hstack([sample[name], more]).astype(sample[name].dtype)
    given = {each: value for each, value in sample.items() if each not in language.makeable}
    try:
        return language.completed({**given, name: tokens if language.ids.admits(tokens.shape) else sample[name]}, {})
    except InputError:
        return None


def _repeated(model: Model, sample: Feed, times: int) -> Feed:
    """Along each open axis but the batch's. An input that holds the length of such an axis grows with it."""
    specs = [spec for spec in model.inputs if spec.name in sample]
    batches = {spec.shape[0] for spec in specs if spec.shape and isinstance(spec.shape[0], str)}
    axes = {spec.name: _lengths(spec, batches) for spec in specs}
    if any(len(each) > 1 for each in axes.values()):  # an image grows both ways
        times = math.isqrt(times)
    lengths = {sample[name].shape[axis] for name in axes for axis in axes[name]}
    longer = dict(sample)
    for name, value in ((name, sample[name]) for name in axes):
        if axes[name]:
            longer[name] = np.tile(value, [times if axis in axes[name] else 1 for axis in range(value.ndim)])
        elif value.dtype.kind == "i" and value.ndim <= 1 and value.size and int(value.max()) in lengths:
            longer[name] = np.asarray(value * times)
    return longer


def _lengths(spec: Spec, batches: Container[object]) -> list[int]:
    """The second of four axes or more counts channels or heads."""
    shape = spec.shape or ()
    return [axis for axis in open_axes(spec) if axis > (1 if len(shape) >= 4 else 0) and shape[axis] not in batches]
