"""Loops that stop at a count which is known only at run time."""

import ctypes
import mmap

import numpy as np
import pytest

from support import native
from support.quantized import graph_on
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower, place
from tensorweld.frontends.layers.attention import Cache, Scoring, cached_attention
from tensorweld.fusion.blocks import to_steps
from tensorweld.fusion.dynamic_bounds import bound_loops
from tensorweld.ir import ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F32
from tensorweld.runtime.program import LoadedProgram


def bounded_stages(graph):
    steps = place(graph, Options()).main.steps
    return sum(bool(stage.all_bounds) for step in steps for stage in getattr(step, "stages", ()))


def attend(query, keys, values, new_keys, new_values, starts):
    cache = Cache(keys, values).with_tokens(new_keys, new_values, starts)
    return cached_attention(query, cache, starts, Scoring()), *cache


def attention_inputs(tokens, capacity):
    query, cache = native.normal(1, 4, tokens, 32), native.normal(1, 2, capacity, 32)
    new = native.normal(1, 2, tokens, 32)
    return [query, cache, cache[..., ::-1].copy(), new, -new, np.zeros(1, np.int32)]


@pytest.mark.parametrize("numerics", ["default", "strict"])
@pytest.mark.parametrize(("tokens", "capacity"), [(1, 2500), (20, 333)])
def test_attention_ignores_what_lies_past_the_fill(tokens, capacity, numerics):
    inputs = attention_inputs(tokens, capacity)
    graph = graph_on(attend, *inputs)
    program = native.load(graph, rewrites=True, numerics=numerics, donate=(1, 2), checked=True)
    assert program.stats.kernels <= 2
    assert program.stats.copies == 0
    for start in (0, 15, 16, 200, capacity - tokens - 1, capacity - tokens):
        given = [x.copy() for x in inputs]
        given[1][:, :, start:], given[2][:, :, start:], given[5][0] = np.nan, np.nan, start
        expected = graph.main.evaluate(*given)
        assert np.isfinite(expected[0]).all()
        for actual, wanted in zip(program(*given), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-6)


def test_attention_touches_no_page_past_the_fill():
    inputs = attention_inputs(1, 4096)
    program = native.load(graph_on(attend, *inputs), rewrites=True, donate=(1, 2))
    memory = mmap.mmap(-1, 2 * inputs[1].nbytes)
    inputs[1:3] = caches = np.frombuffer(memory, np.float32).reshape(2, *inputs[1].shape)
    inputs[5][0] = 100
    program(*inputs)
    resident = np.zeros(caches.nbytes // mmap.PAGESIZE, np.uint8)
    arguments = caches.ctypes.data, caches.nbytes, resident.ctypes.data
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    assert 0 < (resident & 1).mean() < 1 / 16


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_count_may_be_anything(axis, large):
    def total(x, count):
        prefix = ops.Prefix(ops.Exp(x), axis, count, ops.scalar(0, F32))
        return ops.reduce(ops.Add, prefix, [axis])

    x = native.normal(70, 37)
    graph = graph_on(total, x, np.int64(0))
    program = native.load(graph, machine=native.small_machine() if large else None)
    assert bounded_stages(graph) == 1
    for count in (-(2**63), -1, 0, 1, 17, 36, 37, 70, 2**63 - 1):
        expected = np.exp(x).take(range(min(max(count, 0), x.shape[axis])), axis).sum(axis)
        np.testing.assert_allclose(program(x, np.array(count))[0], expected, rtol=1e-5)


def test_what_is_also_read_whole_is_computed_whole():
    def both(x, count):
        y = ops.Exp(x)
        return ops.reduce(ops.Max, ops.Prefix(y, 0, count, ops.scalar(-np.inf, F32)), [0]), y

    x = native.normal(500)
    graph = graph_on(both, x, np.int32(0))
    peak, y = native.run(graph, [x, np.array(9, np.int32)])
    np.testing.assert_allclose([peak, *y], [np.exp(x[:9]).max(), *np.exp(x)], rtol=1e-6)


def test_a_count_that_depends_on_another_is_known_in_time():
    def total(x, count):
        prefix = ops.Prefix(ops.reduce(ops.Add, x, [1]), 0, count, ops.scalar(0, x.dtype))
        return ops.reduce(ops.Add, prefix, [0])

    def nested(x, y, ones):
        return total(x, total(y, ops.reduce(ops.Add, ones, [0])))

    inputs = native.normal(100, 20), np.ones((100, 16), np.int32), np.ones(5, np.int32)
    program = to_steps(graph_on(nested, *inputs).main, Numerics.DEFAULT, Machine())
    known = set(program.params)
    for step in bound_loops(program.main).steps:
        assert known.issuperset(step.reads)
        known.update(step.writes)


def test_a_fill_that_counts_is_not_skipped():
    def total(x, count):
        return ops.reduce(ops.Add, ops.Prefix(x, 0, count, ops.scalar(1, F32)), [0])

    graph = graph_on(total, np.zeros(500, np.float32), np.int32(0))
    assert bounded_stages(graph) == 0
    assert native.run(graph, [np.zeros(500, np.float32), np.array(9, np.int32)])[0] == 491


@pytest.mark.parametrize("shape", [(5, 7, 3), (6, 300, 40)])
def test_a_ragged_mask_gives_each_row_its_own_bound(shape):
    """What lies past a row's count is NaN, and its producer is shared by two reductions."""
    rows, length, _ = shape
    counts = np.array([0, length, 1, length + 9, -2, length // 2][:rows], np.int32)
    data = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    data[np.arange(length) >= counts[:, None]] = np.nan

    def normalized_sums(x, n):
        grown = ops.Exp(ops.Tanh(x))
        peak = ops.reduce(ops.Max, ops.Prefix(grown, 1, n, ops.scalar(-np.inf, F32)), (1,))
        scaled = grown / ops.broadcast(peak, x.shape, (0, 2))
        return (ops.reduce(ops.Add, ops.Prefix(scaled, 1, n, ops.scalar(0, F32)), (1,)),)

    graph = graph_on(normalized_sums, data, counts)
    (found,) = LoadedProgram(lower(graph, Options()))(data, counts)
    np.testing.assert_allclose(found, graph.main.evaluate(data, counts)[0], rtol=1e-5)
    stages = (x for step in place(graph, Options()).main.steps for x in step.stages)
    assert {bool(x.ragged_axes) for x in stages if x.points >= data.size} == {True}


def test_a_kernels_gradient_stops_at_a_dynamic_batch_in_spite_of_its_padding():
    def gradient(x, grad, count):
        x, grad = (ops.Prefix(y, 0, count, ops.scalar(0, F32)) for y in (x, grad))
        dims, window = ops.ConvDims(*[(1, 0, 2)] * 3), (ops.WindowAxis(8, 1, 1, 1),)
        return ops.Convolution(x, grad, dims, window, F32, 1, 1)

    x, grad, count = native.normal(32, 4, 8), native.normal(32, 16, 8), np.array(5, np.int32)
    x[5:], grad[5:] = np.nan, np.nan
    graph = graph_on(gradient, x, grad, count)
    (found,) = LoadedProgram(lower(graph, Options()))(x, grad, count)
    np.testing.assert_allclose(found, graph.main.evaluate(x, grad, count)[0], atol=1e-5)
    stages = [x for step in place(graph, Options()).main.steps for x in step.stages if x.operands]
    assert stages and all(x.reduce_axes[0] in x.dynamic_axes for x in stages)
