import functools

import numpy as np
import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged, region_of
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
    same,
    shaped,
    spread,
    summed,
    turn,
    write,
)
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import WindowAxis
from tensorweld.ir.types import F32, U8
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.selection import select_rules

x, y, u = arg("f32[6,8]"), arg("f32[6,8]"), arg("f32[3,4]")
cube, line, weights = arg("f32[4,5,6]"), arg("f32[12]"), arg("f32[4,7,5]")
image, kernel, start = arg("f32[2,3,10]"), arg("f32[4,3,3]"), arg("i32")


def batched(lhs, rhs):
    return ops.Dot(lhs, rhs, ops.DotDims((1,), (2,), (0,), (0,)), F32)


def convolved(lhs, rhs, axis, groups=1):
    roles = (0, 1, 2)
    return ops.Convolution(lhs, rhs, ops.ConvDims(roles, roles, roles), (axis,), F32, groups)


product, hull = x * y, cut(x, at[1:4, :7:2]) * cut(y, at[1:4, :7:2])
FIRES = [
    ("slice_elementwise", cut(x * 2, at[1:3, ::3]), cut(x, at[1:3, ::3]) * 2),
    (
        "slice_elementwise",
        [cut(product, at[1:3, :5:2]), cut(product, at[2:4, 2:7:2])],
        [cut(hull, at[:2, :3]), cut(hull, at[1:, 1:])],
    ),
    (
        "slice_elementwise",
        [cut(-line, at[:5:2]), cut(-line, at[1:4:2])],
        [cut(-cut(line, at[:5]), at[::2]), cut(-cut(line, at[:5]), at[1::2])],
    ),
    (
        "slice_broadcast",
        cut(spread(u, [4, 5, 3], 2, 0), at[1:3, :2, :]),
        spread(cut(u, at[:, 1:3]), [2, 2, 3], 2, 0),
    ),
    ("slice_transpose", cut(turn(cube, 1, 2, 0), at[1:3]), turn(cut(cube, at[:, 1:3]), 1, 2, 0)),
    ("slice_reverse", cut(flip(line, 0), at[1:9:3]), flip(cut(line, at[4:11:3]), 0)),
    ("slice_reshape", cut(shaped(x, 2, 3, 8), at[1:, :, :2]), shaped(cut(x, at[3:, :2]), 1, 3, 2)),
    (
        "slice_reshape",
        cut(shaped(-x, 48), at[10:20]),
        cut(shaped(cut(-x, at[1:3]), 16), at[2:12]),
    ),
    (
        "slice_offset_iota",
        cut(iota("i32[9,4000]", 0), at[2:7:2, :3000]),
        spread(data([2, 4, 6], np.int32), [3, 3000], 0),
    ),
    ("slice_concat", cut(join(0, x, y), at[7::2]), cut(y, at[1::2])),
    ("slice_concat", cut(join(0, x, y, -x), at[:12]), join(0, x, y)),
    ("slice_pad", cut(pad(line, [2], [3], [1]), at[4:12:2]), cut(line, at[1:5])),
    ("slice_pad", cut(pad(line, [2], [3], [1], fill=5), at[3:12:2]), same(5, "f32[5]")),
    ("slice_pad", cut(pad(line, [4], [3]), at[3:17]), pad(line, [1], [1])),
    ("slice_reduce", cut(summed(cube, 1), at[1:2, ::2]), summed(cut(cube, at[1:2, :, ::2]), 1)),
    (
        "slice_reduce_window",
        cut(pooled(line, WindowAxis(3, 2, 2, 2)), at[:3:2]),
        pooled(cut(line, at[:5]), WindowAxis(3, 4, 2, 0)),
    ),
    (
        "slice_bitcast",
        cut(ops.Repack(line, U8), at[2:5, 1:]),
        cut(ops.Repack(cut(line, at[2:5]), U8), at[:, 1:]),
    ),
    ("slice_sort", cut(ordered(x, 1), at[1:3, :2]), cut(ordered(cut(x, at[1:3]), 1), at[:, :2])),
    (
        "slice_dot_general",
        cut(batched(cube, weights), at[1:3, :4, 2::2]),
        batched(cut(cube, at[1:3, :, :4]), cut(weights, at[1:3, 2::2])),
    ),
    (
        "slice_convolution",
        cut(convolved(image, kernel, WindowAxis(3, 1, 1, 1)), at[:1, 1:3, 7:]),
        convolved(cut(image, at[:1, :, 6:]), cut(kernel, at[1:3]), WindowAxis(3, 1, 0, 1)),
    ),
    ("slice_of_dynamic_update", cut(write(x, u, 9, 1), at[4:, 2:4]), cut(u, at[1:, 1:3])),
    ("slice_of_dynamic_update", cut(write(x, u, start, 1), at[:, 5:]), cut(x, at[:, 5:])),
    (
        "slice_of_dynamic_update",
        cut(write(-x, u, start, 1), at[:, :5:2]),
        write(cut(-x, at[:, :5:2]), cut(u, at[:, 1::2]), start, 1),
    ),
]

