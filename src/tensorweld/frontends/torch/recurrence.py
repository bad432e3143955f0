"""Recurrent layers around one operator of ours, which becomes a loop.

PyTorch's own decompositions unroll the steps, so that each length is a new and long compile, and
they leave out the dropout between layers. All that is not sequential stays in ATen here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import linear

aten = torch.ops.aten

_LIBRARY = torch.library.Library("tensorweld", "DEF")
_SHARED = "Tensor[] states, Tensor matrix, Tensor? projection, str cell, bool backwards"
_LIBRARY.define(f"recurrence(Tensor inputs, Tensor bias, {_SHARED}) -> Tensor[]")
_LIBRARY.define(f"recurrence_backward(Tensor[] grads, Tensor gates, {_SHARED}) -> Tensor[]")


def _stacks(
    inputs: Any, bias: Any, states: Sequence[Any], matrix: Any, projection: Any, cell: str, _: bool
) -> list[Any]:
    """Each state after each step, and then the gates. `inputs` has what the steps add to those."""
    *leading, width = inputs.shape
    dtype = torch.promote_types(states[0].dtype, torch.float32)
    gates = inputs.new_empty((*leading, width // 3 * 4 if cell == "gru" else width), dtype=dtype)
    return [*(x.new_empty((inputs.shape[0], *x.shape)) for x in states), gates]


def _gradients(grads: Any, gates: Any, states: Sequence[Any], *_: Any) -> list[Any]:
    """Of the gates, of each step's output, and of the first states."""
    shapes = gates.shape, states[0].shape, *(x.shape[1:] for x in states)
    return [*map(states[0].new_empty, shapes)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    _, _, states, matrix, projection, ctx.cell, ctx.backwards = inputs
    ctx.save_for_backward(matrix, projection, *states, *output)


def _backward(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    matrix, projection, *rest, gates = ctx.saved_tensors
    stacks = rest[len(rest) // 2 :]
    before = [
        torch.cat([stack[1:], first[None]] if ctx.backwards else [first[None], stack[:-1]])
        for first, stack in zip(rest, stacks)
    ]
    of_gates, of_outputs, *of_states = torch.ops.tensorweld.recurrence_backward(
        grads[:-1], gates, before, matrix, projection, ctx.cell, ctx.backwards
    )
    of_inputs, of_recurrent, of_projection = of_gates, of_gates, None
    if ctx.cell == "gru":
        both, _, new = of_gates.split([n * matrix.shape[1] for n in (2, 1, 1)], -1)
        of_inputs, of_recurrent = torch.cat([both, new], -1), of_gates[..., : len(matrix)]
    if projection is not None:
        shown = gates.chunk(4, -1)[3].sigmoid().to(stacks[1].dtype) * stacks[1].tanh()
        of_projection = of_outputs.flatten(0, 1).T @ shown.flatten(0, 1)
    of_matrix = of_recurrent.flatten(0, 1).T @ before[0].flatten(0, 1)
    return of_inputs, of_recurrent.sum((0, 1)), of_states, of_matrix, of_projection, None, None


torch.library.register_fake("tensorweld::recurrence", _stacks, lib=_LIBRARY)
torch.library.register_fake("tensorweld::recurrence_backward", _gradients, lib=_LIBRARY)
torch.library.register_autograd(
    "tensorweld::recurrence", _backward, setup_context=_save, lib=_LIBRARY
)


def _direction(
    cell: str, x: Any, states: Sequence[Any], weights: Sequence[Any], backwards: bool
) -> Sequence[Any]:
    projection = weights[-1] if len(weights) % 2 else None
    biases = weights[2:4] if len(weights) >= 4 else (None, weights[1].new_zeros(len(weights[1])))
    inputs = linear(x, weights[0], biases[0])
    if cell != "gru":  # Under autocast, only a GRU's state keeps its type.
        states = [state.to(inputs.dtype) for state in states]
    stacks: Sequence[Any] = torch.ops.tensorweld.recurrence(
        inputs, biases[1], states, weights[1], projection, cell, backwards
    )
    return stacks[:-1]


def _layers(
    cell: str,
    x: Any,
    hidden: Any,
    weights: Sequence[Any],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Any, ...]:
    hidden, ways = hidden if cell == "lstm" else [hidden], 1 + is_bidirectional
    x, each, last = x.transpose(0, 1) if is_batch_first else x, len(weights) // (depth * ways), []
    for layer in range(depth):
        x, outputs = torch.dropout(x, dropout, is_training and layer > 0), []
        for way in range(ways):
            at = layer * ways + way
            own = weights[at * each : (at + 1) * each]
            stacks = _direction(cell, x, [state[at] for state in hidden], own, way == 1)
            outputs.append(stacks[0])
            last.append([stack[0 if way else -1] for stack in stacks])
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, cell).input: functools.partial(_layers, cell)
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
