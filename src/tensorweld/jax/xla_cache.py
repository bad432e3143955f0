"""XLA's executables for the small programs that stay with it, in tensorweld's disk cache.

A library's start-up makes hundreds of eager calls, and each loads ten times as fast as it compiles.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax

from tensorweld.jax.triage import Request, has_only_small_tensors
from tensorweld.jax_compat import version, xla_client
from tensorweld.runtime.cache import ObjectCache

_MOST_CONSTANT_ELEMENTS = 1 << 10


def compile_or_load(request: Request, with_xla: Callable[[], Any]) -> Any:
    key, backend, disk = _key(request), request.backend, ObjectCache.default()
    if key is None:
        return with_xla()
    if stored := disk.get(key):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return backend.deserialize_executable(stored, request.devices, request.options)
    if has_only_small_tensors(request):  # LLVM's loop passes are half of a random draw's compile.
        debug = request.options.executable_build_options.debug_options
        debug.xla_backend_optimization_level = min(debug.xla_backend_optimization_level, 1)
    executable = with_xla()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        disk.put(key, backend.serialize_executable(executable))
    return executable


def _key(request: Request) -> str | None:
    """None if JAX's cache is set up or off, XLA is to dump its work, or the program holds data."""
    flags, config = os.environ.get("XLA_FLAGS", ""), jax.config
    if not config.jax_enable_compilation_cache or config.jax_compilation_cache_dir:
        return None
    text = request.module.operation.get_asm(large_elements_limit=_MOST_CONSTANT_ELEMENTS)
    if request.callbacks or "xla_dump" in flags or "__elided__" in text:
        return None
    processor = xla_client.get_topology_for_devices(list(request.devices)).fingerprint()
    options = request.options.SerializeAsString().hex()
    return f"xla {version.__version__} {processor} {flags} {options} {text}"
