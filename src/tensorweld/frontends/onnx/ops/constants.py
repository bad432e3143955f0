"""Ops that make a tensor from attributes and shapes."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic, maximum, resolved
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I64


@imports("Constant")
def constant(op: Op) -> Item:
    op.require(len(op.attributes) == 1, "it must have exactly one attribute")
    ((name, attribute),) = op.attributes.items()
    if name.startswith("value_string") or attribute.t.data_type == attribute.t.STRING:
        return op.elements(np.array(op[name], object))
    if name in ("value", "sparse_value"):
        importer = op.scope.importer
        tensor = attribute.t if name == "value" else attribute.sparse_tensor
        return importer.model.weights.read(tensor).value(importer.weight_name(op.node.name))
    return ops.constant(np.array(op[name], np.float32 if "float" in name else np.int64))


@imports("ConstantOfShape")
def constant_of_shape(op: Op) -> Value:
    shape, element = op.sizes(0) or [], op.get("value", np.float32(0))
    op.require(all(n >= 0 for n in shape), f"{shape} is no shape")
    return ops.broadcast(ops.constant(element.reshape(())), shape)


@imports("Shape")
def shape_of(op: Op) -> Value:
    extents = [*map(resolved, op.input(0).shape[op.get("start", 0) : op.get("end")])]
    return ops.constant(np.array(extents, object if any(map(is_dynamic, extents)) else np.int64))


@imports("Size")
def size_of(op: Op) -> Value:
    return ops.scalar(op.input(0).size, I64)


@imports("Range")
def range_(op: Op) -> Value:
    (start,), (limit,), (delta,) = map(op.context.sizes, op.inputs)
    dtype = op.input(0).dtype
    op.require(delta != 0, "its step is 0")
    if is_whole := all(is_dynamic(n) or n % 1 == 0 for n in (start, limit, delta)):
        start, limit, delta = (n if is_dynamic(n) else int(n) for n in (start, limit, delta))
    count = -((start - limit) // delta) if is_whole else math.ceil((limit - start) / delta)
    wide = op.dtype("stash_type", F32) if dtype.is_narrow else dtype
    steps = ops.iota((maximum(count, 0),), 0, wide)
    return ops.convert(steps * delta + start, dtype)


@imports("EyeLike")
def eye_like(op: Op) -> Value:
    x = op.input(0)
    op.require(x.rank == 2, f"{x.type} is no matrix")
    rows, columns = (ops.iota(x.shape, axis, I64) for axis in (0, 1))
    return ops.convert((columns - rows).eq(op["k"]), op.dtype("dtype", x.dtype))
