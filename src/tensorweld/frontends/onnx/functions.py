"""The function bodies by which ONNX defines many of its ops."""

from __future__ import annotations

import functools

from onnx import FunctionProto, NodeProto, TypeProto, helper

from tensorweld.frontends.onnx.items import Item, Stack
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.schemas import Schema
from tensorweld.frontends.onnx.syntax import Body
from tensorweld.frontends.onnx.tensors import element_code
from tensorweld.ir.dims import is_dynamic
from tensorweld.ir.node import Value


def has_body(schema: Schema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body_of(op: Op) -> Body:
    schema = op.schema
    if schema is None or not has_body(schema):
        raise op.unsupported("it has no function body")
    dependent = schema.context_dependent_function_opset_versions
    versions = [*schema.function_opset_versions, *dependent]
    version = max((v for v in versions if v <= op.opset), default=min(versions))
    if version not in dependent:
        return _plain_body(schema, version)
    node = NodeProto(op_type=op.type, domain=op.node.domain, output=op.node.outputs)
    items = [op.item(at) for at in range(len(op.items))]
    node.input.extend("" if item is None else f"input{at}" for at, item in enumerate(items))
    for name, attribute in op.attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    types = [_type_proto(item).SerializeToString() for item in items]
    data = schema.get_context_dependent_function_with_opset_version(
        version, node.SerializeToString(), types
    )
    function = FunctionProto.FromString(data)
    if not function.node:
        raise op.unsupported("ONNX has no function body for these inputs and attributes")
    return Body(function)


@functools.cache
def _plain_body(schema: Schema, version: int) -> Body:
    return Body(FunctionProto.FromString(schema.get_function_with_opset_version(version)))


def _type_proto(item: Item) -> TypeProto:
    if isinstance(item, Value):
        shape = [None if is_dynamic(n) else int(n) for n in item.shape]
        return helper.make_tensor_type_proto(element_code(item.dtype), shape)
    if isinstance(item, Stack):
        element = helper.make_tensor_type_proto(element_code(item.rows.dtype), None)
        return helper.make_sequence_type_proto(element)
    if isinstance(item, tuple):
        return helper.make_sequence_type_proto(_type_proto(item[0] if item else None))
    return TypeProto()
