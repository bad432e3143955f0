"""Element types and tensor types."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.errors import UnsupportedError

Array = NDArray[Any]
Shape = tuple[int, ...]


class Kind(Enum):
    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()
    TOKEN = auto()

    __hash__ = object.__hash__  # An enum's own is Python code.


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type, named as in MLIR. Types under 8 bits take one byte each in memory."""

    name: str
    kind: Kind
    bits: int
    numpy_name: str

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Types are compared by identity, so a pickle or a copy of one is the type itself."""
        if DTYPES.get(self.name) is self:
            return _named, (self.name,)
        return DType, (self.name, self.kind, self.bits, self.numpy_name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # A saved executable needs only NumPy, unless it has such a type.

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return found

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_bool(self) -> bool:
        return self.kind is Kind.BOOL

    @cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @cached_property
    def is_integer(self) -> bool:
        return self.kind is Kind.SIGNED or self.kind is Kind.UNSIGNED

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @cached_property
    def is_inexact(self) -> bool:
        return self.is_float or self.is_complex

    @cached_property
    def is_narrow(self) -> bool:
        """Whether processors lack arithmetic on this type."""
        return self.bits < 32 if self.is_float else self.is_integer and self.bits < 8

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @property
    def real(self) -> DType:
        """The type of each part of a complex number; any other type itself."""
        return DTYPES[f"f{self.bits // 2}"] if self.is_complex else self

    @property
    def unsigned(self) -> DType:
        return DTYPES[f"ui{self.bits}"]

    @property
    def signed(self) -> DType:
        return DTYPES[f"i{self.bits}"]


DTYPES: dict[str, DType] = {}
BY_NUMPY_NAME: dict[str, DType] = {}
_BY_NUMPY: dict[np.dtype[Any], DType] = {}


def _named(name: str) -> DType:
    return DTYPES[name]


def _define(name: str, kind: Kind, bits: int, numpy_name: str) -> DType:
    dtype = DType(name, kind, bits, numpy_name)
    DTYPES[name] = dtype
    BY_NUMPY_NAME.setdefault(numpy_name, dtype)
    return dtype


BOOL = _define("i1", Kind.BOOL, 1, "bool")
I2, I4, I8, I16, I32, I64 = (
    _define(f"i{bits}", Kind.SIGNED, bits, f"int{bits}") for bits in (2, 4, 8, 16, 32, 64)
)
U2, U4, U8, U16, U32, U64 = (
    _define(f"ui{bits}", Kind.UNSIGNED, bits, f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64)
)
F4 = _define("f4E2M1FN", Kind.FLOAT, 4, "float4_e2m1fn")
F8_TYPES = tuple(
    _define(f"f8{form}", Kind.FLOAT, 8, f"float8_{form.lower()}")
    for form in (
        "E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU",
    )
)  # fmt: skip
BF16 = _define("bf16", Kind.FLOAT, 16, "bfloat16")
F16, F32, F64 = (_define(f"f{bits}", Kind.FLOAT, bits, f"float{bits}") for bits in (16, 32, 64))
C64 = _define("complex<f32>", Kind.COMPLEX, 64, "complex64")
C128 = _define("complex<f64>", Kind.COMPLEX, 128, "complex128")


def dtype_of(numpy_type: DTypeLike) -> DType:
    given = np.dtype(numpy_type)
    if given not in _BY_NUMPY:
        if (found := BY_NUMPY_NAME.get(given.name)) is None or found.numpy != given:
            raise UnsupportedError(f"element type {given} is not supported")
        _BY_NUMPY[given] = found
    return _BY_NUMPY[given]


class TensorType(NamedTuple):
    """A shape and an element type.

    An axis listed in `bounded` has a run-time size; its entry in `shape` is the capacity.
    """

    shape: Shape
    dtype: DType
    bounded: tuple[int, ...] = ()

    def __repr__(self) -> str:
        extents = (f"<={n}" if i in self.bounded else str(n) for i, n in enumerate(self.shape))
        return self.dtype.name if self.is_token else f"{self.dtype}[{','.join(extents)}]"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_token(self) -> bool:
        return self.dtype.kind is Kind.TOKEN

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DType) -> TensorType:
        return self if dtype is self.dtype else TensorType(self.shape, dtype, self.bounded)


def reinterpret(array: Array, type_: TensorType) -> Array:
    """The same bytes as another type. Native code holds a complex number as a pair of floats."""
    return np.ascontiguousarray(array).reshape(-1).view(type_.dtype.numpy).reshape(type_.shape)


@functools.cache
def scalar_type(dtype: DType) -> TensorType:
    return TensorType((), dtype)


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


# Tokens hold no elements, so no stage needs a case for them beyond keeping their order.
TOKEN = TensorType((0,), _define("token", Kind.TOKEN, 8, "bool"))
"""A token that the program itself mentions."""
ORDER = TensorType((0,), _define("order", Kind.TOKEN, 8, "bool"))
"""The token that import threads through every effect. It is never printed."""
