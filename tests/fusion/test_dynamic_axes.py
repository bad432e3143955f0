"""Work follows the counts of padded axes, which are tiled, fused and packed like any other."""

import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest
from jax import export

import tensorweld as tw
from support import bounded, native
from support.bounded import size, up_to
from support.native import normal
from support.quantized import graph_on, weight
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.ir import index, loops, ops
from tensorweld.ir.interpreter import interpret, stages
from tensorweld.ir.interpreter.buffers import Buffer
from tensorweld.ir.interpreter.expressions import Points
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.opt_bisect import program_after
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.scalars import Load, Substitution, Tensor, to_index
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import BOOL, F32, I64
from tensorweld.schedule.tasks import task_count, to_tasks

AVX2 = native.narrower_machine("avx512f")
ZERO, NO = ops.scalar(0, F32), ops.scalar(False, BOOL)


def scheduled(graph, machine=AVX2):
    return program_after("tiled", functools.partial(place, graph, Options(), machine))


def contracted_points(program, *inputs):
    """The results on the interpreter, and the multiply-adds of each contraction."""
    visited, within_bound = {}, stages._within_bound

    def counting(stage, box, memory):
        box = within_bound(stage, box, memory)
        if box is not None and stage.operands:
            visited[stage] = visited.get(stage, 0) + math.prod(map(len, box.values()))
        return box

    with mock.patch.object(stages, "_within_bound", counting):
        return interpret(program, inputs), list(visited.values())


def poisoned(x, *counts):
    padded = np.full_like(x, np.nan)
    padded[tuple(map(slice, counts))] = x[tuple(map(slice, counts))]
    return padded


