"""NumPy's broadcasting, which ONNX and PyTorch have and the graph's elementwise ops do not."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape


def common_shape(*shapes: Sequence[int]) -> Shape:
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [n for n in extents if n != 1] or [1]
        if any(n != first for n in others):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ShapeError(f"the shapes {listed} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


def broadcast_all(*xs: Value) -> list[Value]:
    """The values, broadcast to their common shape."""
    shape = common_shape(*(x.shape for x in xs))
    return [ops.broadcast(x, shape) for x in xs]


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    """x in exactly this shape. It may have extra leading axes of extent 1."""
    extra = max(x.rank - len(shape), 0)
    if common_shape(x.shape, shape) != (1,) * extra + tuple(shape):
        raise ShapeError(f"{x.type} does not broadcast to {list(shape)}")
    return ops.broadcast(ops.reshape(x, x.shape[extra:]), shape)


def broadcast_along(x: Value, axis: int, shape: Sequence[int]) -> Value:
    """A vector laid along one axis of this shape, or a single element repeated."""
    if x.size == 1:
        return ops.broadcast(ops.reshape(x, ()), shape)
    return ops.broadcast(x, shape, [axis % len(shape)])
