"""The primitive as one FFI call into native code."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from tensorweld.errors import UnsupportedError
from tensorweld.jax.call_site import CallSite
from tensorweld.jax.ffi_call import emit_call, key_from, private_key
from tensorweld.jax.inner_module import InnerModule
from tensorweld.jax.native_source import NativeSource
from tensorweld.jax.primitive import Role
from tensorweld.jax.settings import Settings

if TYPE_CHECKING:
    from tensorweld.jax.device_call import DeviceSite

_SHARED_CALLS: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_GPU_TARGETS: dict[tuple[str, ...], str] = {("cuda",): "cuda", ("rocm",): "hip"}
"""The target that runs on the arrays of each of JAX's platforms."""


def _platforms(ctx: Any) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def check_platform(ctx: Any, settings: Settings) -> None:
    platforms, remedy = _platforms(ctx), 'use jit(backend="xla")'
    if ctx.module_context.lowering_parameters.for_export:
        problem = "native code belongs to this process and cannot be exported"
    elif platforms != ("cpu",) and _GPU_TARGETS.get(platforms) != settings.target:
        problem = (
            f"the target {settings.target!r} takes arrays on the CPU, not on {', '.join(platforms)}"
        )
        own = f"pass target={target!r}, " if (target := _GPU_TARGETS.get(platforms)) else ""
        remedy = f"set JAX_PLATFORMS=cpu or jax.default_device, {own}or {remedy}"
    else:
        return
    raise UnsupportedError(f"{settings.name}: {problem}; {remedy}")


def call_native(program: InnerModule, settings: Settings) -> Sequence[Any]:
    context = program.ctx.module_context
    source = NativeSource(
        program.module, program.entry, settings, program.callbacks, program.constants
    )
    has_elements = [type_.size > 0 for type_ in source.param_types]
    guards = {at for at in program.parameters_marked(Role.GUARD) if has_elements[at]}
    is_on_cpu = _platforms(program.ctx) == ("cpu",)
    if settings.chooses_guards and is_on_cpu:
        guards.update(source.choose_guards())
    donated = [at for at in program.parameters_marked(Role.DONATED) if at not in guards]
    options = replace(settings.options, donate=tuple(at for at in donated if has_elements[at]))
    key = _new_key(context.axis_context, f"{settings.name}{source.param_types}")
    site: CallSite | DeviceSite
    if is_on_cpu:
        site = CallSite(source, options, sorted(guards), settings, key)
    else:
        from tensorweld.jax import device_call

        site = device_call.DeviceSite(source, options, settings, key)
    # JAX keeps host callbacks, unlike its other keepalives, until the last run has ended.
    context.add_host_callback(site)
    return emit_call(site, program.operands)


def _new_key(axis_context: Any, description: str) -> int:
    """A private key, except for processes that run one program together.

    They wait for each other for ever unless their modules are equal, so each counts its calls of
    that description.
    """
    devices = getattr(axis_context, "num_devices", None) or axis_context.mesh.size
    if devices == 1 or jax.process_count() == 1:
        return private_key()
    seed = f"{description}{next(_SHARED_CALLS[description])}"
    return key_from(hashlib.sha256(seed.encode()).digest())
