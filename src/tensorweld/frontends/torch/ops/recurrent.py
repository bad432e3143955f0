"""One direction of one layer of an LSTM, and its gradient, each as a loop over the steps.

The gates are in the order input, forget, cell, output.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import U8

_LSTM = 2


def _project(x: Value, matrix: Value) -> Value:
    return ops.Dot(x, matrix, ops.DotDims((x.rank - 1,), (1,)), x.dtype)


def _gates(x: Value) -> list[Value]:
    size = x.shape[-1] // 4
    parts = (ops.slice_axis(x, x.rank - 1, at * size, (at + 1) * size) for at in range(4))
    return [(ops.Tanh if at == 2 else ops.Logistic)(part) for at, part in enumerate(parts)]


def _inputs(x: Value, matrix: Value, biases: Sequence[Value]) -> Value:
    """What all steps add to their gates."""
    xs = _project(widened(x), widened(matrix))
    return xs + ops.broadcast(widened(biases[0]) + widened(biases[1]), xs.shape) if biases else xs


def _state(x: Value) -> Value:
    return widened(ops.reshape(x, x.shape[-2:]))


def _time(count: Value, steps: int, backwards: bool) -> Value:
    return (steps - 1) - count if backwards else count


@imports("mkldnn_rnn_layer")
def lstm(op: Op, x: Value, matrix: Value, recurrence: Value, *rest: Any) -> list[Value]:
    *biases, h, c, backwards, packed, mode, _, _, has_biases, _, is_batch_first, _ = rest
    if mode != _LSTM or packed or is_batch_first:
        raise UnsupportedError("it is supported only as `torch.nn.LSTM` calls it")

    def step(count: Value, carries: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
        (stack, h, c), (xs, recurrence) = carries, captures
        time = _time(count, x.shape[0], backwards)
        taken, kept, new, shown = _gates(ops.dynamic_index(xs, time) + _project(h, recurrence))
        c = kept * c + taken * new
        h = shown * ops.Tanh(c)
        return ops.dynamic_update_index(stack, time, h), h, c

    stack = ops.Undefined(_state(h).type.with_shape(op.shape))
    captures = _inputs(x, matrix, biases * has_biases), widened(recurrence)
    ys, *last = ops.fori_loop(x.shape[0], (stack, _state(h), _state(c)), captures, step)
    return [ys, *(ops.reshape(y, h.shape) for y in last), ops.full((0,), 0, U8)]


@imports("mkldnn_rnn_layer_backward")
def lstm_backward(op: Op, x: Value, matrix: Value, recurrence: Value, *rest: Any) -> list[Value]:
    """The outputs give all gates again at once, so that the forward pass saves nothing else."""
    *biases, first_h, first_c, ys, _, _, of_ys, of_h, of_c, backwards = rest[:11]
    steps, has_biases, recurrence = x.shape[0], rest[14], widened(recurrence)
    first = ops.broadcast(_state(first_h), (1, *ys.shape[1:]))
    earlier = ops.slice_axis(widened(ys), 0, int(backwards), steps - 1 + backwards)
    hs = ops.concat([earlier, first] if backwards else [first, earlier], 0)
    gates = _gates(_inputs(x, matrix, biases * has_biases) + _project(hs, recurrence))

    def replay(count: Value, carries: Sequence[Value], gates: Sequence[Value]) -> Sequence[Value]:
        (stack, c), time = carries, _time(count, steps, backwards)
        taken, kept, new = (ops.dynamic_index(gate, time) for gate in gates)
        return ops.dynamic_update_index(stack, time, c), kept * c + taken * new

    cs, _ = ops.fori_loop(steps, (ops.Undefined(hs.type), _state(first_c)), gates[:3], replay)

    def step(count: Value, carries: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
        (stack, of_h, of_c), (*stacks, recurrence) = carries, captures
        time = _time(count, steps, not backwards)
        taken, kept, new, shown, c, of_y = (ops.dynamic_index(y, time) for y in stacks)
        of_h, squashed = of_h + of_y, ops.Tanh(kept * c + taken * new)
        of_c += of_h * shown * (1 - squashed * squashed)
        parts = (
            of_c * new * taken * (1 - taken),
            of_c * c * kept * (1 - kept),
            of_c * taken * (1 - new * new),
            of_h * squashed * shown * (1 - shown),
        )
        of_gates = ops.concat(parts, 1)
        of_h = ops.Dot(of_gates, recurrence, ops.DotDims((1,), (0,)), c.dtype)
        return ops.dynamic_update_index(stack, time, of_gates), of_h, of_c * kept

    stack = ops.Undefined(hs.type.with_shape((*hs.shape[:2], matrix.shape[0])))
    inits = (ops.splat(0, _state(first_h).type) if y is None else _state(y) for y in (of_h, of_c))
    of_ys = ops.splat(0, hs.type) if of_ys is None else widened(of_ys)
    of_gates, *of_first = ops.fori_loop(
        steps, (stack, *inits), (*gates, cs, of_ys, recurrence), step
    )
    over_steps, dtype = ops.DotDims((0, 1), (0, 1)), hs.dtype
    of_bias = ops.reduce(ops.Add, of_gates, (0, 1))
    return [
        ops.Dot(of_gates, widened(matrix), ops.DotDims((2,), (0,)), dtype),
        *(ops.Dot(of_gates, y, over_steps, dtype) for y in (widened(x), hs)),
        *[of_bias if has_biases else ops.full(op.shape_of(op.examples[3]), 0, dtype)] * 2,
        *(ops.reshape(y, first_h.shape) for y in of_first),
    ]
