"""Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.onnx.items import Item, as_row, leaves
from tensorweld.frontends.onnx.iteration import Loop
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.signature import Port
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64, TensorType

_TRUE = ops.scalar(True, BOOL)
_ENDLESS = 2**62
"""Exporters write a while loop with the largest limit, which no run can reach."""


def _declared_rows(op: Op, first: int) -> list[TensorType]:
    ports = [Port.of(info) for info in op["body"].output[first:]]
    shapes = ([dim if isinstance(dim, int) else 0 for dim in port.dims or ()] for port in ports)
    return [port.type.with_shape(shape) for port, shape in zip(ports, shapes)]


@imports("Loop")
def loop(op: Op) -> list[Item]:
    """As in ONNX Runtime, the body's condition ends even a loop that has no first one."""
    limit, condition = op.optional(0), ops.reshape(op.optional(1) or _TRUE, ())
    carries = tuple(op.item(at) for at in range(2, len(op.items)))
    shapes = [(1,) * len(Port.of(info).dims or ()) for info in op["body"].input[:2]]

    def step(counter: Value, carries: Sequence[Item]) -> Sequence[Item]:
        # No trip starts unless the condition holds.
        leading = map(ops.reshape, (counter, _TRUE), shapes)
        return op.scope.importer.run_graph(op, "body", [*leading, *carries])

    limit = limit and ops.reshape(limit, ())
    if limit and (known := op.constant(limit)) is not None:
        limit = None if known >= _ENDLESS else ops.constant(known)
    rows = 1 + len(carries)
    return Loop(op, step, limit, condition, carries, lambda: _declared_rows(op, rows)).outputs()


def _row(x: Value, at: Value) -> Value:
    return ops.dynamic_index(x, at) if x.shape[0] else ops.full(x.shape[1:], 0, x.dtype)


def _scanned(
    op: Op, states: Sequence[Value], xs: Sequence[Value], backward: Sequence[int]
) -> list[Value]:
    """A scan along the first axis of every input and output."""
    count = xs[0].shape[0]
    op.require(all(x.shape[0] == count for x in xs), "the scanned inputs differ in length")

    def step(counter: Value, carries: Sequence[Item]) -> Sequence[Item]:
        rows = [_row(x, count - 1 - counter if back else counter) for x, back in zip(xs, backward)]
        return [_TRUE, *op.scope.importer.run_graph(op, "body", [*carries, *rows])]

    limit, first = ops.scalar(count, I64), len(states)
    scan = Loop(op, step, limit, _TRUE, tuple(states), lambda: _declared_rows(op, first))
    return leaves(scan.outputs())


def _per_tensor(op: Op, name: str, count: int) -> Sequence[int]:
    given: Sequence[int] = op.get(name) or (0,) * count
    op.require(len(given) == count, f"{name} must have {count} entries")
    return given


@imports("Scan", since=9)
def scan(op: Op) -> list[Value]:
    count = op["num_scan_inputs"]
    states, xs = op.inputs[:-count], op.inputs[-count:]
    for at, (x, given) in enumerate(zip(xs, _per_tensor(op, "scan_input_axes", count))):
        axis = op.axis(given, x.rank)
        xs[at] = ops.transpose(x, (axis, *ops.other_axes(x.rank, (axis,))))
    results = _scanned(op, states, xs, _per_tensor(op, "scan_input_directions", count))
    outputs, stacks = results[: len(states)], results[len(states) :]
    axes, backward = (
        _per_tensor(op, f"scan_output_{s}", len(stacks)) for s in ("axes", "directions")
    )
    for stack, given, back in zip(stacks, axes, backward):
        axis = op.axis(given, stack.rank)
        perm = *range(1, axis + 1), 0, *range(axis + 1, stack.rank)
        outputs.append(ops.transpose(ops.Reverse(stack, (0,)) if back else stack, perm))
    return outputs


@imports("Scan", since=8)
def batched_scan(op: Op) -> list[Value]:
    """Every tensor has a batch axis first, and each entry of the batch may have its own length."""
    count, inputs = op["num_scan_inputs"], [op.input(at) for at in range(1, len(op.items))]
    (batch, longest), first = inputs[-1].shape[:2], len(inputs) - count
    entries = []
    for entry, length in enumerate(op.ints(0) or [longest] * batch):
        parts = [_row(x, ops.scalar(entry, I64)) for x in inputs]
        xs = [ops.slice_axis(x, 0, 0, length) for x in parts[first:]]
        results = _scanned(op, parts[:first], xs, _per_tensor(op, "directions", count))
        for at, stack in enumerate(results[first:], first):
            filler = ops.full((longest - length, *stack.shape[1:]), 0, stack.dtype)
            results[at] = ops.concat([stack, filler], 0)
        entries.append(list(map(as_row, results)))
    return [ops.concat(column, 0) for column in zip(*entries)]
