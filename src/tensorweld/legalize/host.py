"""The only work that leaves native code: Python callbacks and third parties' custom calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.ir import ops
from tensorweld.ir.external import checked_function
from tensorweld.legalize.lowering import (
    Context,
    place_of,
    refusal,
)

CALLBACKS = "xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"
_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"


def host_call(op: ops.CustomCall, context: Context) -> ops.HostCall:
    number = None
    if op.target in CALLBACKS:
        number = _callback_number(op, context)
        name, function = "Python callback", context.callbacks[number]
    else:
        from tensorweld.legalize.third_party import compile_with_xla  # it imports JAX

        callbacks: Sequence[Callable[..., Any]] = ()
        if op.target == _BUFFER_CALLBACK:  # it is handed objects that only XLA makes
            callbacks = [context.callbacks[_callback_number(op, context)]] * len(context.callbacks)
        name, function = f"custom call {op.target!r}", compile_with_xla(op, callbacks)
    operand_types = tuple(x.type for x in op.xs)
    host = checked_function(place_of(op) + name, function, operand_types, op.types, number)
    return ops.HostCall(host, op.xs, op.types)


def _callback_number(op: ops.CustomCall, context: Context) -> int:
    index = dict(op.config).get("index")
    if not isinstance(index, int) or not 0 <= index < len(context.callbacks):
        raise refusal(
            op,
            "the program calls back into Python, and its text does not carry the function: "
            "compile the function itself with tensorweld.jit",
        )
    return index
