"""The custom call by which XLA reaches a call site."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.ir.types import ORDER, TensorType
from tensorweld.jax.call_site import CallSite
from tensorweld.jax.native_source import unpacked
from tensorweld.jax_compat import ir, mlir, stablehlo

if TYPE_CHECKING:
    from tensorweld.jax.device_call import DeviceSite


def key_from(seed: bytes) -> int:
    return int.from_bytes(seed[:8]) >> 2 | 1 << 62


def private_key() -> int:
    """A key that no other process has, so that a stored executable never runs other code."""
    return key_from(os.urandom(8))


def emit_call(site: CallSite | DeviceSite, arguments: Sequence[Any]) -> list[Any]:
    """At MLIR's current insertion point."""
    source, result_types = site.source, site.source.result_types
    operands = list(map(_converted, arguments, source.param_types))
    call = mlir.custom_call(
        site.target,
        operands=operands,
        result_types=[_mlir_type(unpacked(type_)) for type_ in result_types],
        operand_layouts=[_row_major(type_) for type_ in source.param_types[: len(operands)]],
        result_layouts=[_row_major(type_) for type_ in result_types],
        operand_output_aliases={param: result for result, param in site.aliases},
        backend_config={"key": mlir.ir_attribute(np.int64(site.key))},
        has_side_effect=ORDER in result_types or source.draws,
        api_version=4,
    )
    return [_converted(x, type_) for x, type_ in zip(call.results, result_types) if type_ != ORDER]


def _mlir_type(type_: TensorType) -> Any:
    if type_.is_token:
        return stablehlo.TokenType.get()
    return ir.RankedTensorType.get(type_.shape, mlir.dtype_to_ir_type(type_.dtype.numpy))


def _converted(value: Any, type_: TensorType) -> Any:
    wanted = _mlir_type(type_)
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _row_major(type_: TensorType) -> tuple[int, ...]:
    return () if type_.is_token else tuple(reversed(range(type_.rank)))
