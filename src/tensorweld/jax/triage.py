"""Which of JAX's programs stay with XLA. Deciding it must cost far less than XLA's compile."""

from __future__ import annotations

import math
import os
import re
from typing import Any, NamedTuple

import jax

from tensorweld.jax_compat import compiler, ir, xla_client

_MANY_OPS = 32
"""From here on a call saves enough of XLA's dispatch, however small its arrays are."""
_FEW_OPS = 3
"""Fewer leave nothing to fuse."""
_MANY_ELEMENTS = 1 << 16
_FEW_ELEMENTS = 128
"""A call on so few takes the time of its dispatch, whatever its code."""
_JAX_ITSELF = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_CALLS_USER_CODE = re.compile(r"scan|while|cond|custom_linear_solve|checkpoint|remat\d?|.*_call")
_FREE_OPS = frozenset(
    ["builtin.module", "func.func", "func.call", "func.return"]
    + [f"stablehlo.{x}" for x in ["return", "constant", "broadcast_in_dim", "reshape", "convert"]]
)


class Request(NamedTuple):
    """What JAX would give XLA to compile."""

    backend: Any
    module: Any
    devices: Any
    options: Any
    callbacks: tuple[Any, ...]
    origin: str
    """The function that was traced, as `name at file:line`."""

    @property
    def name(self) -> str:
        symbol: str = self.module.operation.attributes["sym_name"].value
        return self.origin.partition(" at ")[0] or symbol.removeprefix("jit_")

    def compile_with_xla(self) -> Any:
        """Past JAX's persistent cache, and past the hook."""
        return compiler.backend_compile_and_load(
            self.backend, self.module, self.devices, self.options, self.callbacks
        )


def why_not_native(request: Request) -> str:
    if request.backend.platform != "cpu":
        return f"it is for the platform {request.backend.platform}"
    if len(request.devices) > 1:
        return "it runs on several devices"
    if type(request.backend) is not xla_client.Client:
        return "it is for another machine"
    if request.options.env_option_overrides:
        return "it has compiler_options, which are XLA's"
    if any(type(x).__module__.startswith("tensorweld.") for x in request.callbacks):
        return "it calls a function that tensorweld.jit compiles with options of its own"
    return ""


def why_not_worthwhile(request: Request) -> str:
    """How often a program will run is unknown, so this goes by what kind of program it is."""
    if f" at {_JAX_ITSELF}" in request.origin and not _CALLS_USER_CODE.fullmatch(request.name):
        return "too small to repay a compile: it is a single call of one of JAX's functions"
    ops = elements = 0

    def visit(op: Any) -> Any:
        nonlocal ops, elements
        if op.name not in _FREE_OPS:
            ops += _MANY_OPS if op.name == "stablehlo.while" else 1
            elements += _largest_tensor(op)
        return ir.WalkResult.ADVANCE if ops < _MANY_OPS else ir.WalkResult.INTERRUPT

    request.module.operation.walk(visit)
    if ops >= _MANY_OPS or (ops >= _FEW_OPS and elements >= _MANY_ELEMENTS):
        return ""
    return "too small to repay a compile: it has little to fuse, and no loop"


def has_only_small_tensors(request: Request) -> bool:
    sizes = []

    def visit(op: Any) -> Any:
        sizes.append(_largest_tensor(op))
        return ir.WalkResult.ADVANCE

    request.module.operation.walk(visit)
    return max(sizes) <= _FEW_ELEMENTS


def _largest_tensor(op: Any) -> int:
    types = (x.type for x in (*op.operands, *op.results))
    return max((math.prod(x.shape) for x in types if isinstance(x, ir.RankedTensorType)), default=0)
