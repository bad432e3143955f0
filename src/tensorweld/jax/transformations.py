"""How a primitive that calls its `call_jaxpr` is differentiated, batched and pruned.

JAX provides these rules from 0.11.1. Those here are for the releases before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from tensorweld.jax_compat import (
    ad,
    batching,
    core,
    discharge,
    effects,
    eval_jaxpr,
    source_info_util,
)
from tensorweld.jax_compat import partial_eval as pe

ClosedJaxpr = getattr(core, "ClosedJaxpr", core.Jaxpr)
"""Later releases have one class for both."""


def register_call_rules(primitive: Any) -> None:
    if offered := getattr(eval_jaxpr, "register_call_primitive_rules", None):
        offered(primitive)
        return
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = partial(_jvp, primitive)
    ad.fancy_transposes[primitive] = partial(_transpose, primitive)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    pe.custom_partial_eval_rules[primitive] = partial(_partial_eval, primitive)
    discharge.register_discharge_rule(primitive)(partial(_discharge, primitive))
    for table in (pe.dce_rules, pe.partial_eval_jaxpr_custom_rules):
        table[primitive] = table[core.closed_call_p]


def _abstract_eval(*avals: Any, call_jaxpr: Any, **params: Any) -> Any:
    return call_jaxpr.out_avals, core.positional_effects(call_jaxpr)


def _jvp(primitive: Any, primals: Any, tangents: Any, *, call_jaxpr: Any, **params: Any) -> Any:
    nonzero = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    jaxpr, nonzero_out = ad.jvp_jaxpr(call_jaxpr, nonzero, False)
    results = primitive.bind(*primals, *_kept(tangents, nonzero), call_jaxpr=jaxpr, **params)
    computed = iter(results[len(nonzero_out) :])
    return results[: len(nonzero_out)], [
        next(computed) if is_nonzero else ad.Zero(aval.to_tangent_aval())
        for aval, is_nonzero in zip(call_jaxpr.out_avals, nonzero_out)
    ]


def _transpose(primitive: Any, cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any) -> None:
    values, kinds = ad.project_accums(args)
    operands, tree = jax.tree.flatten((values, cotangents))

    def transposed(*operands: Any) -> list[Any]:
        values, cotangents = jax.tree.unflatten(tree, operands)
        inner = ad.unproject_accums(kinds, values)
        ad.backward_pass3(call_jaxpr.jaxpr, False, call_jaxpr.consts, inner, cotangents)
        return [x.freeze() for x in inner if isinstance(x, ad.ValAccum)]

    jaxpr, shapes = jax.make_jaxpr(transposed, return_shape=True)(*operands)
    results = primitive.bind(*operands, call_jaxpr=jaxpr, **params)
    accumulators = [x for x in args if isinstance(x, ad.ValAccum)]
    for accumulator, result in zip(accumulators, jax.tree.structure(shapes).unflatten(results)):
        accumulator.accum(result)


def _batch(
    primitive: Any, axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, **params: Any
) -> Any:
    jaxpr, result_dims = batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
    return primitive.bind(*args, call_jaxpr=jaxpr, **params), result_dims


def _partial_eval(primitive: Any, trace: Any, *tracers: Any, call_jaxpr: Any, **params: Any) -> Any:
    """Run what is known now, and record a second call for the rest."""
    unknown = [not tracer.pval.is_known() for tracer in tracers]
    now, later, unknown_out, _, forwarded = pe.partial_eval_jaxpr_nounits_fwd(
        call_jaxpr, unknown, instantiate=False
    )
    known = [tracer.pval.get_known() for tracer in tracers if tracer.pval.is_known()]
    computed = iter(primitive.bind(*known, call_jaxpr=now, **params))
    results = [None if is_unknown else next(computed) for is_unknown in unknown_out]
    inputs = [*call_jaxpr.consts, *known]
    residuals = [next(computed) if at is None else inputs[at] for at in forwarded]

    operands = [*map(trace.new_instantiated_const, residuals), *_kept(tracers, unknown)]
    staged = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in later.out_avals]
    recipe = pe.new_eqn_recipe(
        trace,
        operands,
        staged,
        primitive,
        dict(params, call_jaxpr=later),
        core.positional_effects(later),
        source_info_util.current(),
    )
    for tracer in staged:
        tracer.recipe = recipe
    if effects.partial_eval_kept_effects.filter_in(later.effects):
        trace.effect_handles.append(pe.EffectHandle(operands, recipe))
    pending = iter(staged)
    return [next(pending) if is_unknown else x for x, is_unknown in zip(results, unknown_out)]


def _discharge(
    primitive: Any, avals: Any, result_avals: Any, *args: Any, call_jaxpr: Any, **params: Any
) -> Any:
    """Pass mutable arrays by value. Their final values follow the results."""
    results = primitive.bind(*args, call_jaxpr=discharge.discharge_state(call_jaxpr), **params)
    finals = iter(results[len(result_avals) :])
    written = [next(finals) if isinstance(aval, jax.ref.AbstractRef) else None for aval in avals]
    return written, results[: len(result_avals)]


def _kept(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags) if flag]
