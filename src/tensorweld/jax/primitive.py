"""The primitive that calls a jaxpr, and the marks that say what its arguments are for.

JAX's transformations transform the inner jaxpr and bind the primitive again, so their results are
still compiled by us. They also drop, add and reorder operands, which is why the role of an
argument is an equation of the inner jaxpr and not a position.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import partial
from typing import Any

import jax
import numpy as np

from tensorweld.jax.settings import Settings
from tensorweld.jax.transformations import ClosedJaxpr, register_call_rules
from tensorweld.jax_compat import ad, batching, checkify, core, dispatch, mlir

EMBEDDED_BYTES = 1 << 16
"""Closed-over arrays up to this size are constants of the program. Larger ones are operands."""

weld_p = core.Primitive("tensorweld")
register_call_rules(weld_p)
weld_p.def_impl(partial(dispatch.apply_primitive, weld_p))


def weld(traced: tuple[Any, Any], arguments: Sequence[Any], settings: Settings) -> Any:
    """Call what `jax.make_jaxpr(..., return_shape=True)` gave, with one bind of the primitive."""
    closed, shapes = traced
    jaxpr, values = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts))
    embedded = {var: value for var, value in values.items() if is_small_constant(value)}
    passed = {var: value for var, value in values.items() if var not in embedded}
    body = core.Jaxpr(
        list(embedded),
        [*passed, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        jaxpr.debug_info.with_unknown_names(),
        jaxpr.is_high,
    )
    call_jaxpr = ClosedJaxpr(body, list(embedded.values()))
    results = weld_p.bind(*passed.values(), *arguments, call_jaxpr=call_jaxpr, settings=settings)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def is_small_constant(value: Any) -> bool:
    if isinstance(value, core.Tracer) or not isinstance(
        aval := core.typeof(value), core.ShapedArray
    ):
        return False
    return isinstance(aval.dtype, np.dtype) and aval.size * aval.dtype.itemsize <= EMBEDDED_BYTES


def _checked(*arguments: Any, call_jaxpr: Any, settings: Settings) -> Any:
    # The leading arguments are checkify's own, whose number depends on JAX's version.
    count = len(arguments) - len(call_jaxpr.in_avals)
    (*context, error, enabled), operands = arguments[:count], arguments[count:]
    check = partial(checkify.checkify_jaxpr, *context, call_jaxpr, enabled, error, *operands)
    return weld(jax.make_jaxpr(check, return_shape=True)(), (), settings)


checkify.error_checks[weld_p] = _checked


class Role(StrEnum):
    DONATED = "donated"
    GUARD = "guard"
    """The program is compiled for the value of this argument."""


mark_p = core.Primitive("tensorweld_mark")
mark_p.def_impl(lambda x, role: x)
mark_p.def_abstract_eval(lambda x, role: x)
mlir.register_lowering(mark_p, lambda ctx, x, role: [x])


def _mark_jvp(primals: Any, tangents: Any, role: Role) -> Any:
    # A derivative keeps arguments for later, so there is nothing to gain from overwriting them.
    return mark_p.bind(*primals, role=role) if role is Role.GUARD else primals[0], tangents[0]


def _mark_batched(axis: Any, operands: Any, dims: Any, role: Role) -> Any:
    keeps_role = dims[0] is None or role is Role.DONATED
    return mark_p.bind(*operands, role=role) if keeps_role else operands[0], dims[0]


ad.primitive_jvps[mark_p] = _mark_jvp
ad.primitive_transposes[mark_p] = lambda cotangent, x, role: [cotangent]
batching.fancy_primitive_batchers[mark_p] = _mark_batched


def marked(jaxpr: Any, role: Role) -> list[int]:
    """The positions of the arguments that have this role."""
    positions = {var: at for at, var in enumerate(jaxpr.invars)}
    found = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive is mark_p and isinstance(source := eqn.invars[0], core.Var):
            if source in positions:
                positions[eqn.outvars[0]] = positions[source]
            if source in positions and eqn.params["role"] is role:
                found.add(positions[source])
    return sorted(found)


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Those of this jaxpr and of each jaxpr nested in it."""
    seen, pending = {id(jaxpr)}, [jaxpr]
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in core.jaxprs_in_params(eqn.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)
