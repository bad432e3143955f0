import functools

import pytest

from support.loops import nodes_of
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.types import F32

X, W, WHOLE = arg("f32[4,5]"), arg("f32[5,3]"), arg("i32[2,6]")
FUSIONS = {
    "add_reduce_slice_fusion": ops.Add,
    "mul_reduce_slice_fusion": ops.Mul,
    "min_reduce_slice_fusion": ops.Min,
    "max_reduce_slice_fusion": ops.Max,
    "and_reduce_slice_fusion": ops.And,
    "or_reduce_slice_fusion": ops.Or,
    "xor_reduce_slice_fusion": ops.Xor,
}


def row(i, x=X):
    return ops.slice_axis(x, 0, i, i + 1)


def column(i, x=WHOLE):
    return ops.slice_axis(x, 1, i, i + 1)


def layer(x):
    return ops.Abs(ops.Dot(x, W, ops.DotDims((1,), (0,)), F32))


@pytest.mark.parametrize("native", [False, True])
def test_a_layer_on_each_row_is_the_layer_on_all(native):
    rows = ops.concat([layer(row(i)) for i in range(4)], 0)
    assert_rewrites("concat_to_batch", rows, to=layer(X), native=native)


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_members_keep_their_order(order, axis):
    parts = [layer(row(i) * float(i)) for i in order]
    assert len(nodes_of(assert_rewrites("concat_to_batch", ops.concat(parts, axis)), ops.Dot)) == 1


def test_a_run_of_like_parts_is_batched_among_others():
    parts = [arg("f32[2,3]"), *(layer(row(i)) for i in range(3)), arg("f32[1,3]")]
    (result,) = assert_rewrites("concat_to_batch", ops.concat(parts, 0))
    assert len(result.parts) == 3


def test_members_that_feed_each_other_or_are_read_elsewhere_stay():
    first = ops.Abs(row(0))
    assert_unchanged("concat_to_batch", ops.concat([first, ops.Abs(first)], 0))
    parts = [layer(row(i)) for i in range(4)]
    assert_unchanged("concat_to_batch", [ops.concat(parts, 0), parts[1]])


@pytest.mark.parametrize("name", FUSIONS)
def test_slices_combined_in_any_order_are_a_reduction(name):
    terms = [column(4), column(0), arg("i32[2,1]"), *map(column, (2, 1, 5, 3, 0))]
    results = assert_rewrites(name, functools.reduce(FUSIONS[name], terms))
    assert [reduce.xs for reduce in nodes_of(results, ops.Reduce)] == [(WHOLE,)]


@pytest.mark.parametrize("name", FUSIONS)
def test_two_slices_are_shorter_than_a_reduction(name):
    assert_unchanged(name, FUSIONS[name](column(0), column(1)))


def test_a_running_total_of_floats_is_a_reduction_but_no_other_grouping():
    a, b, c, d = (layer(row(i)) for i in range(4))
    assert_rewrites("add_reduce_slice_fusion", a + b + c + d, numerics="default")
    assert_unchanged("add_reduce_slice_fusion", a + b + c + d, numerics="strict")
    a, b, c, d, e = (column(i, X) for i in range(5))
    assert_rewrites("add_reduce_slice_fusion", sum([a, b, c, d, e]), numerics="default")
    assert_unchanged("add_reduce_slice_fusion", a + (b + (c + (d + e))), numerics="default")
    assert_unchanged("add_reduce_slice_fusion", a + c + b + d + e, numerics="default")
    assert_rewrites("add_reduce_slice_fusion", a + c + b + d + e, numerics="fast")


def test_an_op_on_every_slice_is_applied_once():
    products = [
        ops.Dot(ops.reshape(row(i), [5]), W, ops.DotDims((0,), (0,)), F32) for i in range(4)
    ]
    assert len(nodes_of(assert_rewrites("slice_to_batch", products), ops.Dot)) == 1


def test_an_op_on_some_slices_is_not_applied_to_the_rest():
    assert_unchanged("slice_to_batch", [-row(0), -row(1), -row(2), ops.Abs(row(3))])
