"""Calls, custom calls, tokens, random numbers, and what a program says about its devices."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tensorweld.errors import ShapeError
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.stablehlo.importer import Call, Importer
from tensorweld.frontends.stablehlo.items import Item, as_declared, leaves
from tensorweld.frontends.stablehlo.ops.shapes import result_shape
from tensorweld.frontends.stablehlo.ops.table import HANDLERS, handles
from tensorweld.frontends.stablehlo.syntax import Operation, tensors_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import ORDER, TOKEN, TensorType

_SHAPE_OPERANDS = "indices_of_shape_operands"
_COMPOSITES_WITH_NODES = ("chlo.erf", "chlo.tan", "chlo.lgamma", "chlo.digamma", "chlo.top_k")


@handles("func.call", "composite")
def _call(importer: Importer, op: Operation, *arguments: Item) -> Any:
    # A portable artifact holds these CHLO ops as composites.
    if op.get("name") in _COMPOSITES_WITH_NODES:
        return HANDLERS[op["name"]](importer, op, *arguments)
    return Call(importer.body_of(op, str(op.callee)), arguments)


@handles("custom_call")
def _custom_call(importer: Importer, op: Operation, *operands: Item) -> Any:
    if op.get("called_computations"):
        raise op.unsupported("is not supported with called computations")
    giving_shapes = [int(at) for at in op.get(_SHAPE_OPERANDS, ())]
    xs = leaves([item for at, item in enumerate(operands) if at not in giving_shapes])
    types = _result_types(importer, op, leaves([operands[at] for at in giving_shapes]))
    has_effect = op.get("has_side_effect", False)
    if has_effect:
        xs, types = [*xs, importer.order], [*types, ORDER]
    attributes = tuple(
        (name, attribute.text)
        for name, attribute in op.attributes.items()
        if name not in ("call_target_name", _SHAPE_OPERANDS)
    )
    if giving_shapes and "operand_layouts" in op.attributes:
        layouts = re.findall(r"dense<.*?xindex>", op.attributes["operand_layouts"].text)
        kept = ", ".join(text for at, text in enumerate(layouts) if at not in giving_shapes)
        attributes = tuple((dict(attributes) | {"operand_layouts": f"[{kept}]"}).items())
    call = ops.CustomCall(op["call_target_name"], tuple(xs), tuple(types), _config(op), attributes)
    if has_effect:
        importer.order = call.results[-1]
    return as_declared(op.types, iter(call.results))


def _result_types(importer: Importer, op: Operation, shapes: Sequence[Value]) -> list[TensorType]:
    types = list(tensors_of(op.types, op.location))
    if shapes:
        return [
            type_ if type_.is_token else type_.with_shape(importer.integers(op, shape, "shape"))
            for type_, shape in zip(types, shapes)
        ]
    if not all(map(is_static, types)):
        raise op.unsupported(f"@{op['call_target_name']} has a result of unknown shape")
    return types


def _config(op: Operation) -> tuple[tuple[str, int | float | str], ...]:
    config = op.get("mhlo.backend_config") or op.get("backend_config") or {}
    entries = config.items() if isinstance(config, dict) else [("backend_config", config)]
    return tuple((name, value) for name, value in entries if isinstance(value, int | float | str))


@handles("@shape_assertion")
def _shape_assertion(importer: Importer, op: Operation, holds: Value, *sizes: Value) -> tuple[()]:
    if not importer.integers(op, holds, "condition")[0]:
        shown = (importer.integers(op, size, "size")[0] for size in sizes)
        words = {f"{{{at}}}": str(size) for at, size in enumerate(shown)}
        message = op.get("error_message", "a shape assertion fails")
        raise ShapeError(re.sub(r"\{\d+\}", lambda hole: words.get(hole[0], hole[0]), message))
    return ()


@handles("after_all", "create_token")
def _after_all(importer: Importer, op: Operation, *tokens: Value) -> Value:
    return ops.AfterAll(tokens, TOKEN)


@handles("rng")
def _rng(importer: Importer, op: Operation, a: Value, b: Value, shape: Value) -> Value:
    importer.draws += 1
    return ops.Rng(op["rng_distribution"], a, b, result_shape(importer, op, shape), importer.draws)


@handles("rng_bit_generator", "@stablehlo.dynamic_rng_bit_generator")
def _rng_bits(importer: Importer, op: Operation, state: Value, shape: Value | None = None) -> Node:
    _, type_ = tensors_of(op.types, op.location)
    if shape is not None:
        type_ = type_.with_shape(importer.integers(op, shape, "shape"))
    return ops.RngBitGenerator(op["rng_algorithm"], state, type_)


@handles("replica_id", "partition_id", one_device=True)
def _device_id(importer: Importer, op: Operation) -> Value:
    return ops.splat(0, op.type)


@handles(
    "sdy.sharding_constraint",
    "sdy.reshard",
    "sdy.propagation_barrier",
    "sdy.data_flow_edge",
    "@Sharding",
    "@LayoutConstraint",
    "@annotate_device_placement",
    "@xla.sdy.FuncResultSharding",
    one_device=True,
)
def _annotation(importer: Importer, op: Operation, *items: Item) -> Sequence[Item]:
    return items


@handles("sdy.sharding_group", "@xla.sdy.ShardingGroup", one_device=True)
def _sharding_group(importer: Importer, op: Operation, item: Item) -> tuple[()]:
    return ()


@handles("sdy.named_computation", "sdy.manual_computation", one_device=True)
def _computation(importer: Importer, op: Operation, *items: Item) -> Any:
    """Where each shard is the whole, there is only a region to run."""
    (block,) = op.regions
    shards, wholes = tensors_of(block.param_types, op.location), leaves(list(items))
    if any(is_static(shard) and shard != x.type for shard, x in zip(shards, wholes)):
        raise op.unsupported("is not supported on more than one device")
    return importer.run(block, items, importer.values)
