"""One direction of one recurrent layer, and its gradient, each as a loop over the steps.

A cell takes its gates, before their activations, and the state. Its pullback also takes the
gradient of the new state, and gives those of the two. The gates are the sum of a term from the
input and one from the state, but a GRU has the two terms of its last gate apart, the state's first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.frontends.layers.functions import relu
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape

Values = Sequence[Value]
_Pulled = tuple[Value, Values]


def _split(x: Value, count: int) -> list[Value]:
    size = x.shape[1] // count
    return [ops.slice_axis(x, 1, at * size, (at + 1) * size) for at in range(count)]


def _lstm_gates(x: Value) -> list[Value]:
    """Input, forget, cell and output."""
    return [(ops.Tanh if at == 2 else ops.Logistic)(y) for at, y in enumerate(_split(x, 4))]


def _lstm(gates: Value, state: Values) -> Values:
    taken, kept, new, shown = _lstm_gates(gates)
    c = kept * state[1] + taken * new
    return shown * ops.Tanh(c), c


def _lstm_pullback(gates: Value, state: Values, grads: Values) -> _Pulled:
    (taken, kept, new, shown), c = _lstm_gates(gates), state[1]
    squashed = ops.Tanh(kept * c + taken * new)
    of_c = grads[1] + grads[0] * shown * (1 - squashed * squashed)
    parts = (
        of_c * new * taken * (1 - taken),
        of_c * c * kept * (1 - kept),
        of_c * taken * (1 - new * new),
        grads[0] * squashed * shown * (1 - shown),
    )
    return ops.concat(parts, 1), (ops.splat(0, state[0].type), of_c * kept)


def _gru_gates(gates: Value) -> Values:
    """Reset, update and new, and what the reset gate scales."""
    reset, kept, scaled, new = _split(gates, 4)
    reset = ops.Logistic(reset)
    return reset, ops.Logistic(kept), ops.Tanh(new + reset * scaled), scaled


def _gru(gates: Value, state: Values) -> Values:
    _, kept, new, _ = _gru_gates(gates)
    return [(state[0] - new) * kept + new]


def _gru_pullback(gates: Value, state: Values, grads: Values) -> _Pulled:
    reset, kept, new, scaled = _gru_gates(gates)
    of_new = grads[0] * (1 - kept) * (1 - new * new)
    both = of_new * scaled * reset * (1 - reset), grads[0] * (state[0] - new) * kept * (1 - kept)
    return ops.concat([*both, of_new * reset, of_new], 1), [grads[0] * kept]


def _tanh_pullback(gates: Value, state: Values, grads: Values) -> _Pulled:
    return grads[0] * (1 - ops.Tanh(gates) * ops.Tanh(gates)), [ops.splat(0, gates.type)]


def _relu_pullback(gates: Value, state: Values, grads: Values) -> _Pulled:
    return ops.where(gates <= 0, 0, grads[0]), [ops.splat(0, gates.type)]


_CELLS: dict[str, tuple[Callable[..., Values], Callable[..., _Pulled]]] = {
    "lstm": (_lstm, _lstm_pullback),
    "gru": (_gru, _gru_pullback),
    "rnn_tanh": (lambda gates, _: [ops.Tanh(gates)], _tanh_pullback),
    "rnn_relu": (lambda gates, _: [relu(gates)], _relu_pullback),
}


def _gates(cell: str, x: Value, h: Value) -> Value:
    if cell != "gru":
        return x + h
    xs, hs = _split(x, 3), _split(h, 3)
    return ops.concat([xs[0] + hs[0], xs[1] + hs[1], hs[2], xs[2]], 1)


def _product(x: Value, matrix: Value, axis: int) -> Value:
    return ops.Dot(x, matrix, ops.DotDims((1,), (axis,)), x.dtype)


def _scan(
    step: Callable[[Values, Values, Values], tuple[Values, Values]],
    state: Values,
    sequences: Values,
    weights: Values,
    outputs: Sequence[Shape],
    backwards: bool,
) -> Values:
    """Stacks of the shapes `outputs`, and then the last state."""
    steps, stacked, scanned = sequences[0].shape[0], len(outputs), len(sequences)

    def body(count: Value, carries: Values, captures: Values) -> Values:
        time = ops.scalar(steps - 1, count.dtype) - count if backwards else count
        rows = [ops.dynamic_index(x, time) for x in captures[:scanned]]
        state, ys = step(carries[stacked:], rows, captures[scanned:])
        return *(ops.dynamic_update_index(x, time, y) for x, y in zip(carries, ys)), *state

    stacks = (ops.Undefined(state[0].type.with_shape(shape)) for shape in outputs)
    return ops.fori_loop(steps, (*stacks, *state), (*sequences, *weights), body)


@imports("tensorweld.recurrence")
def recurrence(
    op: Op,
    inputs: Value,
    bias: Value,
    states: Values,
    matrix: Value,
    projection: Value | None,
    cell: str,
    backwards: bool,
) -> list[Value]:
    def step(state: Values, rows: Values, weights: Values) -> tuple[Values, Values]:
        bias, matrix, *projection = weights
        own = _product(state[0], matrix, 1) + ops.broadcast(bias, rows[0].shape)
        h, *rest = _CELLS[cell][0](gates := _gates(cell, rows[0], own), state)
        state = _product(h, projection[0], 1) if projection else h, *rest
        return state, (*state, gates)

    states = [*map(widened, states)]
    weights = [widened(x) for x in (bias, matrix, projection) if x is not None]
    stacks = [*map(op.shape_of, op.examples)]
    return [*_scan(step, states, [widened(inputs)], weights, stacks, backwards)[: len(stacks)]]


@imports("tensorweld.recurrence_backward")
def recurrence_backward(
    op: Op,
    grads: Values,
    gates: Value,
    states: Values,
    matrix: Value,
    projection: Value | None,
    cell: str,
    backwards: bool,
) -> list[Value]:
    """`states` are those before each step."""

    def step(later: Values, rows: Values, weights: Values) -> tuple[Values, Values]:
        (gates, *rest), (matrix, *projection) = rows, weights
        of_output, *of_rest = (own + carried for own, carried in zip(rest, later))
        of_shown = _product(of_output, projection[0], 0) if projection else of_output
        of_gates, of_state = _CELLS[cell][1](gates, rest[len(later) :], (of_shown, *of_rest))
        of_h = of_state[0] + _product(ops.slice_axis(of_gates, 1, 0, matrix.shape[0]), matrix, 0)
        return (of_h, *of_state[1:]), (of_gates, of_output)

    sequences = [widened(x) for x in (gates, *grads, *states)]
    weights = [widened(x) for x in (matrix, projection) if x is not None]
    zeros = [ops.full(x.shape[1:], 0, gates.dtype) for x in states]
    return [*_scan(step, zeros, sequences, weights, (gates.shape, states[0].shape), not backwards)]
