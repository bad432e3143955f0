"""RNN, GRU and LSTM. The inputs of all steps are projected at once, and a loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorweld.frontends.layers import functions
from tensorweld.frontends.layers.functions import clamped
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.integers import integer_product
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.quantization import quantize_dynamically
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32

Activation = Callable[[Value], Value]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (functions.elu, (1,)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "relu": (functions.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.Tanh(x * beta) * alpha, (1, 1)),
    "sigmoid": (ops.Logistic, ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (ops.Tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, (1,)),
}
"""Each function, with the defaults of its alpha and beta."""
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _kind(op: Op) -> str:
    return op.type.removeprefix("DynamicQuantize")


def _activations(op: Op, directions: int) -> Iterator[Activation]:
    """Only the functions that have an alpha or a beta take one from the lists."""
    lists = [iter(op.get(name, ())) for name in ("activation_alpha", "activation_beta")]

    def bound(function: Callable[..., Value], defaults: Sequence[float]) -> Activation:
        numbers = [next(given, default) for given, default in zip(lists, defaults)]
        return lambda x: function(x, *numbers)

    names = op.get("activations") or _DEFAULTS[_kind(op)] * directions
    op.require(len(names) >= len(_DEFAULTS[_kind(op)]) * directions, "it has too few activations")
    for name in names:
        op.require(name.lower() in _ACTIVATIONS, f"no activation is {name!r}")
    return iter([bound(*_ACTIVATIONS[name.lower()]) for name in names])


Matrix = Sequence[Value]
"""Floats with a row for each output, or bytes with a column for each, scales and zero points."""


def _project(x: Value, matrix: Matrix) -> Value:
    if len(matrix) == 1:
        return ops.Dot(x, matrix[0], ops.DotDims((x.rank - 1,), (1,)), x.dtype)
    (codes, scale, zero), (weights, scales, zeros) = quantize_dynamically(x), matrix
    total = ops.convert(integer_product(codes, weights, zero, zeros), x.dtype)
    return total * ops.broadcast(ops.broadcast(scale, scales.shape) * scales, total.shape)


def _split(x: Value, count: int, axis: int = -1) -> list[Value]:
    size = x.shape[axis] // count
    return [ops.slice_axis(x, axis % x.rank, n * size, (n + 1) * size) for n in range(count)]


class _Cell(NamedTuple):
    """One step of one direction, from the projected input and the states to the next states."""

    op: Op
    activations: Sequence[Activation]

    def activate(self, which: int, x: Value) -> Value:
        if (limit := self.op.get("clip")) is not None:
            x = clamped(x, -limit, limit)
        return self.activations[which](x)

    def rnn(self, x: Value, r: Matrix, bias: Value, _: Value, h: Value) -> Sequence[Value]:
        return [self.activate(0, x + _project(h, r) + ops.broadcast(bias, x.shape))]

    def gru(self, x: Value, r: Matrix, bias: Value, _: Value, h: Value) -> Sequence[Value]:
        xs, rs, biases = _split(x, 3), _split(r[0], 3, 0), _split(ops.broadcast(bias, x.shape), 3)

        def recurrence(gate: int, h: Value) -> Value:
            return _project(h, [rs[gate]]) + biases[gate]

        update, reset = (self.activate(0, xs[gate] + recurrence(gate, h)) for gate in (0, 1))
        is_late = self.op["linear_before_reset"]
        past = reset * recurrence(2, h) if is_late else recurrence(2, reset * h)
        return [(1 - update) * self.activate(1, xs[2] + past) + update * h]

    def lstm(
        self, x: Value, r: Matrix, bias: Value, peepholes: Value, h: Value, c: Value
    ) -> Sequence[Value]:
        gates = _split(x + _project(h, r) + ops.broadcast(bias, x.shape), 4)

        def gate(which: int, c: Value) -> Value:
            if self.op.optional(7) is None:
                return self.activate(0, gates[which])
            seen = ops.broadcast(_split(peepholes, 3)[which], c.shape) * c
            return self.activate(0, gates[which] + seen)

        taken = gate(0, c)
        kept = 1 - taken if self.op.get("input_forget") else gate(2, c)
        c = kept * c + taken * self.activate(1, gates[3])
        return gate(1, c) * self.activations[2](c), c


def _one_direction(op: Op, direction: int, backwards: bool, cell: _Cell) -> Sequence[Value]:
    """The hidden state after each step, and then the last states."""
    order = (1, 0, 2) if op.get("layout") else (0, 1, 2)
    x = ops.transpose(ops.widened(op.input(0)), order)
    is_quantized = op.type != _kind(op)
    (steps, batch, _), hidden = x.shape, op.input(2).shape[1 if is_quantized else -1]
    width, lengths = _GATES[_kind(op)] * hidden, op.optional(4)

    def own(at: int, *shape: int) -> Value:
        """This direction's part of an input, or zeros."""
        if (given := op.optional(at)) is None:
            return ops.full(shape, 0, x.dtype)
        given = ops.transpose(given, order) if at in (5, 6) else given
        op.require(given.shape[1:] == shape, f"input {at} must end in the extents {shape}")
        part = ops.index_axis(given, 0, direction)
        return ops.widened(part) if part.dtype.is_float else part

    def matrix(at: int, length: int) -> Matrix:
        if not is_quantized:
            return [own(at, width, length)]
        scales, zeros = (
            own(n, *[width] * (op.input(n).rank - 1)) for n in (6 + 2 * at, 7 + 2 * at)
        )
        return own(at, length, width), scales, op.folded(zeros)

    def step(count: Value, carries: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
        (stack, *states), (xs, limits, bias, peepholes, *r) = carries, captures
        time = (steps - 1) - count if backwards else count
        following = getattr(cell, _kind(op).lower())(
            ops.dynamic_index(xs, time), r, bias, peepholes, *states
        )
        output = following[0]
        if lengths is not None:
            is_running = ops.broadcast_leading(
                ops.broadcast_leading(time, limits.shape) < limits, output.shape
            )
            following = [ops.Select(is_running, *pair) for pair in zip(following, states)]
            output = ops.where(is_running, output, 0)
        return ops.dynamic_update_index(stack, time, output), *following

    input_bias, state_bias = _split(own(3, 2 * width), 2)
    xs = _project(x, matrix(1, x.shape[2]))
    xs += ops.broadcast(input_bias, xs.shape)
    limits = op.within(lengths or ops.full([batch], steps, I32), 0, steps, "a sequence length")
    limits = ops.convert(limits, I32)
    states = [own(at, batch, hidden) for at in ((5, 6) if _kind(op) == "LSTM" else (5,))]
    stack = ops.Undefined(x.type.with_shape((steps, batch, hidden)))
    captures = xs, limits, state_bias, own(7, 3 * hidden), *matrix(2, hidden)
    outputs, *last = ops.fori_loop(steps, (stack, *states), captures, step)
    return outputs, *(
        ops.where(ops.broadcast_leading(limits > 0, state.shape), state, 0) for state in last
    )


@imports("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(op: Op) -> list[Value]:
    """The whole input, and each step's hidden state, are quantized to their own ranges."""
    activations = "activations activation_alpha activation_beta clip"
    accept_only(op, f"{activations} direction hidden_size input_forget", 12)
    return recurrent(op)


@imports(*_GATES)
def recurrent(op: Op) -> list[Value]:
    way = op.get("direction", "forward")
    op.require(way in _BACKWARDS, f"no direction is {way!r}")
    directions = _BACKWARDS[way]
    activations, runs = _activations(op, len(directions)), []
    for direction, backwards in enumerate(directions):
        cell = _Cell(op, [next(activations) for _ in _DEFAULTS[_kind(op)]])
        runs.append(_one_direction(op, direction, backwards, cell))
    results = []
    for parts in zip(*runs):
        axis, shape = parts[0].rank - 2, parts[0].shape
        y = ops.concat([ops.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)
        if op.get("layout"):
            y = ops.transpose(y, (axis + 1, *range(axis + 1), axis + 2))
        results.append(ops.convert(y, op.input(0).dtype))
    return results
