"""ONNX's element types, and its tensors as arrays and as nodes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DTYPES, Array, DType, TensorType, dtype_of

_NAMES = {
    "FLOAT": "f32", "DOUBLE": "f64", "FLOAT16": "f16", "BFLOAT16": "bf16", "BOOL": "i1",
    "COMPLEX64": "complex<f32>", "COMPLEX128": "complex<f64>",
    "FLOAT8E4M3FN": "f8E4M3FN", "FLOAT8E4M3FNUZ": "f8E4M3FNUZ", "FLOAT8E5M2": "f8E5M2",
    "FLOAT8E5M2FNUZ": "f8E5M2FNUZ", "FLOAT8E8M0": "f8E8M0FNU", "FLOAT4E2M1": "f4E2M1FN",
    **{f"INT{bits}": f"i{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"UINT{bits}": f"ui{bits}" for bits in (2, 4, 8, 16, 32, 64)},
}  # fmt: skip
_ONNX_NAMES: dict[int, str] = {code: name for name, code in TensorProto.DataType.items()}
_DTYPES = {code: DTYPES[_NAMES[name]] for code, name in _ONNX_NAMES.items() if name in _NAMES}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def element_name(code: int) -> str:
    return _ONNX_NAMES.get(code, f"number {code}").lower()


def element_type(code: int) -> DType:
    """The type that a `TensorProto.DataType` stands for."""
    if code not in _DTYPES:
        raise UnsupportedError(f"the element type {element_name(code)} is not supported")
    return _DTYPES[code]


def element_code(dtype: DType) -> int:
    return _CODES[dtype]


def is_packed(dtype: DType) -> bool:
    return dtype.bits < 8 and not dtype.is_bool


class Stored(NamedTuple):
    """A tensor as a model holds it."""

    type: TensorType
    data: Array
    """The elements. Under 8 bits, a vector of the bytes that pack them, low bits first."""

    def array(self) -> Array:
        """The elements, those under 8 bits unpacked to a byte each."""
        if not is_packed(self.type.dtype):
            return self.data
        bits = self.type.dtype.bits
        fields = self.data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        flat: Array = fields.reshape(-1)[: self.type.size]
        return flat.view(self.type.dtype.numpy).reshape(self.type.shape)

    def value(self, name: str) -> Value:
        """A large tensor is a weight, which stays packed in memory."""
        held = ops.weight(name, self.data)
        if not is_packed(self.type.dtype):
            return held
        if not isinstance(held, ops.Weight):
            return ops.constant(self.array())
        fields = ops.Repack(held, self.type.dtype)
        flat = ops.slice_axis(ops.reshape(fields, [fields.size]), 0, 0, self.type.size)
        return ops.reshape(flat, self.type.shape)


def declared_type(tensor: TensorProto | SparseTensorProto) -> TensorType:
    named = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
    limits.check_rank(len(tensor.dims), f"tensor {named.name!r}")
    if min(tensor.dims, default=0) < 0:
        raise ParseError(f"tensor {named.name!r} has the shape {list(tensor.dims)}")
    return TensorType(tuple(tensor.dims), element_type(named.data_type))


def stored_bytes(type_: TensorType) -> int:
    return math.ceil(type_.size * type_.dtype.bits / 8) if is_packed(type_.dtype) else type_.nbytes


def from_bytes(type_: TensorType, data: Array) -> Stored:
    """`data` is copied only if it lies at an address that its elements cannot be read from."""
    if is_packed(type_.dtype):
        return Stored(type_, data)
    return Stored(type_, np.require(data.view(type_.dtype.numpy).reshape(type_.shape), None, "A"))


def from_array(array: Array) -> Stored:
    type_ = TensorType(array.shape, dtype_of(array.dtype))
    if is_packed(type_.dtype):
        array = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return Stored(type_, array)


def size_mismatch(tensor: TensorProto, type_: TensorType) -> ParseError:
    return ParseError(f"tensor {tensor.name!r} does not hold the elements of its type, {type_}")


def from_proto(tensor: TensorProto) -> Stored:
    """For a tensor whose elements are in the message itself."""
    type_ = declared_type(tensor)
    if tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8)
        if len(data) != stored_bytes(type_):
            raise size_mismatch(tensor, type_)
        return from_bytes(type_, data)
    try:
        return from_array(numpy_helper.to_array(tensor))
    except (ValueError, TypeError):
        raise size_mismatch(tensor, type_) from None


def from_sparse(tensor: SparseTensorProto, values: Array, indices: Array) -> Stored:
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError):
        name = tensor.values.name
        raise ParseError(f"the indices of sparse tensor {name!r} do not fit it") from None
    return from_array(dense)
