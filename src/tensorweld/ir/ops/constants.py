"""Ops without operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from tensorweld.ir.dims import Dim, is_dynamic, resolved
from tensorweld.ir.node import Value
from tensorweld.ir.ops.dynamic import Extent
from tensorweld.ir.ops.elementwise import Convert
from tensorweld.ir.ops.shape import Broadcast, Concat, Reshape
from tensorweld.ir.types import I64, Array, DType, TensorType, dtype_of

_COMPARED_BY_CONTENT = 1 << 16  # bytes; larger arrays are weights, never hashed or copied


class Literal:
    """A read-only array as an attribute. Small ones are equal when their bits are."""

    def __init__(self, array: Array) -> None:
        self.array = np.asarray(array, order="C").view()
        self.array.flags.writeable = False
        content: bytes | int = self.array.ctypes.data
        if array.nbytes <= _COMPARED_BY_CONTENT:
            # It may come to stand for another program's, so it must outlast a change to its source.
            content = self.array.tobytes()
            self.array = np.frombuffer(content, array.dtype).reshape(array.shape)
        self._key = array.dtype, array.shape, content

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key


class Splat(Value):
    """One element, repeated. Every constant of one element is a splat."""

    bits: bytes
    type: TensorType

    def infer(self) -> TensorType:
        self.require(len(self.bits) == self.type.dtype.itemsize, "the element has the wrong size")
        return self.type

    @property
    def element(self) -> Array:
        return np.frombuffer(self.bits, self.dtype.numpy).reshape(())

    @property
    def value(self) -> Any:
        """The element as a Python number."""
        return self.element.item()

    def evaluate(self) -> Array:
        return np.broadcast_to(self.element, self.shape) if self.shape else self.element


class Constant(Value):
    literal: Literal

    def infer(self) -> TensorType:
        return TensorType(self.literal.array.shape, dtype_of(self.literal.array.dtype))

    def evaluate(self) -> Array:
        return self.literal.array


class Weight(Value):
    """A constant that no pass looks into, so that compiled code holds for any contents.

    Within a program, weights of one name are views of the same bytes.
    """

    name: str
    literal: Literal

    def infer(self) -> TensorType:
        return TensorType(self.literal.array.shape, dtype_of(self.literal.array.dtype))

    def evaluate(self) -> Array:
        return self.literal.array


class Outlined(Weight):
    """A number that stays in memory, so that kernels that differ only in it share their code.

    It is stored with the program, as a constant is. Its name only keeps equal numbers apart.
    """


def is_plus_zero(x: Value | None) -> bool:
    """Whether it is a splat with no bit set, which -0 is not."""
    return isinstance(x, Splat) and not any(x.bits)


class Iota(Value):
    """Each element is its own index along `axis`."""

    type: TensorType
    axis: int

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.type.rank, "{} has no axis {}", self.type, self.axis)
        return self.type

    def evaluate(self) -> Array:
        line = np.arange(self.shape[self.axis]).astype(self.dtype.numpy)
        return np.broadcast_to(line.reshape(-1, *[1] * (self.rank - self.axis - 1)), self.shape)


class Undefined(Value):
    """A tensor whose every element is overwritten before it is read, so it needs no filling.

    It evaluates and prints as zeros.
    """

    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        return np.zeros(self.shape, self.dtype.numpy)


def splat(number: Any, type_: TensorType) -> Splat:
    """Integers wrap to the type's width."""
    dtype = type_.dtype
    if is_dynamic(number):  # Only an importer has one, and it takes any value for a splat.
        element = Extent(number) if dtype is I64 else Convert(Extent(number), dtype)
        return cast(Splat, Broadcast(element, type_.shape, ()) if type_.rank else element)
    number = resolved(number)
    if dtype.is_integer:
        low, high = dtype.limits
        number = (int(number) - low) % (high - low + 1) + low
    with np.errstate(all="ignore"):
        return Splat(np.array(number, dtype.numpy).tobytes(), type_)


def scalar(number: Any, dtype: DType) -> Splat:
    return splat(number, TensorType((), dtype))


def full(shape: Sequence[int], number: Any, dtype: DType) -> Splat:
    return splat(number, TensorType(tuple(shape), dtype))


def constant(data: ArrayLike) -> Splat | Constant:
    """The array as a node: a splat if all its elements have the same bits."""
    array = np.asarray(data)
    if array.dtype == object and Dim in map(type, array.flat):
        sizes = Concat(tuple(full((1,), size, I64) for size in array.flat), 0)
        return cast(Constant, sizes if array.ndim == 1 else Reshape(sizes, array.shape))
    type_ = TensorType(array.shape, dtype_of(array.dtype))
    if array.size == 0:
        return Splat(bytes(array.itemsize), type_)
    first = array.flat[:1].tobytes()
    if not any(array.strides) or (
        array.nbytes <= _COMPARED_BY_CONTENT and array.tobytes() == first * array.size
    ):
        return Splat(first, type_)
    return Constant(Literal(array))


def weight(name: str, array: Array) -> Value:
    """A model's tensor. A small one is a plain constant, which rules may fold."""
    if array.nbytes <= _COMPARED_BY_CONTENT or array.dtype.kind == "c":
        return constant(array)
    return Weight(name, Literal(array))
