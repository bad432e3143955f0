"""Fusion around updates in place and loops with dynamic bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from support.native import check, graph_of, normal
from support.quantized import graph_on
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place, simplify
from tensorweld.fusion.carry_layouts import Layouts
from tensorweld.ir import ops
from tensorweld.ir.kernel import ALWAYS
from tensorweld.ir.steps import Kernel, Loop
from tensorweld.ir.types import F32
from tensorweld.memory.in_place import skipping_unchanged

AT = np.int32(5)


def filter_step(history, sample, taps, at):
    """Each channel's ring buffer gets a sample, and is read by a bank of filters."""
    history = lax.dynamic_update_slice(history, sample[:, None], (at * 0, at))
    outputs = jnp.tanh(history[:, None] * taps)
    return history, outputs / jnp.abs(outputs).sum(-1, keepdims=True)


def test_a_ring_buffer_is_updated_by_the_tiles_that_read_it():
    stats = check(filter_step, normal(96, 512), normal(96), normal(6, 512), AT, donate=(0,))
    assert (stats.kernels, stats.copies) == (1, 0)


@pytest.mark.parametrize(("rows", "kernels"), [(40, 1), (4000, 2)])
def test_an_update_with_no_common_axis_joins_only_a_reader_too_small_for_threads(rows, kernels):
    def row_sums(table, row, at):
        table = lax.dynamic_update_slice(table, row[None], (at, at * 0))
        return table, jnp.cumsum(table, 1)

    stats = check(row_sums, normal(rows, 96), normal(96), AT, donate=(0,))
    assert (stats.kernels, stats.copies) == (kernels, 0)


@pytest.mark.parametrize("series", [1, 12])
def test_a_log_is_appended_to_and_its_filled_part_reduced_in_one_kernel(series):
    def running_totals(log, entry, at, count):
        zero = ops.scalar(0, at.dtype)
        log = ops.DynamicUpdateSlice(log, entry, (zero, at, zero))
        return log, ops.reduce(ops.Add, ops.Prefix(log, 1, count, ops.scalar(0, F32)), [1, 2])

    inputs = normal(series, 900, 24), normal(series, 1, 24), np.array(AT), np.array(AT + 1)
    graph = graph_on(running_totals, *inputs)
    program = native.load(graph, donate=(0,), checked=True)
    assert (program.stats.kernels, program.stats.copies) == (1, 0)
    for actual, expected in zip(program(*map(np.copy, inputs)), graph.main.evaluate(*inputs)):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("systems", "size", "kernels"), [(2, 3000, 1), (2, 3 << 19, 2)])
