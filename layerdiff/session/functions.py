"""The Python functions of --ops files, each of which computes the operator that it is named after."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from layerdiff.core.errors import InputError
from layerdiff.core.text import count
from layerdiff.data.files import existing
from layerdiff.data.scripts import place_of, run_file, words_of
from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array, is_unquantized_float

SHIPPED = Path(__file__).parent.parent / "numerics" / "plugins" / "efficient_nms.py"
_FOR_THE_PARSER = ("plugin_version", "plugin_namespace")
_ONE_AT_A_TIME = threading.Lock()  # nodes are judged in several threads, which the user's code need not expect


@dataclass(frozen=True)
class Function:
    """One function, and the file that it is from."""

    path: Path
    code: Callable[..., Any]

    def compute(self, model: Model, node: Node, operands: Sequence[Any]) -> list[Any]:
        """The node's results. Both they and what the function gets are in the model's types."""

        def typed(name: str, value: Any) -> Array:
            return in_own_type(model, "" if isinstance(node, InnerNode) else name, np.asarray(value))

        given = [
            None if value is None else typed(name, value).copy()  # the function may write to it
            for name, value in zip(node.inputs, operands, strict=True)
        ]
        attributes = {name: _plain(value) for name, value in node.attributes.items() if self._takes(name)}
        try:
            with _ONE_AT_A_TIME, np.errstate(all="ignore"):
                returned = self.code(*given, **attributes)
        except (Exception, SystemExit) as error:
            where = place_of(self.path, error, self._line)
            raise InputError(f"{where}: {node.op} failed on {node}. {words_of(error)}") from None
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        self._check(node, results)
        return [typed(name, value) if name else None for name, value in zip(node.outputs, results, strict=False)]

    def _takes(self, attribute: str) -> bool:
        """Those that are for TensorRT's parser go only to a function that names them."""
        if attribute not in _FOR_THE_PARSER:
            return True
        code = getattr(inspect.unwrap(self.code), "__code__", None)
        return code is not None and attribute in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @property
    def _line(self) -> int | None:
        code = getattr(inspect.unwrap(self.code), "__code__", None)
        return code.co_firstlineno if code and code.co_filename == str(self.path) else None

    def _check(self, node: Node, results: Sequence[Any]) -> None:
        where = place_of(self.path, None, self._line)
        if len(results) > len(node.outputs) or any(node.outputs[len(results) :]):
            raise InputError(
                f"{where}: {node.op} returned {count(len(results), 'result')}, but {node} has "
                f"{count(len(node.outputs), 'output')}. Return an array for each, in a tuple."
            )
        for name, value in zip(node.outputs, results, strict=False):
            if name and not isinstance(value, np.ndarray | np.generic | int | float):
                raise InputError(
                    f'{where}: {node.op} returned {type(value).__name__} for "{name}". Return a NumPy array.'
                )


def in_own_type(model: Model, name: str, value: Array) -> Array:
    """Where the model does not say, as behind a plugin, a float is FP32, unless it has a format of the model's."""
    spec = model.specs.get(name)
    if spec and spec.dtype is not None:
        return value if value.dtype.kind in "OUS" else value.astype(spec.dtype, copy=False)
    if is_unquantized_float(value) and (value.itemsize > 4 or not narrow_formats(model)):
        return value.astype(np.float32, copy=False)
    return value


def load_functions(files: Sequence[str]) -> dict[str, Function]:
    """Runs the files. A later one's function takes the place of an earlier one's."""
    found: dict[str, Function] = {}
    for path in (existing(each, "--ops file") for each in files):
        names = run_file(path, "--ops file")
        found |= {name: Function(path, each) for name, each in names.items() if callable(each) and name[0] != "_"}
    return found


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return [_plain(each) for each in attribute]
    return numpy_helper.to_array(attribute) if isinstance(attribute, onnx.TensorProto) else attribute
