"""A Python function as a `jax.jit` of the primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from tensorweld.ir.gc import gc_deferred
from tensorweld.jax.arguments import ArgumentSelection, Call, replace_arguments
from tensorweld.jax.primitive import Role, mark_p, weld
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import core


class Stager:
    def __init__(
        self,
        function: Callable[..., Any],
        settings: Settings,
        specialized: ArgumentSelection,
        jit_options: Mapping[str, Any],
    ) -> None:
        self.function = function
        self.settings = settings
        self.specialized = specialized
        self._jit_options = jit_options
        self.static, self.donated = (
            ArgumentSelection.of(
                function,
                f"{kind}_argnums",
                jit_options.get(f"{kind}_argnums"),
                jit_options.get(f"{kind}_argnames"),
            )
            for kind in ("static", "donate")
        )

    def jit(self, prepare: Callable[[Call], Call] = lambda call: call) -> Any:
        """`prepare` may change the traced arguments before the function sees them."""

        @functools.wraps(self.function, updated=())
        def welded(*args: Any, **kwargs: Any) -> Any:
            # JAX calls this untraced to find the op that made a NaN, and under `disable_jit`.
            if core.trace_state_clean() or jax.config.jax_disable_jit:
                return self.function(*args, **kwargs)
            static = self.static.keys(args, kwargs)
            fixed = {name: value for name, value in kwargs.items() if name in static}

            @functools.wraps(self.function, updated=())  # so that tracing errors name its arguments
            def marked(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = self._mark(prepare((args, kwargs | fixed)))
                return self.function(*args, **kwargs)

            positions = sorted(key for key in static if isinstance(key, int))
            trace = jax.make_jaxpr(marked, static_argnums=positions, return_shape=True)
            with gc_deferred():
                traced = trace(*args, **{key: kwargs[key] for key in kwargs if key not in static})
            return weld(traced, jax.tree.leaves(self.dynamic((args, kwargs))), self.settings)

        return jax.jit(welded, **self._jit_options)

    def plain_jit(self) -> Any:
        """JAX's own, with a parameter for every leaf of the dynamic arguments."""
        static = {key: x for key, x in self._jit_options.items() if key.startswith("static_")}
        return jax.jit(self.function, keep_unused=True, **static)

    def dynamic(self, call: Call) -> Call:
        """The call with None, which has no leaves, for each static argument."""
        if not self.static:
            return call
        return replace_arguments(call, self.static.keys(*call), lambda _: None)

    def leaves_in(self, selection: ArgumentSelection, call: Call) -> list[int]:
        """Where the selected arguments lie among the leaves of those that are not static."""
        chosen = object()
        choose = partial(jax.tree.map, lambda _: chosen)
        flags = replace_arguments(self.dynamic(call), selection.keys(*call), choose)
        return [at for at, leaf in enumerate(jax.tree.leaves(flags)) if leaf is chosen]

    def _mark(self, call: Call) -> Call:
        static = self.static.keys(*call)
        for role, selection in ((Role.GUARD, self.specialized), (Role.DONATED, self.donated)):
            keys = sorted(selection.keys(*call) - static, key=str)
            call = replace_arguments(call, keys, partial(jax.tree.map, partial(_mark, role)))
        return call


def _mark(role: Role, leaf: Any) -> Any:
    return mark_p.bind(leaf, role=role) if isinstance(leaf, jax.Array) else leaf
