"""Ops that make a tensor from attributes and shapes."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I64


@imports("Constant")
def constant(op: Op) -> Value:
    op.require(len(op.attributes) == 1, "it must have exactly one attribute")
    ((name, attribute),) = op.attributes.items()
    if name in ("value", "sparse_value"):
        importer = op.scope.importer
        tensor = attribute.t if name == "value" else attribute.sparse_tensor
        return importer.model.weights.read(tensor).value(importer.weight_name(op.node.name))
    if name.startswith("value_string"):
        raise op.unsupported("the element type string is not supported")
    return ops.constant(np.array(op[name], np.float32 if "float" in name else np.int64))


@imports("ConstantOfShape")
def constant_of_shape(op: Op) -> Value:
    shape, element = op.ints(0) or [], op.get("value", np.float32(0))
    op.require(min(shape, default=0) >= 0, f"{shape} is no shape")
    return ops.broadcast(ops.constant(element.reshape(())), shape)


@imports("Shape")
def shape_of(op: Op) -> Value:
    return ops.constant(np.array(op.input(0).shape[op.get("start", 0) : op.get("end")], np.int64))


@imports("Size")
def size_of(op: Op) -> Value:
    return ops.scalar(op.input(0).size, I64)


@imports("Range")
def range_(op: Op) -> Value:
    start, limit, delta = (op.array(at).item() for at in range(3))
    dtype = op.input(0).dtype
    op.require(delta != 0, "its step is 0")
    count = -((start - limit) // delta) if dtype.is_integer else math.ceil((limit - start) / delta)
    wide = op.dtype("stash_type", F32) if dtype.is_narrow else dtype
    steps = ops.iota((max(count, 0),), 0, wide)
    return ops.convert(steps * delta + start, dtype)


@imports("EyeLike")
def eye_like(op: Op) -> Value:
    x = op.input(0)
    op.require(x.rank == 2, f"{x.type} is no matrix")
    rows, columns = (ops.iota(x.shape, axis, I64) for axis in (0, 1))
    return ops.convert((columns - rows).eq(op["k"]), op.dtype("dtype", x.dtype))
