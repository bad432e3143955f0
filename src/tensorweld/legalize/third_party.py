"""Runs a custom call that someone registered with XLA, as a module of that one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.interpreters import mlir

from tensorweld.ir import ops
from tensorweld.ir.mlir_syntax import mlir_string, mlir_type
from tensorweld.ir.types import ORDER, Array
from tensorweld.jax_compat import xla_client
from tensorweld.legalize.lowering import refusal

_ABOUT_THE_WHOLE_PROGRAM = "mhlo.sharding", "sdy."


def _module_text(op: ops.CustomCall) -> str:
    """Tokens are made and dropped inside the module: the order of calls is the caller's matter."""
    operands = [x.type for x in op.xs if x.type != ORDER]
    results = [type_ for type_ in op.types if type_ != ORDER]
    params = [f"%x{at}: {mlir_type(t)}" for at, t in enumerate(operands) if not t.is_token]
    arguments = ["%token" if t.is_token else f"%x{at}" for at, t in enumerate(operands)]
    returned = {f"%r#{at}": mlir_type(t) for at, t in enumerate(results) if not t.is_token}
    attributes = [
        f"{mlir_string(name)} = {text}"
        for name, text in (("call_target_name", mlir_string(op.target)), *op.attributes)
        if not name.startswith(_ABOUT_THE_WHOLE_PROGRAM)
    ]
    return f"""
    func.func public @main({", ".join(params)}) -> ({", ".join(returned.values())}) {{
      %token = stablehlo.create_token : !stablehlo.token
      {f"%r:{len(results)} =" if results else ""} "stablehlo.custom_call"({", ".join(arguments)})
        {{{", ".join(attributes)}}}
        : ({", ".join(map(mlir_type, operands))}) -> ({", ".join(map(mlir_type, results))})
      "func.return"({", ".join(returned)}) : ({", ".join(returned.values())}) -> ()
    }}"""


def compile_with_xla(
    op: ops.CustomCall, callbacks: Sequence[Callable[..., Any]]
) -> Callable[..., Sequence[Array | None]]:
    """A function of the call's operands, in which None stands for a token."""
    client: Any = backend.get_backend("cpu")
    device = client.local_devices()[0]
    devices = xla_client.DeviceList((device,))
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    module = mlir.ir.Module.parse(_module_text(op), mlir.make_ir_context())
    try:
        executable = client.compile_and_load(module, devices, options, list(callbacks))
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).splitlines()[0]
        raise refusal(op, f"custom call {op.target!r} cannot run on the CPU: {reason}") from None
    tokens = [type_.is_token for type_ in op.types if type_ != ORDER]

    def run(*operands: Array | None) -> Sequence[Array | None]:
        with jax.enable_x64(True):  # or 64-bit operands would be narrowed
            buffers = [jax.device_put(x, device) for x in operands if x is not None]
        launched = executable.execute_sharded(buffers, with_tokens=True)
        launched.consume_token().block_until_ready()
        arrays = (
            np.asarray(shard) for (shard,) in launched.disassemble_into_single_device_arrays()
        )
        return [None if is_token else next(arrays) for is_token in tokens]

    return run
