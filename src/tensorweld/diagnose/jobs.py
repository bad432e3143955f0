"""The graph that would be compiled for a call, whichever way the program came in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorweld.compiler.auto_guards import choose_guards
from tensorweld.compiler.boundary import expose
from tensorweld.compiler.executable import (
    CallGuards,
    Settings,
    import_for_call,
    spare_bytes,
    specialize_for_call,
)
from tensorweld.compiler.guards import Trace
from tensorweld.compiler.module import Module
from tensorweld.compiler.options import Options
from tensorweld.compiler.specialize import specialize
from tensorweld.compiler.targets import target_named
from tensorweld.errors import ArgumentError
from tensorweld.frontends import stablehlo
from tensorweld.frontends.declared import is_static
from tensorweld.ir.module import Graph
from tensorweld.ir.types import Array
from tensorweld.runtime.host import thread_count


@dataclass(frozen=True)
class Job:
    graph: Graph
    options: Options
    threads: int
    arrays: Sequence[Array] = ()
    param_names: Sequence[str] = ()
    may_quote: Callable[[str], bool] = lambda file: False
    """Locations in a program's text can name any file, and a report must not copy from those."""
    target: str = "cpu"
    padding: Sequence[str] = ()
    """The arguments that are padded to capacities. Static counts of work then overstate it."""
    exact_sizes: Sequence[str] = ()
    """The dynamic dimensions that were specialized, and why."""
    unpadded: Sequence[Array] = ()


def module_job(module: Module, /, *arguments: Any, **options: Any) -> Job:
    """Without arguments, a dense program of fixed shapes is taken to be called on zeros."""
    program = module.program
    if (target := options.pop("target", "cpu")) == "reference":
        raise ArgumentError("the target 'reference' is an interpreter: it has no kernels")
    if not arguments and not program.sparse_params and all(map(is_static, program.param_types)):
        arguments = tuple(np.zeros(type_.shape, type_.dtype.numpy) for type_ in program.param_types)
    settings, binding = (
        Settings.checked(program, target_named(target), **options),
        program.bind(arguments),
    )
    settings = replace(settings, spare_bytes=spare_bytes(target))
    trace = Trace((binding.signature,), [], binding.arrays)
    imported = import_for_call(program, binding.signature, CallGuards(trace, settings, False))
    graph, boundary = expose(specialize_for_call(imported, trace, settings))
    convention = imported.convention
    arrays = [*convention.arguments(binding), *boundary.arguments(settings.seeds)]
    names, is_own = program.param_names, program.module.file.__eq__
    sized = zip(names, binding.arrays, arrays) if convention.operands else ()
    padding = [
        f"{name} is padded from {list(given.shape)} to the capacity {list(passed.shape)}"
        for name, given, passed in sized
        if given.shape != passed.shape
    ]
    dynamic = padding, convention.notes, binding.arrays[: len(names)]
    return Job(graph, settings.options, settings.threads, arrays, names, is_own, target, *dynamic)


def function_job(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
    from tensorweld.jax.api import trace_call  # JAX loads only for a function.

    call = trace_call(function, (tuple(args), dict(kwargs)))
    settings = call.settings
    program = stablehlo.parse(call.module, settings.name)
    graph = replace(program.graph(), name=settings.name, callbacks=call.callbacks)
    count = len(program.param_types)
    guards = {at + count for at in call.specialized}
    if settings.chooses_guards:
        chosen = choose_guards(graph, [at for at in range(count) if call.value(at - count) is None])
        guards.update(chosen.params)
        outcomes = chosen.evaluate(lambda at: np.asarray(call.value(at - count)))
        graph = chosen.with_outcomes(graph, outcomes)
    values = {at: value for at in guards if (value := call.value(at - count)) is not None}
    donated = sorted({at + count for at in call.donated} - guards)
    return Job(
        specialize(graph, values),
        replace(settings.options, donate=tuple(donated)),
        thread_count(settings.threads),
        param_names=program.param_names,
        may_quote=lambda file: True,
        target=settings.target,
    )
