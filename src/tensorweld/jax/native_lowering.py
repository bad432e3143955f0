"""The primitive as one FFI call into native code."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import ORDER, TensorType
from tensorweld.jax.call_site import TARGET, CallSite
from tensorweld.jax.inner_module import InnerModule
from tensorweld.jax.native_source import NativeSource, unpacked
from tensorweld.jax.primitive import Role
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import ir, mlir, stablehlo

_SHARED_CALLS: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def check_platform(ctx: Any, settings: Settings) -> None:
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    if ctx.module_context.lowering_parameters.for_export:
        problem = "native code belongs to this process and cannot be exported"
    elif platforms != ("cpu",):
        problem = f"native code runs on the CPU, not on {', '.join(platforms)}"
    else:
        return
    raise UnsupportedError(f'{settings.name}: {problem}; use jit(backend="xla")')


def call_native(program: InnerModule, settings: Settings) -> Sequence[Any]:
    ctx, source = program.ctx, NativeSource(program, settings)
    guards = set(program.parameters_marked(Role.GUARD))
    if settings.chooses_guards:
        guards.update(source.choose_guards())
    donated = [at for at in program.parameters_marked(Role.DONATED) if at not in guards]
    has_elements = [type_.size > 0 for type_ in source.param_types]
    options = replace(settings.options, donate=tuple(at for at in donated if has_elements[at]))
    key = _new_key(ctx.module_context.axis_context, f"{settings.name}{source.param_types}")
    site = CallSite(source, options, sorted(at for at in guards if has_elements[at]), settings, key)
    # JAX keeps host callbacks, unlike its other keepalives, until the last run has ended.
    ctx.module_context.add_host_callback(site)

    result_types = source.result_types
    operands = list(map(_converted, program.operands, source.param_types))
    call = mlir.custom_call(
        TARGET,
        operands=operands,
        result_types=[_mlir_type(unpacked(type_)) for type_ in result_types],
        operand_layouts=[_row_major(type_) for type_ in source.param_types[: len(operands)]],
        result_layouts=[_row_major(type_) for type_ in result_types],
        operand_output_aliases={param: result for result, param in site.aliases},
        backend_config={"key": mlir.ir_attribute(np.int64(key))},
        has_side_effect=ORDER in result_types or source.draws,
        api_version=4,
    )
    return [_converted(x, type_) for x, type_ in zip(call.results, result_types) if type_ != ORDER]


def _new_key(axis_context: Any, description: str) -> int:
    """A key that no other process has, so that a stored executable never runs other code.

    Processes that run one program together are the exception. They wait for each other for ever
    unless their modules are equal, so each counts its calls of that description.
    """
    devices = getattr(axis_context, "num_devices", None) or axis_context.mesh.size
    if devices > 1 and jax.process_count() > 1:
        seed = hashlib.sha256(f"{description}{next(_SHARED_CALLS[description])}".encode()).digest()
    else:
        seed = os.urandom(8)
    return int.from_bytes(seed[:8]) >> 2 | 1 << 62


def _mlir_type(type_: TensorType) -> Any:
    if type_.is_token:
        return stablehlo.TokenType.get()
    return ir.RankedTensorType.get(type_.shape, mlir.dtype_to_ir_type(type_.dtype.numpy))


def _converted(value: Any, type_: TensorType) -> Any:
    wanted = _mlir_type(type_)
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _row_major(type_: TensorType) -> tuple[int, ...]:
    return () if type_.is_token else tuple(reversed(range(type_.rank)))
