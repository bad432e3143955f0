import pytest

from support.loops import branch, fori, nodes_of, read, until
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.types import F32

X, N = arg("f32[6,4]"), arg("i32[]")


def added_at(x, i, j):
    indices = ops.concat([ops.reshape(i, [1]), ops.reshape(j, [1])], 0)
    dims = ops.IndexingDims((), (0, 1), (0, 1), 0)
    return ops.Scatter(
        ops.combiner(ops.Add, F32), (x,), indices, (ops.scalar(1, F32),), dims
    ).results


def nest(rows, columns):
    def row(i, x):
        return fori(columns, lambda j, x, i: added_at(x, i, j), [x], [i]).results[1]

    return fori(rows, row, [X])


def test_a_scatter_that_both_counters_keep_inside_updates_a_block():
    assert not nodes_of(assert_rewrites("while_counter_ranges", nest(6, 4)), ops.Scatter)


@pytest.mark.parametrize(
    "loop", [nest(7, 4), nest(6, 5), until(N, lambda i, x: added_at(x, i, i), [X])]
)
def test_a_scatter_that_some_trip_may_drop_stays(loop):
    assert_unchanged("while_counter_ranges", loop)


def masking(limit):
    def mask(x, i):
        lanes = ops.broadcast(i * 4, x.shape) + ops.Iota(x.type.with_dtype(i.dtype), 1)
        return ops.Select(lanes < limit, x, -x)

    def body(i, x):
        return branch(ops.reshape(read(read(x, i), i, axis=1), ()) > 0, [x, i], mask, mask).results

    return fori(3, body, [X])


def test_a_mask_that_the_range_decides_folds_inside_a_branch():
    results = assert_rewrites("while_counter_ranges", masking(12))
    assert all(compare.rank == 0 for compare in nodes_of(results, ops.Compare))


def test_a_mask_that_fails_on_the_last_trip_stays():
    assert_unchanged("while_counter_ranges", masking(11))
