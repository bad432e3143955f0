"""What JAX asks of an executable that calls native code: its cost, its memory and its bytes.

XLA sees only a custom call, and JAX has no interface for saying more, so its methods are wrapped.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorweld.jax_compat import pxla
from tensorweld.runtime.host import thread_count
from tensorweld.runtime.once import once

if TYPE_CHECKING:
    from tensorweld.compiler.options import Options
    from tensorweld.ir.module import Graph
    from tensorweld.jax.call_site import CallSite
    from tensorweld.runtime.abi import NativeProgram

_KEY = re.compile(r'(?:custom_call_target="|custom_call @)tensorweld\b.*?\{key = (\d+)')
_SITES: weakref.WeakValueDictionary[int, CallSite] = weakref.WeakValueDictionary()


class Analysis(NamedTuple):
    flops: int
    bytes_accessed: int
    temp_bytes: int
    code_bytes: int


def analyze(
    program: NativeProgram, graph: Graph, options: Options, threads: int | None
) -> Analysis:
    """The kernels are planned again, so that compiles need not pay for figures that few ask for."""
    from tensorweld.compiler.pipeline import place
    from tensorweld.memory.stats import total_cost

    temp_bytes = program.stats.temp_bytes + thread_count(threads) * program.scratch_bytes
    cost = total_cost(place(graph, options).main)
    return Analysis(*cost, temp_bytes, sum(map(len, program.objects)))


def register(site: CallSite) -> None:
    _wrap_methods()
    _SITES[site.key] = site


def _sites_in(text: str) -> list[CallSite]:
    return [site for key in _KEY.findall(text) if (site := _SITES.get(int(key)))]


def _with_costs(costs: dict[str, float], found: Iterable[Analysis]) -> dict[str, float]:
    for analysis in found:  # XLA has counted each call as -1
        for name, more in ("flops", analysis.flops), ("bytes accessed", analysis.bytes_accessed):
            costs = costs | {name: max(costs.get(name, 0.0), 0.0) + more}
    return {name: x for name, x in costs.items() if x >= 0}


def _with_memory(stats: Any, found: list[Analysis]) -> Any:
    stats.temp_size_in_bytes += max(x.temp_bytes for x in found)
    stats.generated_code_size_in_bytes += sum(x.code_bytes for x in found)
    return stats


def _amend(owner: type, name: str, add: Callable[[Any, list[Analysis]], Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def amended(self: Any) -> Any:
        figures, sites = original(self), _sites_in(self.as_text())
        return add(figures, [site.analyze() for site in sites]) if sites else figures

    setattr(owner, name, amended)


def _portable_state(unloaded: Any) -> object:
    """A script that stores an executable under `enable` gets XLA's, which any process can load."""
    for site in _sites_in("".join(x.to_string() for x in unloaded.xla_executable.hlo_modules())):
        if site.stands_for:
            unloaded = replace(unloaded, xla_executable=site.stands_for.compile_with_xla())
    return object.__getstate__(unloaded)


def _dispatch_in_cpp(build_unsafe_call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """JAX calls a `Compiled` with host callbacks through Python. A site is one only in name."""

    @wraps(build_unsafe_call)
    def build(unloaded: Any) -> Any:
        from tensorweld.jax.call_site import CallSite

        call, callbacks = build_unsafe_call(unloaded), unloaded.host_callbacks
        if all(isinstance(x, CallSite) and not x.source.callbacks for x in callbacks):
            call.has_host_callbacks = False
        return call

    return build


@once
def _wrap_methods() -> None:
    _amend(pxla.MeshComputation, "cost_analysis", _with_costs)
    _amend(pxla.MeshExecutable, "cost_analysis", _with_costs)
    _amend(pxla.MeshExecutable, "memory_analysis", _with_memory)
    unloaded = pxla.UnloadedMeshExecutable
    unloaded.__getstate__ = _portable_state
    unloaded.build_unsafe_call = _dispatch_in_cpp(unloaded.build_unsafe_call)