turned, total = turn(x, 1, 0), summed(cube, 1)
grouped = convolved(image, arg("f32[6,1,3]"), WindowAxis(3), groups=3)
MISSES = [
    ("slice_elementwise", [cut(product, at[:2]), product]),
    ("slice_elementwise", [cut(product, at[:2]), -product]),
    ("slice_elementwise", [cut(product, at[:2]), cut(product, at[4:])]),
    ("slice_elementwise", cut(product, at[:, 1:])),
    ("slice_broadcast", [cut(wide := spread(u, [3, 4, 5], 0, 1), at[1:]), wide]),
    ("slice_transpose", [cut(turned, at[:2]), cut(turned, at[1:3])]),
    ("slice_reverse", [cut(flip(line, 0), at[:4]), flip(line, 0)]),
    ("slice_reshape", cut(shaped(-x, 48), at[7:41])),
    ("slice_offset_iota", cut(iota("i32[4000]", 0), at[1:])),
    ("slice_concat", cut(join(0, x, y), at[1:11])),
    ("slice_pad", [cut(wide := pad(line, [4], [3]), at[3:9]), wide]),
    ("slice_reduce", [cut(total, at[:1]), -total]),
    ("slice_reduce_window", cut(pooled(line, WindowAxis(2, base_dilation=2)), at[:3])),
    ("slice_reduce_window", cut(pooled(arg("f32[40]"), WindowAxis(40, low=39)), at[30:])),
    ("slice_bitcast", cut(ops.Repack(line, U8), at[:, :1])),
    ("slice_sort", cut(ordered(x, 1), at[:, :2])),
    ("slice_dot_general", [cut(wide := batched(cube, weights), at[:1]), wide]),
    ("slice_convolution", cut(grouped, at[:, 1:2])),
    ("slice_of_dynamic_update", cut(write(x, u, start, start), at[:1, :1])),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_slices_move_up(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)


def test_native_code_trims_even_a_thin_edge():
    after = cut(x, at[:, 1:]) * cut(y, at[:, 1:])
    assert_rewrites("slice_elementwise", cut(product, at[:, 1:]), to=after, native=True)


def test_slices_that_lie_far_apart_are_computed_apart():
    long = arg("f32[100000]")
    ends = at[:3], at[-2:]
    before = [cut(ops.Exp(long), end) for end in ends]
    assert_rewrites("slice_elementwise", before, to=[ops.Exp(cut(long, end)) for end in ends])


def test_a_demand_passes_through_shared_views_to_the_work_behind_them():
    shared = turn(ops.Exp(x), 1, 0)
    small = turn(ops.Exp(cut(x, at[:, :3])), 1, 0)
    assert_rewrites(
        ["slice_transpose", "slice_elementwise"],
        [cut(shared, at[:2]), cut(shared, at[1:3])],
        to=[cut(small, at[:2]), cut(small, at[1:])],
    )


@pytest.mark.parametrize("native", [False, True])
def test_a_deep_graph_with_shared_values_shrinks_with_one_firing_for_each_op(native):
    def recurrence(a, b):
        return functools.reduce(lambda p, _: (p[1], ops.Atan2(*p)), range(400), (a, b))[1]

    before, report = region_of(cut(recurrence(x, y), at[:2, :3])), Report()
    (rules,) = select_rules("slice_elementwise")
    after = rewrite(before, rules, Numerics.STRICT, native, report)
    assert after.results == (recurrence(cut(x, at[:2, :3]), cut(y, at[:2, :3])),)
    assert report.counts["slice_elementwise"] == 400
