"""A language model's inputs under their usual names: what can be made from the tokens, at each step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.options import Shapes
from layerdiff.core.text import count
from layerdiff.data.feedback import Greedy
from layerdiff.data.spec import Spec
from layerdiff.graph.model import Model
from layerdiff.graph.state import open_axes, symbol_sizes, zeros_for
from layerdiff.graph.synthesize import index_limit
from layerdiff.numerics.formats import Array

_IDS, _MASK, _POSITIONS, _TYPES = "input_ids", "attention_mask", "position_ids", "token_type_ids"
_CACHE_POSITIONS, _USES_CACHE = "cache_position", "use_cache_branch"
_RANKS = {_MASK: 2, _POSITIONS: 2, _TYPES: 2, _CACHE_POSITIONS: 1, _USES_CACHE: 1}
Feed = Mapping[str, Array]


@dataclass(frozen=True)
class LanguageModel:
    """A model that takes a row of tokens as `ids`. `state` has the output for each input of its cache, if any."""

    model: Model
    specs: Mapping[str, Spec]
    ids: Spec
    state: Mapping[str, str]

    @classmethod
    def of(cls, model: Model, state: Mapping[str, str]) -> "LanguageModel | None":
        specs = {spec.name: spec for spec in model.inputs if not spec.optional or spec.name in state}
        others = [spec for name, spec in specs.items() if name not in _RANKS and name not in state]
        rows = [spec for spec in others if spec.dtype is not None and spec.dtype.kind == "i" and _rank(spec) == 2]
        ids = [spec for spec in rows if spec.name == _IDS] or rows
        return cls(model, specs, ids[0], state) if len(ids) == 1 else None

    @property
    def makeable(self) -> list[str]:
        return [name for name, spec in self.specs.items() if name in self.state or _RANKS.get(name) == _rank(spec)]

    def greedy(self) -> Greedy | None:
        """None unless an output holds a score for each token that the model can be given."""
        model, vocabulary = self.model, index_limit(self.model, self.ids.name)
        for name in sorted(set(model.outputs) - set(self.state.values())):
            width = (model.specs[name].shape or (None,))[-1]
            if _rank(model.specs[name]) in (2, 3) and (
                width == vocabulary is not None or (name == "logits" and (self.state or not isinstance(width, int)))
            ):
                return Greedy(name, self.ids.name, appends=not self.state)
        return None

    def feed_of(self, tokens: list[int]) -> dict[str, Array]:
        limit, label = index_limit(self.model, self.ids.name), self.model.label
        if not tokens:
            raise InputError("--prompt makes no token. Give some text.")
        if limit and max(tokens) >= limit > 1:
            raise InputError(
                f"The prompt has the token {max(tokens)}, but {label} knows only {limit:,}. Give its own tokenizer."
            )
        if not self.ids.admits((1, len(tokens))):
            raise InputError(
                f"The prompt makes {count(len(tokens), 'token')}, but {label} takes {self.ids}. "
                "Export it with an open length, or give the tokens as --inputs."
            )
        return {self.ids.name: np.array([tokens], self.ids.dtype)}

    def completed(self, given: Feed, shapes: Shapes) -> dict[str, Array]:
        """With whatever it lacks of an empty cache, a mask and the positions. `shapes` may give the cache's."""
        feed, (batch, length) = dict(given), given[self.ids.name].shape
        symbols = symbol_sizes(self.model, given)
        for spec in (self.specs[name] for name in self.state if name not in given):
            axes = open_axes(spec)
            sizes = {axis: symbols[size] for axis, size in enumerate(spec.shape or ()) if size in symbols}
            if (growing := self._growing_axis(spec)) is not None:
                sizes[growing] = 0
            if axes and axes[0] != growing:
                sizes[axes[0]] = batch
            feed[spec.name] = zeros_for(spec, dict(enumerate(shapes.get(spec.name, ()))) or sizes, self.model.label)
        past = self._past_length(feed)
        mask = given[_MASK] if self._has_mask(given) else np.ones((batch, past + length), np.int64)
        made = {
            _MASK: mask,
            _POSITIONS: np.maximum(np.cumsum(mask != 0, 1) - 1, 0)[:, -length:],
            _TYPES: np.zeros((batch, length)),
            _CACHE_POSITIONS: np.arange(past, past + length),
            _USES_CACHE: np.array([past > 0]),
        }
        for spec in (self.specs[name] for name in self.makeable if name not in feed):
            if not spec.admits(made[spec.name].shape):
                raise InputError(
                    f"{self.model.label} takes {spec}, which does not follow from the tokens. Give it too."
                )
            feed[spec.name] = made[spec.name].astype(spec.dtype)
        return feed

    def steps_from(self, first: Feed, steps: int) -> Iterator[Feed]:
        """The feeds of one sequence. After the first, zeros hold the places of the tokens and the cache."""
        if steps > 1 and self._has_mask(first) and not first[_MASK][:, -1].all():
            raise InputError("A prompt is padded on the right, so no token can follow it. Pad on the left.")
        feed = first
        for _ in range(steps - 1):
            yield feed
            feed = self._after(feed)
            if odd := [spec for name, spec in self.specs.items() if not spec.admits(feed[name].shape)]:
                raise InputError(
                    f"{self.model.label} takes {odd[0]}, whose length cannot follow the steps. Export it with open "
                    "lengths, or give each step's inputs as a sample and name the cache with --feedback."
                )
        yield feed

    def _after(self, feed: Feed) -> dict[str, Array]:
        after, (_, length) = dict(feed), feed[self.ids.name].shape
        for name in self.state:
            if (axis := self._growing_axis(self.specs[name])) is not None:
                shape = [size + length * (at == axis) for at, size in enumerate(feed[name].shape)]
                after[name] = np.zeros(shape, feed[name].dtype)
        for name in (each for each in (self.ids.name, _TYPES, _POSITIONS, _CACHE_POSITIONS) if each in feed):
            new = feed[name][..., -1:] + (name in (_POSITIONS, _CACHE_POSITIONS))
            after[name] = new if self.state else np.concatenate([feed[name], new], -1)
        if _MASK in feed:
            if not self._has_mask(feed):
                raise InputError(f'"{_MASK}" is no row of ones and zeros, so it cannot be continued. Use --feedback.')
            after[_MASK] = np.hstack([feed[_MASK], np.ones_like(feed[_MASK][:, :1])])
        if _USES_CACHE in feed:
            after[_USES_CACHE] = np.ones_like(feed[_USES_CACHE])
        return after

    def _has_mask(self, feed: Feed) -> bool:
        return _MASK in feed and feed[_MASK].ndim == 2

    def _growing_axis(self, spec: Spec) -> int | None:
        """The open axis after the batch's. A recurrent state has none."""
        axes, shape = open_axes(spec), spec.shape or ()
        batch = (self.ids.shape or (None,))[0]
        later = axes[1:] if len(axes) > 1 or not isinstance(batch, int) else axes
        if len(axes) == 1 and axes[0] > 1:  # the batch is fixed in the cache alone
            later = axes
        named = [axis for axis in axes if "past" in str(shape[axis]) and "_dim_" not in str(shape[axis])]
        return named[0] if len(named) == 1 else next(iter(later), None)

    def _past_length(self, feed: Feed) -> int:
        axes = ((name, self._growing_axis(self.specs[name])) for name in self.state)
        return next((feed[name].shape[axis] for name, axis in axes if axis is not None), 0)

    @property
    def has_growing_cache(self) -> bool:
        return any(self._growing_axis(self.specs[name]) is not None for name in self.state)


def _rank(spec: Spec) -> int:
    """One that is not declared is taken to be the usual."""
    return _RANKS.get(spec.name, 2) if spec.shape is None else len(spec.shape)
