"""Running a graph or a JAX function after legalization."""

import jax
import numpy as np

from support.rewriting import region_of
from support.well_formed import verify
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.frontends.stablehlo import parse
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.legalize import legalize, resolve_calls
from tensorweld.runtime.program import LoadedProgram


def graph_of(expression):
    region = region_of(expression)
    return Graph(Region.of(parameters(region.param_types), region.inline))


def trace(function, *arguments):
    """The function's graph, with every argument kept and its callbacks attached."""
    with jax.enable_x64(True):
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    callbacks = lowered._lowering.compile_args["host_callbacks"]
    return Graph(parse(lowered.as_text(debug_info=True)).graph().main, callbacks=callbacks)


def legalized(graph):
    result = legalize(graph, Numerics.DEFAULT)
    verify(result)
    return result


def count(graph, kind):
    return sum(isinstance(node, kind) for node in graph.main.all_nodes())


def _as(arrays, types):
    """The same bytes as other types, which is how complex numbers cross a program's edges."""
    return [
        np.ascontiguousarray(x).reshape(-1).view(t.dtype.numpy).reshape(t.shape)
        for x, t in zip(arrays, types, strict=True)
    ]


def _call(original, main, function, arguments):
    rest = iter(arguments)
    given = [np.zeros(0, bool) if t.is_token else next(rest) for t in original.param_types]
    results = _as(function(*_as(given, main.param_types)), original.result_types)
    return [x for x, t in zip(results, original.result_types) if not t.is_token]


def interpreted(graph, *arguments):
    """The results of the legalized graph on the interpreter."""
    main = legalized(graph).main
    return _call(graph.main, main, main.evaluate, arguments)


def reference(graph, *arguments):
    main = resolve_calls(graph).main
    return _call(graph.main, main, main.evaluate, arguments)


def native(graph, *arguments, numerics=Numerics.DEFAULT):
    program = LoadedProgram(lower(graph, Options(numerics)))
    return _call(graph.main, program, program, arguments)


RUNNERS = interpreted, reference, native


def on_xla(function, *arguments):
    with jax.enable_x64(True):
        return [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*arguments))]


def assert_close(actual, expected, roundings=0):
    """Each result is within so many roundings of its largest finite magnitude."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            tolerance = roundings * float(np.finfo(wanted.dtype).eps) * float(scale)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def normal(shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)
