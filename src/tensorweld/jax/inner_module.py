"""A call's jaxpr as a StableHLO module of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.jax.primitive import Role, is_small_constant, marked, weld_p
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import core, effects, mlir, xla_bridge


@dataclass(frozen=True)
class InnerModule:
    """Its parameters are a token for each ordered effect, hoisted constants, then the arguments."""

    ctx: Any
    jaxpr: Any
    module: Any
    entry: str
    constants: dict[int, Array]
    """The values of the hoisted constants that are small enough to compile for."""
    callbacks: tuple[Callable[..., Any], ...]
    operands: list[Any]
    """The caller's value for each parameter."""
    ordered_effects: list[Any]

    def parameters_marked(self, role: Role) -> tuple[int, ...]:
        first = len(self.operands) - len(self.jaxpr.invars)
        return tuple(first + at for at in marked(self.jaxpr, role))

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """Hand the leading tokens back to JAX, and return the rest as the primitive's results."""
        ctx, count = self.ctx, len(self.ordered_effects)
        tokens = mlir.TokenSet(dict(zip(self.ordered_effects, results)))
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(tokens))
        return [
            result
            if aval is core.abstract_token
            else mlir.lower_with_sharding_in_types(ctx, result, aval)
            for result, aval in zip(results[count:], ctx.avals_out, strict=True)
        ]


def import_call(ctx: Any, args: Sequence[Any], call_jaxpr: Any, settings: Settings) -> InnerModule:
    if ctx.module_context.shape_poly_state.dim_vars:
        raise UnsupportedError(f"{settings.name}: jit needs static shapes, not symbolic ones")
    context = _inner_context(ctx.module_context, settings.native)
    ordered = list(effects.ordered_effects.filter_in(call_jaxpr.effects))
    constants = core.jaxpr_const_args(call_jaxpr.jaxpr)
    avals = [aval for _, aval in constants] + list(ctx.avals_in)
    function, *_ = mlir.lower_called_computation(
        "main", call_jaxpr, context, len(constants), avals, ctx.avals_out,
        ctx.tokens_in.subset(ordered),
    )  # fmt: skip
    small = {
        at: np.asarray(value)
        for at, (value, _) in enumerate(constants, len(ordered))
        if is_small_constant(value)
    }
    operands = [
        *(ctx.tokens_in.get(effect) for effect in ordered),
        *(
            mlir.ir_constant(x, const_lowering=ctx.const_lowering, aval=aval)
            for x, aval in constants
        ),
        *args,
    ]
    source, callbacks = (context.module, function.name.value), tuple(context.host_callbacks)
    return InnerModule(ctx, call_jaxpr.jaxpr, *source, small, callbacks, operands, ordered)


def _inner_context(outer: Any, native: bool) -> Any:
    """An empty module. One that goes back to XLA numbers its callbacks as the outer one does."""
    parameters = outer.lowering_parameters
    if native:
        overrides = (*(parameters.override_lowering_rules or ()), (weld_p, lower_as_plain_call))
        parameters = replace(parameters, override_lowering_rules=overrides)
    return mlir.ModuleContext(
        context=outer.context,
        platforms=["cpu"] if native else outer.platforms,
        backend=xla_bridge.get_backend("cpu") if native else outer.backend,
        axis_context=outer.axis_context,
        keepalives=outer.keepalives,
        channel_iterator=outer.channel_iterator,
        host_callbacks=[] if native else outer.host_callbacks,
        lowering_parameters=parameters,
        traceback_caches=outer.traceback_caches,
    )


def lower_as_plain_call(ctx: Any, *args: Any, call_jaxpr: Any, settings: Settings) -> Any:
    return mlir.core_call_lowering(ctx, *args, name="call", call_jaxpr=call_jaxpr)
