"""A graph into which errors can be put while it runs, so that one session serves many experiments."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from layerdiff.graph.cut import declare_tensor
from layerdiff.graph.model import Model
from layerdiff.graph.surgery import Surgery
from layerdiff.numerics.formats import Array


@dataclass(frozen=True)
class Change:
    """What is done to a tensor: `tensor * factor + shift`, element by element."""

    factor: Array
    shift: Array


NO_CHANGE = Change(np.ones(()), np.zeros(()))


@dataclass(frozen=True)
class _Site:
    dtype: np.dtype[Any]
    before: str  # the tensor's own value goes by this name
    factor: str
    shift: str


class Injectable:
    """`model` takes a factor and a shift for each chosen tensor as further inputs. `feeds` fills them in."""

    def __init__(self, model: Model, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        surgery = Surgery(model)
        self._sites: dict[str, _Site] = {}
        for name, dtype in dtypes.items():
            before, after = surgery.cut_open(name)
            factor = surgery.add_input(declare_tensor(surgery.fresh(f"{name}.factor"), dtype, None))
            shift = surgery.add_input(declare_tensor(surgery.fresh(f"{name}.shift"), dtype, None))
            scaled = surgery.add("Mul", [before, factor], surgery.variable(f"{name}.scaled"))
            surgery.add("Add", [scaled, shift], after)
            self._sites[name] = _Site(dtype, before.name, factor.name, shift.name)
        proto = surgery.export()
        # Some operators insist on knowing their weights' shapes.
        stored = (model.initializers[name] for name in dtypes if name in model.initializers)
        proto.graph.value_info.extend(declare_tensor(each.name, dtypes[each.name], each.dims) for each in stored)
        self.model = model.derive(proto)

    def feeds(self, sample: Mapping[str, Any], changes: Mapping[str, Change]) -> Iterator[tuple[str, Any]]:
        """The inputs for one run: a sample of the original model's, with these changes and no others."""
        for name, value in sample.items():
            yield self._sites[name].before if name in self._sites else name, value
        for name, site in self._sites.items():
            change = changes.get(name, NO_CHANGE)
            with np.errstate(all="ignore"):
                factor, shift = change.factor.astype(site.dtype), change.shift.astype(site.dtype)
            yield site.factor, factor
            yield site.shift, shift


class Replaceable:
    """In `model`, each chosen tensor can give way to a value from outside, whatever it would have held itself."""

    def __init__(self, model: Model, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        surgery, self._dtypes = Surgery(model), dtypes
        self._inputs: dict[str, tuple[str, str]] = {}
        for name, dtype in dtypes.items():
            before, after = surgery.cut_open(name)
            switch = surgery.add_input(declare_tensor(surgery.fresh(f"{name}.switch"), np.dtype(bool), []))
            value = surgery.add_input(declare_tensor(surgery.fresh(f"{name}.value"), dtype, None))
            surgery.add("Where", [switch, value, before], after)
            self._inputs[name] = switch.name, value.name
        self.model = surgery.finish()

    def feeds(self, sample: Mapping[str, Any], values: Mapping[str, Array]) -> Iterator[tuple[str, Any]]:
        """The inputs for one run: a sample of the original model's, with these tensors replaced and no others."""
        yield from sample.items()
        for name, (switch, value) in self._inputs.items():
            yield switch, np.array(name in values)
            with np.errstate(all="ignore"):
                given = np.asarray(values.get(name, 0), self._dtypes[name])
            yield value, given


def with_limits(model: Model, tensors: Iterable[str]) -> tuple[Model, dict[str, str]]:
    """Each of these FP32 tensors becomes infinite where it passes a limit. Returns the input for each limit too."""
    surgery, limits = Surgery(model), {}
    for name in tensors:
        before, after = surgery.cut_open(name)
        limit = surgery.add_input(declare_tensor(surgery.fresh(f"{name}.limit"), np.dtype(np.float32), []))
        size = surgery.add("Abs", [before], surgery.variable(f"{name}.size"))
        fits = surgery.add("Less", [size, limit], surgery.variable(f"{name}.fits"))
        one_or_zero = surgery.add("Cast", [fits], surgery.variable(f"{name}.divisor"), to=TensorProto.FLOAT)
        surgery.add("Div", [before, one_or_zero], after)
        limits[name] = limit.name
    return model.derive(surgery.export()), limits
