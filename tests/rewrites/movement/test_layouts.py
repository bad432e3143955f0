import functools

import numpy as np
import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.shorthand import (
    at,
    by_rule,
    cut,
    data,
    flip,
    iota,
    join,
    ordered,
    pad,
    pooled,
    read,
    shaped,
    spread,
    turn,
    write,
)
from tensorweld.ir import ops
from tensorweld.ir.ops import WindowAxis
from tensorweld.ir.types import I32

x, y, block = arg("f32[2,3,5]"), arg("f32[2,3,5]"), arg("f32[2,2,5]")
other, flat, row, i = arg("f32[3,5,2]"), arg("f32[6,5]"), arg("f32[5]"), arg("i32")
column, grid, ONE = arg("f32[3,1]"), arg("f32[3,5]"), WindowAxis(1)


def there(value):
    return turn(value, 1, 2, 0)


def back(value):
    return turn(value, 2, 0, 1)


def split(value):
    return shaped(value, 2, 3, value.shape[-1])


def merged(value):
    return shaped(value, 6, value.shape[-1])


def spectrum(value):
    return ops.Fft(value, "RFFT", value.shape[-1:])


def tangle(a, b):
    both = a * b
    return ops.Abs(both) - both * a


THROUGH_TRANSPOSES = [
    ("transpose_slice", lambda a: cut(a, at[1:, ::2]), cut(x, at[:, 1:, ::2])),
    ("transpose_concat", lambda a: join(0, a, -a), join(1, x, -x)),
    ("transpose_reverse", lambda a: flip(a, 0), flip(x, 1)),
    ("transpose_pad", lambda a: pad(a, [1, 0, 2], [0, 3, 0]), pad(x, [2, 1, 0], [0, 0, 3])),
    ("transpose_sort", lambda a: ordered(a, 1), ordered(x, 2)),
    (
        "transpose_reduce_window",
        lambda a: pooled(a, WindowAxis(2), ONE, ONE),
        pooled(x, ONE, WindowAxis(2), ONE),
    ),
    ("transpose_dus", lambda a: write(a, there(block), i, 0, 0), write(x, block, 0, i, 0)),
    (
        "transpose_dynamic_slice",
        lambda a: read(a, [i, 0, 0], [2, 5, 2]),
        read(x, [0, i, 0], [2, 2, 5]),
    ),
    ("transpose_elementwise", lambda a: tangle(a, there(y)), tangle(x, y)),
]
THROUGH_RESHAPES = [
    ("reshape_slice", lambda a: cut(a, at[:, 1:]), cut(x, at[:, :, 1:])),
    ("reshape_concat", lambda a: join(1, a, -a), join(2, x, -x)),
    ("reshape_pad", lambda a: pad(a, [0, 1], [0, 2]), pad(x, [0, 0, 1], [0, 0, 2])),
    (
        "reshape_dus",
        lambda a: write(a, merged(cut(y, at[:, :, :2])), 0, i),
        write(x, cut(y, at[:, :, :2]), 0, 0, i),
    ),
    ("reshape_dynamic_slice", lambda a: read(a, [0, i], [6, 2]), read(x, [0, 0, i], [2, 3, 2])),
    ("reshape_elementwise", lambda a: ops.Convert(a, I32), ops.Convert(x, I32)),
]
CANCELS = [(*case, there, back) for case in THROUGH_TRANSPOSES] + [
    (*case, merged, split) for case in THROUGH_RESHAPES
]


@pytest.mark.parametrize(("name", "between", "after", "do", "undo"), CANCELS, ids=by_rule(CANCELS))
def test_views_cancel_across_an_op_that_nothing_else_uses(name, between, after, do, undo):
    middle = between(do(x))
    assert_rewrites(name, undo(middle), to=after)
    assert_unchanged(name, [undo(middle), middle])


FIRES = [
    ("transpose_elementwise", back(there(x) + other), x + back(other)),
    (
        "transpose_elementwise",
        back(there(x) * spread(row, [3, 5, 2], 1)),
        x * spread(row, [2, 3, 5], 2),
    ),
    (
        "transpose_elementwise",
        [back(doubled := there(x) * 2), back(ops.Exp(doubled) * 2)],
        [x * 2, ops.Exp(x * 2) * 2],
    ),
    ("transpose_fft", turn(spectrum(turn(x, 1, 0, 2)), 1, 0, 2), spectrum(x)),
    ("reverse_elementwise", flip(flip(x, 1) - y, 1), x - flip(y, 1)),
    (
        "transpose_like_broadcast_elementwise",
        spread(-turn(grid, 1, 0), [3, 1, 5], 2, 0),
        -shaped(grid, 3, 1, 5),
    ),
    ("reorder_elementwise_and_shape_op", there(x) - there(y), there(x - y)),
    ("reorder_elementwise_and_shape_op", merged(x) * 2, merged(x * 2)),
    ("join_before_view", join(0, there(x), there(block)), there(join(1, x, block))),
    (
        "elementwise_broadcast",
        ops.Exp(spread(column, [3, 7], 0, 1)) + 1,
        spread(ops.Exp(column) + 1, [3, 7], 0, 1),
    ),
    (
        "elementwise_broadcast",
        spread(grid, [5, 4, 3], 2, 0) / spread(row, [5, 4, 3], 0),
        spread(grid / spread(row, [3, 5], 1), [5, 4, 3], 2, 0),
    ),
    (
        "elementwise_broadcast",
        iota("i32[3,2000]", 0) * 2,
        spread(data([0, 2, 4], np.int32), [3, 2000], 0),
    ),
]

wide = spread(row, [5, 4], 0)
MISSES = [
    ("transpose_elementwise", there(x + y)),
    ("transpose_elementwise", there(-x)),
    ("reshape_slice", split(cut(shaped(arg("f32[2,4,5]"), 8, 5), at[1:7]))),
    ("reshape_pad", shaped(pad(merged(x), [1, 0], [1, 0]), 2, 4, 5)),
    (
        "transpose_reduce_window",
        back(pooled(there(x), WindowAxis(2), ONE, WindowAxis(2), op=ops.Add)),
    ),
    ("transpose_fft", back(spectrum(there(x)))),
    ("reverse_elementwise", flip(x - y, 1)),
    ("transpose_like_broadcast_elementwise", spread(-turn(grid, 1, 0), [3, 2, 5], 2, 0)),
    ("reorder_elementwise_and_shape_op", there(x) + other),
    ("reorder_elementwise_and_shape_op", there(x) + turn(arg("f32[5,3,2]"), 1, 0, 2)),
    ("reorder_elementwise_and_shape_op", [-there(x), there(x)]),
    ("join_before_view", join(0, there(x), other)),
    ("join_before_view", join(0, merged(x), shaped(block, 4, 5))),
    ("elementwise_broadcast", spread(row, [5, 5], 0) + spread(row, [5, 5], 1)),
    ("elementwise_broadcast", wide + arg("f32[5,4]")),
    ("elementwise_broadcast", [-wide, wide]),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_views_move_where_fewer_are_needed(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)


def test_native_code_computes_before_a_broadcast_that_others_use():
    after = [spread(-row, [5, 4], 0), wide]
    assert_rewrites("elementwise_broadcast", [-wide, wide], to=after, native=True)


def test_transposes_cancel_across_a_chain_of_any_length():
    def chain(value):
        return functools.reduce(lambda total, _: ops.Abs(total) - 1, range(100), value)

    assert_rewrites("transpose_elementwise", back(chain(there(x))), to=chain(x))
