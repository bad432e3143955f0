"""How many bytes a kernel must move, and how much floating-point arithmetic it does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Index, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Tensor, Variable
from tensorweld.ir.steps import Kernel

_NOT_ARITHMETIC = ops.Convert | ops.Bitcast | ops.Select


def _places(node: Node) -> int:
    return volume(symbol for symbol in node.symbols if isinstance(symbol, Axis))


def _operations(node: Node) -> int:
    if not isinstance(node, ops.Elementwise) or isinstance(node, _NOT_ARITHMETIC):
        return 0
    return node.dtype.is_float * (1 + isinstance(node, ops.Fma))


def flops(stage: Stage) -> int:
    """Each value counts once for each point that it differs at, however often it is computed."""
    written = stage.points if stage.is_scan else volume(stage.axes)

    def times(node: Node) -> int:
        follows_totals = any(isinstance(symbol, Variable) for symbol in node.symbols)
        return written if follows_totals else _places(node)

    products = {reduction.summands[0] for reduction in stage.reductions if reduction.contracts}
    combining = sum(_operations(node) for r in stage.reductions for node in r.body.nodes)
    own = (_operations(x) * (stage.points if x in products else times(x)) for x in stage.nodes)
    return sum(own) + combining * stage.points


def float_bits(kernel: Kernel) -> int:
    """Narrow floats are computed as f32."""
    values = (node for stage in kernel.stages for node in stage.nodes if isinstance(node, Value))
    return max([32, *(value.dtype.bits for value in values if value.dtype.is_float)])


def _bytes(accesses: Iterable[tuple[Tensor, Index]]) -> dict[Tensor, int]:
    """Accesses with the same range and count are taken to touch the same elements."""
    regions: dict[Tensor, set[tuple[int, int, int]]] = defaultdict(set)
    for tensor, offset in accesses:
        regions[tensor].add((offset.lo, offset.hi, _places(offset)))
    touched = {}
    for tensor, found in regions.items():
        lows, highs, counts = zip(*found)
        elements = min(sum(counts), max(highs) - min(lows) + 1, tensor.size)
        touched[tensor] = elements * tensor.dtype.itemsize
    return touched


def bytes_read(kernel: Kernel) -> int:
    """Of what was there before it ran, counting an element once however often it is read."""
    loads = [load for stage in kernel.stages for load in stage.loads]
    read = [(load.tensor, load.offset) for load in loads if load.tensor not in kernel.writer_of]
    read += [(w.tensor, w.offset) for stage in kernel.stages for w in stage.writes if w.old]
    return sum(_bytes(read).values())


def bytes_written(kernel: Kernel) -> dict[Tensor, int]:
    return _bytes((w.tensor, w.offset) for stage in kernel.stages for w in stage.writes)
