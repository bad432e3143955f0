"""One direction of one recurrent layer, and its gradient, each as a loop over the steps.

A cell takes the two terms of its gates, from the input and from the state, and the state. Its
pullback also takes the gradient of the new state, and gives those of the three.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.frontends.layers.functions import relu
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value

Values = Sequence[Value]
_Pulled = tuple[Value, Value, Values]


def _split(x: Value, count: int) -> list[Value]:
    size = x.shape[1] // count
    return [ops.slice_axis(x, 1, at * size, (at + 1) * size) for at in range(count)]


def _lstm_gates(x: Value, h: Value) -> list[Value]:
    """Input, forget, cell and output."""
    return [(ops.Tanh if at == 2 else ops.Logistic)(y) for at, y in enumerate(_split(x + h, 4))]


def _lstm(x: Value, h: Value, state: Values) -> Values:
    taken, kept, new, shown = _lstm_gates(x, h)
    c = kept * state[1] + taken * new
    return shown * ops.Tanh(c), c


def _lstm_pullback(x: Value, h: Value, state: Values, grads: Values) -> _Pulled:
    (taken, kept, new, shown), c = _lstm_gates(x, h), state[1]
    squashed = ops.Tanh(kept * c + taken * new)
    of_c = grads[1] + grads[0] * shown * (1 - squashed * squashed)
    parts = (
        of_c * new * taken * (1 - taken),
        of_c * c * kept * (1 - kept),
        of_c * taken * (1 - new * new),
        grads[0] * squashed * shown * (1 - shown),
    )
    of_gates = ops.concat(parts, 1)
    return of_gates, of_gates, (ops.splat(0, state[0].type), of_c * kept)


def _gru_gates(x: Value, h: Value) -> Values:
    """Reset, update and new, and what the reset gate scales."""
    xs, hs = _split(x, 3), _split(h, 3)
    reset = ops.Logistic(xs[0] + hs[0])
    return reset, ops.Logistic(xs[1] + hs[1]), ops.Tanh(xs[2] + reset * hs[2]), hs[2]


def _gru(x: Value, h: Value, state: Values) -> Values:
    _, kept, new, _ = _gru_gates(x, h)
    return [(state[0] - new) * kept + new]


def _gru_pullback(x: Value, h: Value, state: Values, grads: Values) -> _Pulled:
    reset, kept, new, scaled = _gru_gates(x, h)
    of_new = grads[0] * (1 - kept) * (1 - new * new)
    both = of_new * scaled * reset * (1 - reset), grads[0] * (state[0] - new) * kept * (1 - kept)
    return ops.concat([*both, of_new], 1), ops.concat([*both, of_new * reset], 1), [grads[0] * kept]


def _tanh_pullback(x: Value, h: Value, state: Values, grads: Values) -> _Pulled:
    of_gates = grads[0] * (1 - ops.Tanh(x + h) * ops.Tanh(x + h))
    return of_gates, of_gates, [ops.splat(0, state[0].type)]


def _relu_pullback(x: Value, h: Value, state: Values, grads: Values) -> _Pulled:
    of_gates = ops.where(x + h <= 0, 0, grads[0])
    return of_gates, of_gates, [ops.splat(0, state[0].type)]


_CELLS: dict[str, tuple[Callable[..., Values], Callable[..., _Pulled]]] = {
    "lstm": (_lstm, _lstm_pullback),
    "gru": (_gru, _gru_pullback),
    "rnn_tanh": (lambda x, h, _: [ops.Tanh(x + h)], _tanh_pullback),
    "rnn_relu": (lambda x, h, _: [relu(x + h)], _relu_pullback),
}


def _product(x: Value, matrix: Value, axis: int) -> Value:
    return ops.Dot(x, matrix, ops.DotDims((1,), (axis,)), x.dtype)


def _scan(
    step: Callable[[Values, Values, Values], tuple[Values, Values]],
    state: Values,
    sequences: Values,
    weights: Values,
    outputs: Values,
    backwards: bool,
) -> Values:
    """Stacks like `outputs`, and then the last state."""
    steps, stacked, scanned = sequences[0].shape[0], len(outputs), len(sequences)

    def body(count: Value, carries: Values, captures: Values) -> Values:
        time = ops.scalar(steps - 1, count.dtype) - count if backwards else count
        rows = [ops.dynamic_index(x, time) for x in captures[:scanned]]
        state, ys = step(carries[stacked:], rows, captures[scanned:])
        return *(ops.dynamic_update_index(x, time, y) for x, y in zip(carries, ys)), *state

    stacks = (ops.Undefined(x.type) for x in outputs)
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
        gates = _product(state[0], matrix, 1) + ops.broadcast(bias, rows[0].shape)
        h, *rest = _CELLS[cell][0](rows[0], gates, state)
        state = _product(h, projection[0], 1) if projection else h, *rest
        return state, state

    states = [*map(widened, states)]
    weights = [widened(x) for x in (bias, matrix, projection) if x is not None]
    stacks = [ops.broadcast(x, (inputs.shape[0], *x.shape)) for x in states]
    return [*_scan(step, states, [widened(inputs)], weights, stacks, backwards)[: len(states)]]


@imports("tensorweld.recurrence_backward")
def recurrence_backward(
    op: Op,
    grads: Values,
    inputs: Value,
    recurrent: Value,
    states: Values,
    matrix: Value,
    projection: Value | None,
    cell: str,
    backwards: bool,
) -> list[Value]:
    """`states` are those before each step."""
    has_two_terms = cell == "gru"

    def step(later: Values, rows: Values, weights: Values) -> tuple[Values, Values]:
        (x, h, *rest), (matrix, *projection) = rows, weights
        of_output, *of_rest = (own + carried for own, carried in zip(rest, later))
        of_shown = _product(of_output, projection[0], 0) if projection else of_output
        of_x, of_h, of_state = _CELLS[cell][1](x, h, rest[len(later) :], (of_shown, *of_rest))
        earlier = of_state[0] + _product(of_h, matrix, 0), *of_state[1:]
        return earlier, (of_x, *[of_h] * has_two_terms, of_output)

    sequences = [widened(x) for x in (inputs, recurrent, *grads, *states)]
    weights = [widened(x) for x in (matrix, projection) if x is not None]
    zeros = [ops.full(x.shape[1:], 0, sequences[0].dtype) for x in states]
    stacks = *sequences[: 1 + has_two_terms], sequences[2]
    found = _scan(step, zeros, sequences, weights, stacks, not backwards)
    return [*found[: 1 - has_two_terms], *found]
