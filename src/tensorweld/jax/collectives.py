"""Work that involves several devices is XLA's. We compile the segments in between."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tensorweld.dataclass import dataclass
from tensorweld.jax.primitive import all_equations, weld_p
from tensorweld.jax.settings import Settings
from tensorweld.jax.transformations import ClosedJaxpr
from tensorweld.jax_compat import core, shard_map, sharding_impls


def split_at_collectives(call_jaxpr: Any, settings: Settings, axis_context: Any) -> Any:
    """The jaxpr with each run of local equations as one call, or None if it is all local."""
    splitter = _Splitter(settings, _partitions_automatically(axis_context))
    if not any(map(splitter.is_collective, all_equations(call_jaxpr.jaxpr))):
        return None
    return splitter.split(call_jaxpr)


def _partitions_automatically(axis_context: Any) -> bool:
    if isinstance(axis_context, sharding_impls.SPMDAxisContext):
        return bool(set(axis_context.mesh.axis_names) - axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1) > 1


@dataclass(frozen=True)
class _Splitter:
    settings: Settings
    replicated: bool
    """Whether every device runs the same call, so that only XLA can make an effect happen once."""

    def is_collective(self, eqn: Any) -> bool:
        kinds = core.Effect if self.replicated else core.NamedAxisEffect
        has_one = any(isinstance(effect, kinds) for effect in eqn.effects)
        # Some, such as `ppermute`, name an axis but declare no effect.
        names_axis = eqn.params.get("axis_name", ()) != ()
        return has_one or names_axis or eqn.primitive is shard_map.shard_map_p

    def is_local(self, eqn: Any) -> bool:
        nested = map(all_equations, core.jaxprs_in_params(eqn.params))
        return not any(map(self.is_collective, itertools.chain([eqn], *nested)))

    def split(self, item: Any) -> Any:
        """A parameter of an equation, with each jaxpr in it split."""
        if isinstance(item, core.Jaxpr):
            return item.replace(eqns=self._split_equations(item))
        if isinstance(item, ClosedJaxpr):
            return ClosedJaxpr(self.split(item.jaxpr), item.consts)
        return tuple(map(self.split, item)) if type(item) is tuple else item

    def _split_equations(self, jaxpr: Any) -> list[Any]:
        needed = set(_variables(jaxpr.outvars))
        backwards = []
        for is_local, group in itertools.groupby(reversed(jaxpr.eqns), self.is_local):
            eqns = list(group)
            if is_local:
                eqns = [self._as_one_call(eqns[::-1], needed, jaxpr)]
            for eqn in eqns:
                if eqn.primitive is not weld_p:  # which is split when it is lowered
                    eqn = eqn.replace(params={k: self.split(v) for k, v in eqn.params.items()})
                needed.update(_variables(eqn.invars))
                backwards.append(eqn)
        return backwards[::-1]

    def _as_one_call(self, eqns: Sequence[Any], needed: set[Any], jaxpr: Any) -> Any:
        defined = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        used = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars))
        inputs = [var for var in used if var not in defined]
        outputs = [var for var in defined if var in needed]
        effects = frozenset().union(*(eqn.effects for eqn in eqns))
        debug_info = jaxpr.debug_info.with_unknown_names()
        body = ClosedJaxpr(core.Jaxpr((), inputs, outputs, eqns, effects, debug_info), ())
        params = {"call_jaxpr": body, "settings": self.settings}
        place = eqns[0].source_info, eqns[0].ctx
        return core.new_jaxpr_eqn(inputs, outputs, weld_p, params, effects, *place)


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
