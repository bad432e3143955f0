"""The ways to run a graph. Each gives a `Runner` with the signature of the user's program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from tensorweld.compiler.boundary import Boundary, expose
from tensorweld.compiler.options import Options
from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.hidden import Seeds
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.types import Array, TensorType, reinterpret
from tensorweld.runtime.abi import NativeProgram, Stats
from tensorweld.runtime.gpu.dialect import Dialect
from tensorweld.runtime.serialization import decode_types, encode_types

Run = Callable[..., tuple[Array, ...]]


class Runner(NamedTuple):
    run: Run
    stats: Stats
    device_put: Callable[[Array], Any] = np.asarray
    """Puts an array where the target's programs read it without a copy. If it is donated, the
    result that takes its place stays there too. `np.asarray` brings either back."""
    recipe: Any = None
    """JSON by which `rebuild` finds it in the disk cache, if it is there."""


Target = Callable[[Graph, Options, int | None], Runner]


def cpu(graph: Graph, options: Options, threads: int | None) -> Runner:
    from tensorweld.compiler.cache import compile_graph  # LLVM loads only for this target.
    from tensorweld.ir import ops

    padded = [at for at, x in enumerate(graph.main.results) if ops.is_hint(x)]
    return _loaded(compile_graph(graph, options), threads, padded, graph.main.result_types)


def _loaded(
    native: NativeProgram, threads: int | None, padded: list[int], types: Sequence[TensorType]
) -> Runner:
    from tensorweld.runtime.program import LoadedProgram

    program = LoadedProgram(native, threads, padded)
    is_stored = native.source and not native.host_functions
    recipe = (native.source, padded, encode_types(types)) if is_stored else None
    runner = Runner(program, program.stats, recipe=recipe)
    if program.result_types == types:
        return runner
    return runner._replace(run=lambda *xs: tuple(map(reinterpret, program(*xs), types)))


def _reference(graph: Graph, options: Options, threads: int | None) -> Runner:
    from tensorweld.ir import ops
    from tensorweld.ir.precise import precise_region
    from tensorweld.legalize import resolve_calls  # A cached native program imports no pass.

    main = resolve_calls(graph).main
    main = precise_region(main) if options.numerics.reorders else main

    def run(*arguments: Array) -> tuple[Array, ...]:
        try:
            # The interpreter's arrays may be views of arguments and of constants.
            return tuple(np.array(result, order="C") for result in main.evaluate(*arguments))
        except MemoryError:
            values = (node for node in main.all_nodes() if isinstance(node, Value))
            largest = max(values, key=lambda value: value.type.nbytes)
            cause = f"the largest tensor is {largest.type}, from {largest.location}"
            raise LimitError(f"the program needs more memory than there is: {cause}") from None

    calls = sum(isinstance(node, ops.HostCall) for node in main.all_nodes())
    return Runner(run, Stats(host_calls=calls))


def _gpu(dialect: Dialect, graph: Graph, options: Options, threads: int | None) -> Runner:
    from tensorweld.compiler.gpu_cache import compile_for_device
    from tensorweld.runtime.gpu.arrays import to_device
    from tensorweld.runtime.gpu.devices import open_device
    from tensorweld.runtime.gpu.program import LoadedDeviceProgram

    device = open_device(dialect)
    program = LoadedDeviceProgram(device, compile_for_device(graph, options, device.properties))
    return Runner(cast(Run, program), program.stats, partial(to_device, device))


TARGETS: dict[str, Target] = {"cpu": cpu, "reference": _reference} | {
    dialect.value: partial(_gpu, dialect) for dialect in Dialect
}


def dialect_of(target: Target) -> Dialect | None:
    return next((dialect for dialect in Dialect if TARGETS[dialect] is target), None)


def target_named(name: object, checked: bool = False) -> Target:
    """Refuses a target that cannot run here at once, and not when something is first compiled."""
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"the target must be one of {list(TARGETS)}, not {name!r}")
    if checked and name != "cpu":
        raise ArgumentError(f"checked mode is for the target 'cpu', not {name!r}")
    if name in list(Dialect):
        from tensorweld.runtime.gpu.devices import open_device

        open_device(Dialect(name))
    return TARGETS[name]


def build(
    graph: Graph, target: Target, options: Options, threads: int | None, seeds: Seeds
) -> Runner:
    """Compile the graph, to be called without its hidden parameters and results."""
    graph, boundary = expose(graph)
    return _behind(boundary, target(graph, options, threads), seeds)


def rebuild(
    recipe: Any, options: Options, threads: int, seeds: Seeds, weights: Callable[[str], Array]
) -> Runner:
    """What `build` gave for the CPU, from the disk cache. It raises `NotCached` on a miss."""
    from tensorweld.compiler.cache import cached_program

    (source, padded, types), boundary = recipe
    runner = _loaded(cached_program(source, options, weights), threads, padded, decode_types(types))
    return _behind(Boundary(*boundary), runner, seeds)


def _behind(boundary: Boundary, runner: Runner, seeds: Seeds) -> Runner:
    runner = runner._replace(recipe=runner.recipe and (runner.recipe, boundary))
    if boundary.is_trivial:
        return runner
    run, hidden, visible = runner.run, boundary.arguments, boundary.results
    return runner._replace(run=lambda *xs: visible(run(*xs, *hidden(seeds))))