def test_sibling_updates_merge_if_their_common_axes_give_enough_tiles(systems, size, kernels):
    def record(positions, energies, state, at):
        parts = state[:, None, : size // 3], state[:, None, size // 3 :] ** 2
        logs = zip((positions, energies), parts)
        return [lax.dynamic_update_slice(log, x, (at * 0, at, at * 0)) for log, x in logs]

    logs = (np.zeros((systems, 2, n * size // 3), np.float32) for n in (1, 2))
    stats = check(record, *logs, normal(systems, size), AT, donate=(0, 1))
    assert (stats.kernels, stats.copies) == (kernels, 0)


def test_rows_that_a_mask_keeps_are_skipped():
    def sums(table, starts):
        return jnp.add.reduceat(table, starts), jnp.maximum.reduceat(table[:, :70], starts)

    inputs = normal(40, 600), np.int32([0, 3, 3, 17, 9, 39])
    check(sums, *inputs, checked=True)
    placed = place(native.graph_of(sums, *inputs), Options())
    loops = [step for step in placed.main.steps if isinstance(step, Loop)]
    kernels = [step for loop in loops for step in loop.body.steps if isinstance(step, Kernel)]
    stages = [x for y in kernels for x in skipping_unchanged(y, placed.buffer_of).stages]
    assert sorted(x.points for x in stages if x.writes[0].guard is not ALWAYS) == [6 * 70, 6 * 600]


def test_components_of_many_tiny_matrices_are_set_in_one_pass():
    def skew(v):
        blank = jnp.zeros((len(v), 3, 3), v.dtype)
        upper = blank.at[:, 0, 1].set(-v[:, 2]).at[:, 0, 2].set(v[:, 1]).at[:, 1, 2].set(-v[:, 0])
        return upper.at[:, 2].add(v)

    stats = check(skew, normal(701, 3))
    assert (stats.kernels, stats.copies) == (1, 0)


def test_diagonals_are_set_in_place():
    def banded(d):
        at = jnp.arange(d.size)
        return jnp.zeros((d.size,) * 2, d.dtype).at[at, at].set(d).at[at[:-1], at[1:]].set(-d[1:])

    stats = check(banded, normal(70))
    assert (stats.copies, stats.temp_bytes) == (0, 0)


def test_halos_and_patches_of_a_few_channels_store_nothing():
    def moved(image):
        near = jnp.arange(30)[:, None] + jnp.arange(3)
        patches = image[:, near[:, None, :, None], near[None, :, None, :]]
        return jnp.concatenate([image[:, :, -2:], image, image[:, :, :1]], 2) * 2, patches

    assert check(moved, normal(5, 32, 33, 3)).temp_bytes == 0


def test_one_index_for_each_short_row_is_a_select():
    def chosen(x, at):
        read = jax.vmap(lambda row, i: row.at[i].get(mode="clip"), (1, 0))(x, at)
        return jax.vmap(lambda row, i, y: row.at[i].add(y), (1, 0, 0), 1)(x, at, read)

    at = np.random.default_rng(0).integers(-5, 6, 300, np.int32)
    stats = check(chosen, normal(3, 300), at)
    assert (stats.kernels, stats.copies) == (1, 0)


def test_a_long_vector_is_rolled_with_no_doubled_copy():
    x = normal(17_000)
    graph = native.graph_of(lambda x, by: jnp.roll(x, by) * 2, x, AT)
    program = native.load(graph, rewrites=True)
    assert program.stats.temp_bytes < 2 * x.nbytes
    for by in 0, 1, -1, 103, 104, 105, 512, -512, 513, 9000, 16_999, 17_000:
        np.testing.assert_array_equal(program(x, np.array(by, np.int32))[0], np.roll(x, by) * 2)


def test_a_roll_or_a_strided_pad_is_not_stored_for_a_few_reads():
    def picked(x, by, at):
        return jnp.roll(x, by)[at] + lax.pad(x, np.float32(0), [(0, 0, 10)])[at]

    assert check(picked, normal(17_000), AT, np.int32([0, 4, 11, 16_999])).temp_bytes < 1000


def by_columns(history, table):
    def trip(t, history):
        return history.at[:, t + 1].set(jnp.roll(history[:, t], 1) / 2 + table[:, t])

    return lax.fori_loop(0, history.shape[1] - 1, trip, history)


def by_both(history, table):
    def trip(t, history):
        return history.at[:, t].set(history[t] / 2 + table[t])

    return lax.fori_loop(0, len(history), trip, history)


@pytest.mark.parametrize(
    ("function", "shape", "is_transposed"),
    [
        (by_columns, (150, 90), True),
        (by_columns, (150, 90, 2), True),
        (by_columns, (150, 20, 30), False),
        (by_columns, (30, 20), False),
        (by_both, (120, 120), False),
        (
            lambda x, y: lax.fori_loop(
                0, 20, lambda t, x: x.at[:, t + 1].set(x[:, t] * y[:, t]), x
            ),
            (50, 900),
            False,
        ),
    ],
)
def test_a_matrix_that_trips_take_columns_of_is_column_major(function, shape, is_transposed):
    x, y = normal(*shape), -normal(*shape)[::-1]
    main = simplify(graph_of(function, x, y), Options())
    (loop,) = (node for node in main.nodes if isinstance(node, ops.While))
    assert Layouts().inside(loop).transposes(shape) is is_transposed
    check(function, x, y)
    check(function, x, y, donate=[0])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_of_several_components_are_tested_before_they_are_merged(dtype):
    def deposit(grid, at, weights):
        def trip(_, grid):
            return grid.at[at[:, 0], at[:, 1], at[:, 2]].add(weights * grid[1, 2, 3], mode="drop")

        return lax.fori_loop(0, 20, trip, grid), grid.at[at[:, 0], at[:, 2]].max(
            weights[:, :1, None]
        )

    at = np.random.default_rng(0).integers(-12, 12, (3000, 3)).astype(dtype)
    at[::7] += np.iinfo(dtype).max // 2 + 1
    check(deposit, normal(7, 9, 8, 2), at, normal(3000, 2) / 100)


def test_a_merged_index_updates_a_carry_in_place():
    def deposit(grid, at):
        def trip(_, grid):
            return grid.at[at[:, 0], at[:, 1]].add(grid[at[:, 1], at[:, 0]] / 8)

        return lax.fori_loop(0, 20, trip, grid)

    at = np.random.default_rng(0).integers(0, 600, (2000, 2), np.int32)
    assert check(deposit, normal(600, 600), at, donate=[0]).temp_bytes < 100_000
