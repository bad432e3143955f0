"""Specialization for `backend="xla"`, where no handler of ours runs: Python picks the variant."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from tensorweld.compiler.auto_guards import choose_guards
from tensorweld.compiler.guards import GuardedCache, Trace, value_guard
from tensorweld.frontends import stablehlo
from tensorweld.ir.types import ORDER, Array
from tensorweld.jax.arguments import Call
from tensorweld.jax.staging import Stager
from tensorweld.jax_compat import core


class _HasGuards(Exception):
    pass


class XlaVariants:
    def __init__(self, stager: Stager, general: Any) -> None:
        self._stager = stager
        self._general = general
        self._variants: GuardedCache[Any] = GuardedCache(is_bounded=False)  # as JAX's own
        # Until a call turns out to have guards, JAX's own dispatch is all there is.
        self._unguarded = None if stager.specialized else stager.jit(self._refuse_guards)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not core.trace_state_clean():
            return self._general(*args, **kwargs)
        if unmasked := self._unguarded:
            try:
                return unmasked(*args, **kwargs)
            except _HasGuards:
                self._unguarded = None
        return self._choose((args, kwargs))(*args, **kwargs)

    def _choose(self, call: Call) -> Any:
        leaves, tree = jax.tree.flatten(self._stager.dynamic(call))
        static = self._stager.static.values(*call)
        try:
            hash(signature := (tree, static, *map(jax.typeof, leaves)))
        except TypeError:  # JAX has the better message for arguments that it cannot take
            return self._general
        return self._variants.lookup(signature, leaves, partial(self._variant, call))

    def _variant(self, call: Call, trace: Trace) -> Any:
        positions = self._guards(call, trace.arrays)
        if not positions or trace.guard(lambda: value_guard(positions)) is None:
            return self._general
        values = {at: np.array(trace.arrays[at]) for at in positions}
        return self._stager.jit(partial(self._bind, values))

    def _guards(self, call: Call, leaves: list[Any]) -> list[int]:
        """Positions among the leaves of the arguments that are not static."""
        if self._stager.specialized:
            chosen = self._stager.leaves_in(self._stager.specialized, call)
            return [at for at in chosen if _has_numbers(jax.typeof(leaves[at]))]
        if not any(map(_could_be_guard, leaves)):
            return []
        module = self._stager.plain_jit().lower(*call[0], **call[1]).compiler_ir()
        graph = stablehlo.parse(module, self._stager.settings.name).portable_graph()
        first_leaf = sum(type_ != ORDER for type_ in graph.main.param_types) - len(leaves)
        # Only an argument can be bound while tracing, so computed outcomes stay XLA's branches.
        return [at - first_leaf for at in choose_guards(graph, range(first_leaf)).params]

    def _refuse_guards(self, call: Call) -> Call:
        if self._guards(call, jax.tree.leaves(self._stager.dynamic(call))):
            raise _HasGuards
        return call

    def _bind(self, values: Mapping[int, Array], call: Call) -> Call:
        leaves, tree = jax.tree.flatten(self._stager.dynamic(call))
        for at, value in values.items():
            leaves[at] = _constant_like(leaves[at], value)
        args, kwargs = jax.tree.unflatten(tree, leaves)
        static = self._stager.static.keys(*call)
        return (
            tuple(call[0][at] if at in static else x for at, x in enumerate(args)),
            {name: call[1][name] if name in static else x for name, x in kwargs.items()},
        )


def _has_numbers(aval: Any) -> bool:
    """PRNG keys have no value to read."""
    return isinstance(aval, core.ShapedArray) and isinstance(aval.dtype, np.dtype)


def _could_be_guard(leaf: Any) -> bool:
    aval = jax.typeof(leaf)
    return _has_numbers(aval) and aval.shape == () and aval.dtype.kind in "biu"


def _constant_like(tracer: Any, value: Array) -> Any:
    """The value with the tracer's type, which may be weak."""
    return jax.lax.convert_element_type_p.bind(
        value.astype(tracer.dtype),
        new_dtype=tracer.dtype,
        weak_type=tracer.weak_type,
        sharding=None,
    )
