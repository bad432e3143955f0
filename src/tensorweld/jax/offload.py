"""A `jit` whose target is a GPU. To JAX it is native code, which does nothing but call the GPU."""

from __future__ import annotations

from dataclasses import replace

from tensorweld.compiler.cache import compile_graph
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import target_named
from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.external import HostFunction
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.gpu.abi import Dialect


def check_target(target: object, backend: str | None) -> None:
    if not isinstance(target, str) or target not in list(Dialect):
        choices = ["cpu", *map(str, Dialect)]
        raise ArgumentError(f"the target of a jit must be one of {choices}, not {target!r}")
    if backend == "xla":
        raise ArgumentError(
            f'backend="xla" runs on JAX\'s own device, not on the target {target!r}'
        )
    target_named(target)


def offload_to_device(graph: Graph, target: str, options: Options) -> NativeProgram:
    runner, main = target_named(target)(graph, options, None), graph.main
    name, params = f"{graph.name} on {target}", parameters(main.param_types)
    function = HostFunction(name, runner.run, main.param_types, main.result_types)
    call = ops.HostCall(function, params, main.result_types)
    caller = Graph(Region(params, tuple(call.results)), graph.name)
    return replace(compile_graph(caller, Options(options.numerics)), stats=runner.stats)
