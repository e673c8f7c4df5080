"""Going through an If, a Loop, a Scan or a function node by node, so that no runtime is needed for its meaning."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layerdiff.graph.bodies import FUNCTION, Bodies, Body
from layerdiff.graph.model import Node

Step = Callable[[Node, dict[str, Any]], list[Any]]
OnEntry = Callable[[Body, dict[str, Any]], None]

_MOST_STEPS = 20_000  # a second or two of Python, and judging a node takes up to a dozen passes
_FIRST_SCAN_WITHOUT_BATCH = 9  # opset


class NotFollowed(Exception):
    """The node is too long to go through, or its body does not fit it. A runtime has to evaluate it."""


class Unrolling:
    """One pass, with `step` computing each node that has no body. `entered` is told of each outermost body's inputs."""

    def __init__(self, bodies: Bodies, step: Step, entered: OnEntry = lambda *_: None) -> None:
        self._bodies, self._step, self._entered = bodies, step, entered
        self._steps, self._depth = 0, 0
        self._iteration: int | None = None

    def results(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        """Of any node, by position."""
        bodies = self._bodies.of(node)
        if not bodies:
            return self._step(node, operands)
        given = [operands[name] if name else None for name in node.inputs]
        try:
            if FUNCTION in bodies:
                return self.call(bodies[FUNCTION], node, operands)
            if node.op == "If":
                return self._enter(
                    bodies["then_branch" if np.asarray(given[0]).item() else "else_branch"], [], operands
                )
            repeat = self._loop if node.op == "Loop" else self._scan
            return repeat(node, bodies["body"], given, operands)
        except (LookupError, ValueError, RecursionError) as error:
            raise NotFollowed from error

    def call(self, function: Body, node: Node, operands: Mapping[str, Any]) -> list[Any]:
        return self._enter(function, [operands[name] for name in node.inputs if name], {})[: len(node.outputs)]

    def _enter(self, body: Body, given: Sequence[Any], around: Mapping[str, Any]) -> list[Any]:
        values = {**around, **body.constants, **dict(zip(body.inputs, given, strict=True))}
        if not self._depth:
            self._entered(body, dict(values))
        last_read = {name: node for node in body.nodes for name in node.reads}
        self._depth += 1
        for node in body.nodes:
            self._count_step()
            results = self.results(
                node.as_step(self._steps, self._iteration), {name: values[name] for name in node.reads}
            )
            values |= zip(node.outputs, results, strict=False)
            for name in node.reads:
                if last_read[name] is node and name not in body.outputs:
                    del values[name]
        self._depth -= 1
        return [values[name] for name in body.outputs]

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > (self._bodies.guessed_steps or _MOST_STEPS):
            raise NotFollowed

    def _iterate(self, body: Body, given: Sequence[Any], around: Mapping[str, Any], iteration: int) -> list[Any]:
        outer = self._iteration
        self._iteration = iteration if outer is None else outer
        self._count_step()
        results = self._enter(body, given, around)
        self._iteration = outer
        return results

    def _loop(self, node: Node, body: Body, given: Sequence[Any], around: Mapping[str, Any]) -> list[Any]:
        trips, going, *state = [*given, None, None][: max(len(given), 2)]
        going, collected = np.array(True) if going is None else going, []
        for iteration in itertools.count() if trips is None else range(int(np.asarray(trips).item())):
            if not np.asarray(going).item():
                break
            going, *results = self._iterate(body, [np.array(iteration, np.int64), going, *state], around, iteration)
            state, row = results[: len(state)], results[len(state) :]
            collected.append(row)
        if not collected and len(node.outputs) > len(state):  # only the types could say what shape nothing has
            raise NotFollowed
        return [*state, *(np.stack(column) for column in zip(*collected, strict=True))]

    def _scan(self, node: Node, body: Body, given: Sequence[Any], around: Mapping[str, Any]) -> list[Any]:
        def setting(name: str, position: int) -> int:
            return node.attributes[name][position] if name in node.attributes else 0

        def directed(values: Any, name: str, position: int) -> Any:
            return values[::-1] if setting(name, position) else values

        carried = len(given) - node.attributes["num_scan_inputs"]
        state, collected = list(given[:carried]), []
        if self._bodies.model.opset < _FIRST_SCAN_WITHOUT_BATCH or not all(x.size for x in given[carried:]):
            raise NotFollowed
        scanned = [
            directed(np.moveaxis(values, setting("scan_input_axes", at), 0), "scan_input_directions", at)
            for at, values in enumerate(given[carried:])
        ]
        for iteration, slices in enumerate(zip(*scanned, strict=True)):
            results = self._iterate(body, [*state, *map(np.asarray, slices)], around, iteration)
            state = results[:carried]
            collected.append(results[carried:])
        stacked = [
            np.stack(directed(column, "scan_output_directions", at), setting("scan_output_axes", at))
            for at, column in enumerate(zip(*collected, strict=True))
        ]
        return [*state, *stacked]