def dense(x, matrix):
    return ops.Dot(x, weight(matrix), ops.DotDims((x.rank - 1,), (0,)), F32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(("batch", "length"), [(2, 2), (3, 7), (8, 5), (5, 64), (8, 64)])
def test_products_follow_the_batch_and_the_length(batch, length):
    first, second = normal(128, 64) / 10, normal(64, 128) / 10
    program, native_program = _two_layers()
    x = normal(8, 64, 128)
    inputs = poisoned(x, batch, length), np.array(batch), np.array(length)
    (interpreted,), points = contracted_points(program, *inputs)
    assert points == [batch * length * first.size] * 2
    expected = (np.tanh(x @ first) @ second + x)[:batch, :length]
    for result in interpreted, native_program(*(y.copy() for y in inputs))[0]:
        np.testing.assert_allclose(result[:batch, :length], expected, atol=1e-5)


@functools.cache
def _two_layers():
    def layers(x, batch, length):
        y = dense(ops.Tanh(dense(x, normal(128, 64) / 10)), normal(64, 128) / 10) + x
        return up_to(up_to(y, 0, size(batch, 2, 8)), 1, size(length, 2, 64))

    graph = graph_on(layers, normal(8, 64, 128), np.int64(0), np.int64(0))
    return scheduled(graph), native.load(graph, machine=AVX2, donate=(0,), threads=2)


def test_rows_that_a_reshape_merges_keep_their_bound():
    def merged(x, length):
        y = ops.Tanh(dense(ops.reshape(x, (3 * 64, 32)), normal(32, 32)))
        return up_to(dense(ops.reshape(y, (3, 64, 32)), normal(32, 48)), 1, size(length, 2, 64))

    x = normal(3, 64, 32)
    program = program_after(
        "tiled", lambda: place(graph_on(merged, x, np.int64(0)), Options(patterns=()), AVX2)
    )
    (result,), points = contracted_points(program, poisoned(x, 3, 9), np.array(9))
    assert points == [3 * 9 * 32 * 32, 3 * 9 * 32 * 48]
    expected = np.tanh(x @ normal(32, 32)) @ normal(32, 48)
    np.testing.assert_allclose(result[:, :9], expected[:, :9], atol=1e-4)


def test_attention_is_one_kernel_whose_work_is_square_in_the_length():
    def attend(q, k, v, length):
        n, heads = size(length, 65, 512), ((0,), (0,))
        weights = ops.Exp(ops.Dot(q, k, ops.DotDims((2,), (2,), *heads), F32))
        total = ops.reduce(ops.Add, ops.Prefix(weights, 2, n, ZERO), [2])
        weights = ops.Prefix(weights / ops.broadcast_leading(total, weights.shape), 2, n, ZERO)
        mixed = ops.Dot(weights, ops.Prefix(v, 1, n, ZERO), ops.DotDims((2,), (1,), *heads), F32)
        return up_to(mixed, 1, n)

    q, k, v = normal(3, 8, 512, 32) / 3
    graph = graph_on(attend, q, k, v, np.int64(0))
    program, checked = scheduled(graph), native.load(graph, machine=AVX2, checked=True)
    (kernel,) = program.main.steps
    assert any(stage.is_packing and stage.bounds for stage in kernel.stages)
    for n in 80, 97:
        inputs = *(poisoned(x, 8, n) for x in (q, k, v)), np.array(n)
        (interpreted,), points = contracted_points(program, *inputs)
        assert points == [8 * n * -(-n // 16) * 16 * 32, 8 * n * n * 32]  # in whole panels
        expected = softmax(q[:, :n] @ k[:, :n].swapaxes(1, 2)) @ v[:, :n]
        for result in interpreted, checked(*inputs)[0]:
            np.testing.assert_allclose(result[:, :n], expected, atol=1e-5)


@pytest.mark.parametrize("n", [65, 100, 101])
def test_demand_passes_through_halos_and_strides(n):
    def convolve(x, count, stride):
        window = ops.WindowAxis(3, stride, 1, 1)
        dims = ops.ConvDims((0, 1, 2), (0, 1, 2), (0, 1, 2))
        x = x if count is None else ops.Prefix(x, 2, count, ZERO)
        return ops.Convolution(x, weight(normal(16, 16, 3) / 7), dims, (window,), F32)

    def network(x, length=None):
        n = length and size(length, 65, 512)
        y = convolve(ops.Tanh(convolve(x, n, 1)), n, 2)
        return y if n is None else up_to(y, 2, (n + 1) / 2)

    x, half = normal(1, 16, 512), (n + 1) // 2
    program = scheduled(graph_on(network, x, np.int64(0)))
    (result,), (first, second) = contracted_points(program, poisoned(x, 1, 16, n), np.array(n))
    assert (first, second) == (2 * half * 16 * 16 * 3, half * 16 * 16 * 3)
    (expected,) = graph_on(network, x[..., :n]).main.evaluate(x[..., :n])
    np.testing.assert_allclose(result[..., :half], expected, atol=1e-5)


def _value_at(x, count):
    memory = lambda tensor: Buffer(tensor, np.array(count))  # noqa: E731
    return int(Points(memory, {})([x])[0])


def _product(low, high):
    def product(x, rows):
        return up_to(dense(x, normal(384, 384)), 0, size(rows, low, high))

    (kernel,) = scheduled(graph_on(product, normal(high, 384), np.int64(0))).main.steps
    return kernel


def test_tasks_follow_the_count_and_are_enough_at_the_least():
    kernel = _product(65, 512)
    least, most = (_value_at(task_count(kernel), count) for count in (65, 512))
    assert kernel.is_threaded
    assert most == math.prod(kernel.tile_counts.values())
    assert 8 <= least <= most / 4


def test_a_register_tile_overruns_its_count_by_one_row_at_most(monkeypatch):
    def calls(statements, count, at):
        """The height of each register tile on the first panel of the first task."""
        for x in statements:
            if isinstance(x, loops.Call):
                yield len(x.callee.pointers) - 3
            elif isinstance(x, loops.For):
                for trip in range(_value_at(at(x.trips), count) if x.trips else 1):
                    inner = Substitution({x.axis: index.const(trip)})
                    yield from calls(x.body, count, lambda y, inner=inner: inner(at(y)))
            elif not isinstance(x, loops.If) or _value_at(at(x.condition), count):
                yield from calls(getattr(x, "body", ()), count, at)

    monkeypatch.setattr(loops.Quotient, "evaluate", staticmethod(np.floor_divide), raising=False)
    monkeypatch.setattr(loops.Remainder, "evaluate", staticmethod(np.remainder), raising=False)
    tasks = to_tasks(_product(2, 64), AVX2)
    for count in range(3, 33):
        heights = list(calls(tasks.body, count, Substitution({tasks.task: index.ZERO})))
        assert set(heights) <= {6, 4}
        assert sum(heights) == count + count % 2


def test_a_hint_on_a_result_makes_no_copy():
    def both(x, count):
        y = ops.Exp(x)
        return up_to(y, 0, size(count, 2, 4096)), up_to(ops.Sin(y), 0, size(count, 2, 4096))

    graph = graph_on(both, normal(4096), np.int64(0))
    written = [w for step in scheduled(graph).main.steps for x in step.stages for w in x.writes]
    assert len(written) == 2


def test_a_reduction_with_no_neutral_element_stops_where_its_flags_do():
    def last(x, count):
        exists = ops.Prefix(ops.full(x.shape, True, BOOL), 0, count, NO)
        old, had, new, has = params = scalar_parameters([F32, BOOL] * 2)
        body = Region(params, (ops.Select(has, new, old), had | has))
        return ops.Reduce(body, (x, exists), (ZERO, NO), (0,)).results[0]

    x = normal(300)
    graph = graph_on(last, x, np.int64(0))
    assert [len(y.summand_bounds) for s in scheduled(graph).main.steps for y in s.stages] == [1]
    assert native.run(graph, [x, np.array(77)])[0] == x[76]


def test_a_search_for_a_failed_check_stops_at_the_counts():
    def first_negative(x, rows, columns):
        holds = x >= 0
        for axis, count in enumerate((rows, columns)):
            holds = ops.Prefix(holds, axis, size(count, 2, 64), ops.scalar(True, BOOL))
        places = ops.where(holds, x.size, ops.linear_indices(x.shape))
        return ops.reduce(ops.Min, places, [0, 1], init=x.size)

    x = np.ones((64, 64), np.float32)
    x[3, 40] = x[5, 7] = -1
    graph = graph_on(first_negative, x, np.int64(0), np.int64(0))
    assert len(scheduled(graph).main.steps[0].stages[0].summand_bounds) == 2
    for counts, expected in ((5, 40), 4096), ((6, 40), 327), ((4, 41), 232):
        assert native.run(graph, [x, *map(np.array, counts)])[0] == expected


def test_a_count_may_be_read_through_a_hint():
    def last_length(x, lengths, rows):
        chosen = ops.slice_axis(up_to(lengths, 0, size(rows, 2, 8)), 0, 3, 4)
        return up_to(ops.Exp(x), 0, ops.reshape(chosen, ()))

    inputs = normal(300), np.arange(8) * 30, np.array(5)
    (result,) = native.run(graph_on(last_length, *inputs), inputs)
    np.testing.assert_allclose(result[:90], np.exp(inputs[0][:90]), rtol=1e-6)


def test_an_argmax_stops_at_its_count():
    def argmax(x, count):
        inits = ops.scalar(-np.inf, F32), ops.scalar(0, I64)
        xs = (ops.Prefix(y, 0, count, z) for y, z in zip((x, ops.iota(x.shape, 0, I64)), inits))
        pick = functools.partial(ops.pick_extreme, "GT")
        body = Region.of(scalar_parameters([F32, I64] * 2), pick)
        return ops.Reduce(body, tuple(xs), inits, (0,)).results[1]

    x = normal(300)
    graph = graph_on(argmax, x, np.int64(0))
    assert len(scheduled(graph).main.steps[0].stages[0].summand_bounds) == 1
    program = native.load(graph)
    for count in 1, 9, 77, 300:
        assert program(poisoned(x, count), np.array(count))[0] == x[:count].argmax()


def test_the_interpreter_shows_a_bound_that_is_too_short():
    count, x, y, z = Tensor((), I64), *(Tensor((8,), F32) for _ in range(3))
    i, n = index.new_axis(8), index.clip(to_index(Load(count, index.ZERO)), 0, 8)
    producer = Stage((i,), (Write(y, i, Load(x, i)),), bounds=(n - 2 - i,))
    consumer = Stage((i,), (Write(z, i, Load(y, i)),), bounds=(n - 1 - i,))
    program = Program((x, count), Block((Kernel((producer,)), Kernel((consumer,))), (z,)))
    (result,) = interpret(program, [np.ones(8, np.float32), np.array(5)])
    assert np.isnan(result[:5]).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("seed", range(40))
def test_a_corner_of_a_generated_program_is_right(seed):
    program = bounded.generate(seed, 70 if seed % 4 == 3 else 20)
    machine = native.small_machine() if seed % 2 == 0 else None
    options = {"machine": machine, "checked": seed % 3 > 0, "rewrites": seed % 5 < 2}
    with native.short_chains():
        program.check(native.run(program.graph, program.inputs, **options))
        if machine:
            program.check(interpret(scheduled(program.graph, machine), program.inputs))


def test_a_scatter_copies_its_argument_only_up_to_the_count():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n, 8"), np.float32)
    update = jax.jit(lambda x, rows: x.at[rows].add(1.0))
    x, rows = normal(70, 8), np.array([3, 69, 3], np.int32)
    executable = tw.compile(tw.parse(export.export(update)(spec, rows).mlir_module_serialized))
    np.testing.assert_array_equal(executable(x, rows)[0], update(x, rows))
    assert executable.stats.copies == 0
