"""The same program on XLA, for comparison."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from tensorweld.compiler.module import Module, as_stablehlo
from tensorweld.diagnose.timing import Times, time_calls
from tensorweld.errors import UnsupportedError
from tensorweld.frontends.declared import is_static
from tensorweld.ir.types import Array
from tensorweld.jax_compat import xla_client

_PLATFORMS = {"cuda": "cuda", "hip": "rocm"}
"""XLA has no OpenCL back end, so that target is set beside XLA:CPU."""


@dataclass(frozen=True)
class XlaResult:
    version: str
    time: Times
    temp_bytes: int
    platform: str


@contextmanager
def _compiled(
    module: Module, arguments: Sequence[Array], platform: str = "cpu"
) -> Iterator[tuple[Any, Any]]:
    """XLA's executable and its device. What XLA refuses meanwhile becomes an error of ours."""
    program = module.program
    if not program.is_static and not program.sparse_params:
        given = [type_.with_shape(x.shape) for type_, x in zip(program.param_types, arguments)]
        module = Module(as_stablehlo(program, types=given))
    main, types = module.program.main, module.program.param_types
    if module.program.sparse_params or not all(is_static(t) and not t.is_token for t in types):
        raise UnsupportedError(
            f"@{main.name}: XLA takes no dynamic shapes, tokens or sparse tensors"
        )
    try:
        backend = get_backend(platform)
    except RuntimeError:
        raise UnsupportedError(f"this JAX has no {platform} back end to compare with") from None
    device = backend.devices()[0]
    try:
        with jax.enable_x64(True):
            yield (
                backend.compile_and_load(str(module), [device], xla_client.CompileOptions()),
                device,
            )
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"XLA cannot run @{main.name}: {reason}") from None


def run_on_xla(module: Module, arguments: Sequence[Any]) -> list[Array]:
    arrays = module.program.bind(arguments).arrays
    with _compiled(module, arrays) as (executable, device):
        results = executable.execute([jax.device_put(x.copy(), device) for x in arrays])
        return list(map(np.asarray, results))


def time_on_xla(
    module: Module, arguments: Sequence[Array], seconds: float, target: str = "cpu"
) -> XlaResult:
    """XLA takes every core, whatever number of threads tensorweld was given."""
    platform = _PLATFORMS.get(target, "cpu")
    with _compiled(module, arguments, platform) as (executable, device):
        placed: list[jax.Array] = []

        def place() -> None:
            """Again for each call if the program's text donates them."""
            if not placed or any(array.is_deleted() for array in placed):
                placed[:] = [jax.device_put(x.copy(), device) for x in arguments]

        place()
        execute = functools.partial(executable.execute, placed)
        times = time_calls(lambda: [x.block_until_ready() for x in execute()], seconds, place)
    temporaries = executable.get_compiled_memory_stats().temp_size_in_bytes
    return XlaResult(jax.__version__, times, temporaries, platform)
