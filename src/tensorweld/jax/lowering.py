"""The primitive's lowering rule."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.ir.gc import gc_paused
from tensorweld.jax.collectives import split_at_collectives
from tensorweld.jax.inner_module import import_call, lower_as_plain_call
from tensorweld.jax.native_lowering import call_native, check_platform
from tensorweld.jax.primitive import all_equations, weld_p
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import mlir


def register_lowering() -> None:
    mlir.register_lowering(weld_p, _lower)


@gc_paused()
def _lower(ctx: Any, *args: Any, call_jaxpr: Any, settings: Settings) -> Any:
    if settings.native:
        check_platform(ctx, settings)
    settings = _with_strictest_numerics(settings, call_jaxpr.jaxpr)
    if pieces := split_at_collectives(call_jaxpr, settings, ctx.module_context.axis_context):
        return lower_as_plain_call(ctx, *args, call_jaxpr=pieces, settings=settings)
    program = import_call(ctx, args, call_jaxpr, settings)
    if settings.native:
        return program.finish(call_native(program, settings))
    from tensorweld.jax.xla_lowering import call_rewritten  # it loads the compiler

    return program.finish(call_rewritten(program, settings))


def _with_strictest_numerics(settings: Settings, jaxpr: Any) -> Settings:
    """Nested calls become one program, which must not take liberties that any of them forbids."""
    numerics = settings.options.numerics
    for eqn in all_equations(jaxpr):
        if eqn.primitive is weld_p:
            _check_nesting(settings, eqn.params["settings"])
            inner = eqn.params["settings"].options.numerics
            numerics = inner if numerics.permits(inner) else numerics
    return replace(settings, options=replace(settings.options, numerics=numerics))


def _check_nesting(outer: Settings, inner: Settings) -> None:
    if inner.target not in ("cpu", outer.target):
        raise UnsupportedError(
            f"{inner.name} has the target {inner.target!r}, but would become part of {outer.name}: "
            "give that the same target, or compile it with jax.jit"
        )
