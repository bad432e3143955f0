"""The graph that would be compiled for a call, whichever way the program came in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from tensorweld.compiler.executable import compile_for
from tensorweld.compiler.module import Module
from tensorweld.compiler.options import Options
from tensorweld.compiler.specialize import choose_guards, specialize
from tensorweld.compiler.targets import Runner, target_named
from tensorweld.errors import ArgumentError
from tensorweld.frontends import stablehlo
from tensorweld.frontends.stablehlo.syntax import is_static
from tensorweld.ir.module import Graph
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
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


class _Called(Exception):
    def __init__(self, job: Job) -> None:
        self.job = job


def _intercept(graph: Graph, options: Options, threads: int | None) -> Runner:
    def run(*arrays: Array) -> NoReturn:
        raise _Called(Job(graph, options, thread_count(threads), arrays))

    return Runner(run, Stats())


def module_job(module: Module, /, *arguments: Any, **options: Any) -> Job:
    """Without arguments, a dense program of fixed shapes is taken to be called on zeros."""
    program = module.program
    if (target := options.pop("target", "cpu")) == "reference":
        raise ArgumentError("the target 'reference' is an interpreter: it has no kernels")
    if not arguments and not program.sparse_params and all(map(is_static, program.param_types)):
        arguments = tuple(np.zeros(type_.shape, type_.dtype.numpy) for type_ in program.param_types)
    try:
        compile_for(module, _intercept, questions_on=target_named(target), **options)(*arguments)
    except _Called as called:
        own_file = program.module.file.__eq__
        return replace(
            called.job, param_names=program.param_names, may_quote=own_file, target=target
        )
    raise AssertionError("an executable did not run its code")


def function_job(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
    from tensorweld.jax.api import trace_call  # JAX loads only for a function.

    call = trace_call(function, (tuple(args), dict(kwargs)))
    settings = call.settings
    program = stablehlo.parse(call.module, settings.name)
    graph = replace(program.graph(), name=settings.name, callbacks=call.callbacks)
    count = len(program.param_types)
    guards = {at + count for at in call.specialized}
    guards.update(choose_guards(graph) if settings.chooses_guards else ())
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
