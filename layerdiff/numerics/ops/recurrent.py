"""RNN, GRU and LSTM with their usual activations, in both directions and layouts."""

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call, Computed, Kernel, Unsupported
from layerdiff.numerics.ops.pointwise import sigmoid

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _step(call: Call, fed: Array, h: Array, c: Array, r: Array, r_bias: Array) -> tuple[Array, Array]:
    recurrent = h @ r.T + r_bias
    if call.op == "RNN":
        return np.tanh(fed + recurrent), c
    if call.op == "LSTM":
        write, read, forget, cell = np.split(fed + recurrent, 4, axis=-1)
        c = sigmoid(forget) * c + sigmoid(write) * np.tanh(cell)
        return sigmoid(read) * np.tanh(c), c
    gates = 2 * h.shape[-1]
    keep, reset = np.split(sigmoid(fed[:, :gates] + recurrent[:, :gates]), 2, axis=-1)
    if call.get("linear_before_reset"):
        memory = reset * recurrent[:, gates:]
    else:
        memory = (reset * h) @ r[gates:].T + r_bias[gates:]
    return (1 - keep) * np.tanh(fed[:, gates:] + memory) + keep * h, c


def _recurrent(call: Call) -> Computed:
    x, w, r = call.inputs[:3]
    usual = _ACTIVATIONS[call.op] * len(w)
    if call.get("activations", usual) != usual or call.get("clip") or call.get("input_forget"):
        raise Unsupported
    if call.optional(7) is not None:  # peepholes
        raise Unsupported
    batch_first = bool(call.get("layout"))

    def swapped(values: Array) -> Array:
        return values.swapaxes(0, 1) if batch_first else values

    x = swapped(x)
    steps, batch = x.shape[:2]
    biases = np.zeros((len(w), 2 * w.shape[1])) if call.optional(3) is None else call.inputs[3]
    lengths = np.full(batch, steps) if call.optional(4) is None else call.inputs[4]
    hidden, cells = (
        np.zeros((len(w), batch, r.shape[-1])) if state is None else swapped(state).copy()
        for state in (call.optional(5), call.optional(6))
    )
    y = np.zeros((steps, *hidden.shape))
    for way in range(len(w)):
        w_bias, r_bias = np.split(biases[way], 2)
        fed = x @ w[way].T + w_bias
        for t in range(steps)[:: -1 if way or call.get("direction") == "reverse" else 1]:
            h, c = _step(call, fed[t], hidden[way], cells[way], r[way], r_bias)
            live = t < lengths
            y[t, way, live], hidden[way, live], cells[way, live] = h[live], h[live], c[live]
    values = [y.transpose(2, 0, 1, 3) if batch_first else y, swapped(hidden), swapped(cells)]
    return Computed(values[: call.outputs], probe=True, terms=w.shape[-1] + r.shape[-1])


KERNELS: dict[str, Kernel] = dict.fromkeys(_ACTIVATIONS, _recurrent)
