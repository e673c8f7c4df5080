"""Watching one forward pass, operator by operator. Results are copied at once, before any in-place change."""

from __future__ import annotations

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from layerdiff.core.errors import InputError
from layerdiff.core.text import listing
from layerdiff.data.capture import Capture, Instability, Step

if TYPE_CHECKING:
    from layerdiff.numerics.formats import Array

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")  # source files
_COPYING = {"clone", "detach", "alias", "view", "_unsafe_view", "expand", "_to_copy", "slice", "permute", "lift_fresh"}
_SETTINGS = ("scale", "zero_point", "quant_min", "quant_max", "axis", "ch_axis", "eps")


def to_numpy(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS else tensor).numpy()


_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def _line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "watch":
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class Recorder(TorchDispatchMode):
    """Sees each operator of one pass. It hands the results to `keep`, and their story to `capture`."""

    def __init__(
        self, module: Any, weights: Mapping[str, Any], feeds: Mapping[str, Any], keep: Callable[[str, Array], None]
    ) -> None:
        super().__init__()
        self.module, self.feeds, self.keep, self.capture = module, feeds, keep, Capture()
        # For each tensor in flight: the steps and the weights that it stands for.
        self.origins = WeakIdKeyDictionary({tensor: ([], [name]) for name, tensor in weights.items()})
        self.varying = WeakIdKeyDictionary(dict.fromkeys(feeds.values(), True))
        self.stack = [""]
        self.counts: Counter[tuple[str, str]] = Counter()
        self.sums: dict[str, float] = {}
        self.line: Callable[[], str | None] = _line
        self.decided_at: str | None = None
        self.on_step: Callable[[Step], None] = lambda _: None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        op = function.overloadpacket.__name__
        named = {**dict(zip((each.name for each in function._schema.arguments), args)), **(kwargs or {})}
        read = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        written = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        varying = any(tensor in self.varying for tensor in read)
        if varying and op in ("_local_scalar_dense", "is_nonzero", "equal"):
            self.decided_at = self.line() or self.decided_at
        known = [self.origins[tensor] for tensor in read if tensor in self.origins]
        parents, weights = (list(dict.fromkeys(name for each in known for name in each[side])) for side in (0, 1))
        quantizes = "quant_min" in named and bool(named.get("fake_quant_on", True))
        random = torch.Tag.nondeterministic_seeded in function.tags
        for tensor in written[:1] if "quant_min" in named or "_norm" in op else written:
            if varying or random:
                self.varying[tensor] = True
            copied = op in _COPYING and tensor.shape == read[0].shape and torch.equal(tensor.to(read[0]), read[0])
            if not (varying or quantizes or random) or copied or "empty" in op:
                self.origins[tensor] = parents, weights
                continue
            step = self._record(op, tensor, parents, weights)
            if quantizes:
                self.keep(f"{step.key}.in", to_numpy(read[0]))
            if quantizes or "batch_norm" in op:
                step.settings = {key: torch.as_tensor(named[key]).tolist() for key in _SETTINGS if key in named}
            if (named.get("training") and named.get("running_mean") is not None) or (
                op.startswith(("bernoulli", "native_dropout")) and step.module in self.capture.training
            ):
                step.unstable = Instability.TRAINING
        return result

    def _record(self, op: str, tensor: Any, parents: list[str], weights: list[str]) -> Step:
        place = self.stack[-1], op
        self.counts[place] += 1
        key = f"{place[0]}/{op}#{self.counts[place]}"
        step = self.capture.steps[key] = Step(key, op, place[0], self.line(), parents, weights)
        step.decided_at = self.decided_at
        self.on_step(step)
        self.origins[tensor] = [key], []
        self.keep(key, values := to_numpy(tensor))
        if values.dtype.kind == "f":
            self.sums[key] = float(abs(values).sum(dtype=float))
        return step

    def _computed(self, module: str, result: Any) -> None:
        for tensor in tree_leaves(result):
            keys = self.origins.get(tensor, ([], []))[0] if isinstance(tensor, torch.Tensor) else []
            if len(keys) == 1 and self.capture.steps[keys[0]].module == module:
                self.capture.leaves.setdefault(module, []).append(keys[0])

    def watch(self, forward: Callable[[], Any]) -> Any:
        names = {module: name for name, module in self.module.named_modules()}
        self.capture.training = {name for module, name in names.items() if module.training}
        hooks = []

        def enter(module: Any, _: Any) -> None:
            self.stack.append(names[module])

        def leave(module: Any, _: Any, result: Any) -> None:
            self._computed(self.stack.pop(), result)

        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks += [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]
        try:
            with self:
                return forward()
        finally:
            for hook in hooks:
                hook.remove()

    def interpret(self) -> Any:
        """An exported graph has no modules left, but its nodes remember them."""
        recorder = self
        last: dict[str, tuple[str, Any]] = {}

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Any) -> Any:
                scopes = [("", ("", "")), *node.meta.get("nn_module_stack", {}).items()]
                call, (module, _) = scopes[-1]
                recorder.stack[-1] = module
                recorder.capture.training.add(module)  # a graph holds a dropout only if it was training
                recorder.line = lambda: _line_of(node.meta.get("stack_trace") or "")
                result = super().run_node(node)
                if node.op == "call_function" and isinstance(result, torch.Tensor):
                    last[call] = module, recorder.origins.get(result, ([], []))[0]
                return result

        slots = [node for node in self.module.graph.nodes if node.op == "placeholder"]
        wanted = [node.name for node in slots if isinstance(node.meta.get("val"), torch.Tensor)]
        if len(wanted) != len(self.feeds):
            raise InputError(
                f"The exported program takes {listing(wanted)}, but the model takes {listing(self.feeds)}. "
                "Export both from the same module."
            )
        feeds = self.feeds if set(wanted) == set(self.feeds) else dict(zip(wanted, self.feeds.values()))
        with self:
            arguments = (feeds.get(node.name, node.meta.get("val")) for node in slots)
            result = Interpreter(self.module).run(*arguments, enable_io_processing=False)
        for module, keys in last.values():
            own = [key for key in keys if self.capture.steps[key].module == module]
            self.capture.leaves.setdefault(module, []).extend(own)
        return result

    def finish(self, outputs: list[tuple[str, Any]]) -> None:
        capture = self.capture
        for name, tensor in outputs:
            parents, weights = self.origins.get(tensor, ([], []))
            step = self._record("output", tensor, parents, weights)
            step.module, step.source = next(
                ((capture.steps[key].module, capture.steps[key].source) for key in parents), ("", None)
            )
            capture.outputs.append((name, step.key))
        above = {name[:at] for name in capture.leaves for at in range(len(name)) if name[at] == "." or not at}
        capture.leaves = {name: keys for name, keys in capture.leaves.items() if keys and name not in above}

    def mark_stateful(self, buffers: Iterable[str]) -> None:
        """These buffers changed in the pass, as an observer's do."""
        changed = set(buffers)
        owners = {name.rpartition(".")[0] for name in changed}
        for step in self.capture.steps.values():
            if step.unstable is None and (step.module in owners or not changed.isdisjoint(step.weights)):
                step.unstable = Instability.TRAINING if step.module in self.capture.training else Instability.STATE

    def mark_unrepeatable(self, again: Recorder) -> None:
        """Mark the steps that came out otherwise in a second pass, though their operands did not."""
        differing: set[str] = set()
        for key, step in self.capture.steps.items():
            one, other = self.sums.get(key, 0.0), again.sums.get(key, 0.0)
            if step.unstable or not differing.isdisjoint(step.parents):
                differing.add(key)
            elif not math.isnan(one) and not math.isclose(one, other, rel_tol=1e-6):
                differing.add(key)
                step.unstable = Instability.RANDOM


def _line_of(stack_trace: str) -> str | None:
    frames = [line.split('"') for line in stack_trace.splitlines() if line.lstrip().startswith('File "')]
    own = [frame for frame in frames if f"{os.sep}torch{os.sep}" not in frame[1]]
    return f"{own[-1][1]}:{own[-1][2].split()[2].rstrip(',')}" if own else None
