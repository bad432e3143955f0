import numpy as np
import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.shorthand import (
    at,
    by_rule,
    cut,
    data,
    flip,
    join,
    pad,
    same,
    shaped,
    spread,
    summed,
    turn,
    write,
)
from tensorweld.ir import ops

x, y, z, big = arg("f32[2,3]"), arg("f32[2,3]"), arg("f32[2,3]"), arg("f32[6,7]")
m, n, line, fill, i = arg("i32[2,3]"), arg("i32[2,3]"), arg("f32[12]"), arg("f32"), arg("i32")
a, b, c, row, cube = arg("f32[3]"), arg("f32[3]"), arg("f32[3]"), arg("f32[1,3]"), arg("f32[3,4,5]")
strip, first, second = arg("f32[2,7]"), at[:, :3], at[:, 3:6]


def left(value, **options):
    return pad(value, [0, 0], [0, 3], **options)


def right(value, **options):
    return pad(value, [0, 3], [0, 0], **options)


def times(lhs, rhs):
    return ops.Dot(lhs, rhs, ops.DotDims((1,), (1,)), lhs.dtype)


def framed(middle):
    band = join(1, cut(big, at[2:4, :2]), middle, cut(big, at[2:4, 5:]))
    return join(0, cut(big, at[:2]), band, cut(big, at[4:]))


FIRES = [
    ("pad_simplify", pad(row, [0, 0], [0, 0], [4, 0]), row),
    ("pad_simplify", pad(arg("f32[0]"), [1], [2], fill=fill), spread(fill, [3])),
    ("negative_pad_to_slice", pad(line, [-2], [-3]), cut(line, at[2:9])),
    ("negative_pad_to_slice", pad(-a, [-1], [2], [1]), pad(cut(-a, at[1:]), [1], [2], [1])),
    ("pad_pad", pad(pad(a, [1], [2], [1]), [3], [0], [2]), pad(a, [6], [6], [5])),
    ("concat_pad", join(0, left(x), left(y)), left(join(0, x, y))),
    (
        "concat_to_pad",
        join(0, same(5, "f32[1,3]"), x, same(5, "f32[4,3]")),
        pad(x, [1, 0], [4, 0], fill=5),
    ),
    (
        "concat_concat_axis_swap",
        join(0, join(1, cut(x, at[:1]), cut(y, at[:1])), join(1, cut(x, at[1:]), cut(y, at[1:]))),
        join(1, x, y),
    ),
    ("concat_concat_axis_swap", framed(x), write(big, x, *[same(2, "i64")] * 2)),
    (
        "concat_to_onedim_dus",
        join(0, cut(line, at[:2]), a, cut(line, at[5:])),
        write(line, a, same(2, "i64")),
    ),
    ("pad_concat_to_concat_pad", pad(join(0, a, same(0, "f32[2]")), [1], [1]), pad(a, [1], [3])),
    (
        "pad_concat_to_concat_pad",
        pad(shaped(pad(a, [1], [0]), 1, 4), [0, 1], [1, 0]),
        pad(shaped(a, 1, 3), [0, 2], [1, 0]),
    ),
    ("dus_pad", write(same(4, "f32[6,7]"), x, 9, 1), pad(x, [4, 1], [0, 3], fill=4)),
    ("dus_pad", write(left(x), y, 0, 3), join(1, x, y)),
    ("dus_concat", write(join(0, x, y), z, 2, 0), join(0, x, z)),
    ("dus_concat", [write(join(0, a, b), c, 0), join(0, a, b)], [join(0, c, b), join(0, a, b)]),
    ("dus_dus_concat", write(write(arg("f32[2,6]"), x, 0, 3), y, 0, 0), join(1, y, x)),
    ("dynamic_update_to_concat", write(big, strip, 4, 0), join(0, cut(big, at[:4]), strip)),
    ("elementwise_pad", left(x, fill=2) * 3, left(x * 3, fill=6)),
    (
        "elementwise_pad",
        pad(a, [1], [0], [2], fill=5) - pad(b, [1], [0], [2], fill=1),
        pad(a - b, [1], [0], [2], fill=4),
    ),
    ("elementwise_pad", left(m) + right(n), join(1, m, n)),
    ("elementwise_pad", left(x, fill=1) * right(y, fill=1), join(1, x, y)),
    ("elementwise_pad", left(x) + right(y), join(1, x, y) + 0),
    (
        "elementwise_concat",
        join(0, a, same(2, "f32[4]")) * join(0, b, same(3, "f32[4]")),
        pad(a * b, [0], [4], fill=6),
    ),
    (
        "add_pad_pad_to_concat",
        pad(a, [7], [1]) + pad(b, [0], [8]) + pad(c, [3], [5]),
        pad(join(0, b, c, same(0, "f32[1]"), a) + 0, [0], [1]),
    ),
    ("add_pad_pad_to_concat", right(m) + left(n), join(1, n, m)),
    ("concat_elementwise", join(0, c, -a, -b, -c), join(0, c, -join(0, a, b, c))),
    ("concat_reduce", join(0, summed(x, 1), summed(row, 1)), summed(join(0, x, row), 1)),
    ("concat_dot_general", join(1, times(x, y), times(x, row)), times(x, join(0, y, row))),
    ("mul_zero_pad", left(x) + right(y), join(1, x, y)),
    ("mul_zero_pad", left(x) * right(y), same(0, "f32[2,6]")),
    ("concatenate_op_canon", join(0, arg("f32[0]"), a), a),
    ("concat_fuse", join(0, join(0, a, b), join(0, c, join(0, b, a))), join(0, a, b, c, b, a)),
    ("concat_fuse", join(0, a, data([1, 2]), same(3, "f32[1]")), join(0, a, data([1, 2, 3]))),
    ("concat_slice", join(0, cut(line, at[:5:2]), cut(line, at[6:9:2])), cut(line, at[:9:2])),
    ("concat_slice", join(0, a, cut(line, at[:2]), cut(line, at[2:])), join(0, a, line)),
    ("concat_slice", join(0, *(cut(a, at[k : k + 1]) for k in (2, 1, 0))), flip(a, 0)),
    ("concat_slice", join(0, row, row, row, row), spread(row, [4, 3], 0, 1)),
    (
        "concat_slice",
        join(2, *(shaped(cut(cube, at[k : k + 1]), 4, 5, 1) for k in range(3))),
        turn(cube, 1, 2, 0),
    ),
    ("concat_elementwise", join(0, ops.Abs(a), ops.Abs(b)), ops.Abs(join(0, a, b))),
    (
        "concat_elementwise",
        join(1, *(-cut(strip, part) * cut(big, at[:2, part[1]]) for part in (first, second))),
        -cut(strip, at[:, :6]) * cut(big, at[:2, :6]),
    ),
    (
        "concat_appending_reshape",
        join(0, *(shaped(part, 1, 3) for part in (a, b, c))),
        shaped(join(0, a, b, c), 3, 3),
    ),
    (
        "concatenate_broadcast_in_dim",
        join(1, spread(a, [4, 3], 1), spread(line, [4, 12], 1)),
        spread(join(0, a, line), [4, 15], 1),
    ),
]

pair, large = join(0, a, b), arg("f32[100,100]")
MISSES = [
    ("pad_simplify", pad(a, [0], [0], [1])),
    ("negative_pad_to_slice", pad(a, [0], [2])),
    ("negative_pad_to_slice", pad(a, [-1], [2])),
    ("pad_pad", left(left(x, fill=-0.0))),
    ("pad_pad", pad(pad(a, [-1], [0]), [1], [0])),
    ("concat_pad", join(0, left(x), right(y))),
    ("concat_pad", join(0, left(x), left(y, fill=1))),
    ("concat_to_pad", join(0, same(5, "f32[1,3]"), x, same(6, "f32[4,3]"))),
    ("concat_concat_axis_swap", join(0, join(1, x, y), join(1, y, z))),
    ("concat_to_onedim_dus", join(0, cut(line, at[:2]), a, cut(line, at[6:]))),
    ("pad_concat_to_concat_pad", pad(join(0, x, same(1, "f32[1,3]")), [1, 1], [2, 0])),
    ("dus_pad", write(same(4, "f32[6,7]"), x, i, 1)),
    ("dus_concat", [write(pair, c, 1), pair]),
    ("dus_dus_concat", write(write(big, x, 1, 1), y, 2, 2)),
    ("dynamic_update_to_concat", write(big, x, 1, 1)),
    ("dynamic_update_to_concat", write(large, arg("f32[1,100]"), 99, 0)),
    ("elementwise_pad", left(x) * arg("f32[2,6]")),
    ("elementwise_pad", [-left(x), left(x)]),
    ("elementwise_concat", -pair),
    ("add_pad_pad_to_concat", pad(a, [2], [2]) + pad(b, [0], [4])),
    ("add_pad_pad_to_concat", pad(a, [0], [7]) + pad(b, [7], [0]) + pad(c, [2], [5])),
    ("add_pad_pad_to_concat", left(x, fill=1) + right(y, fill=1)),
    ("concat_reduce", join(0, summed(x, 1), summed(strip, 1))),
    ("concat_dot_general", join(1, times(x, y), times(z, row))),
    ("mul_zero_pad", left(x, fill=2) * right(y, fill=3)),
    ("concatenate_op_canon", pair),
    ("concat_fuse", join(1, join(0, x, y), join(0, y, z))),
    ("concat_fuse", [join(0, pair, c), pair]),
    ("concat_slice", join(0, cut(line, at[:2]), cut(line, at[3:]))),
    ("concat_slice", join(0, cut(line, at[:5:2]), cut(line, at[5:8:2]))),
    ("concat_slice", join(0, cut(line, at[:4]), cut(line, at[2:6]))),
    ("concat_elementwise", join(0, a < b, a > b)),
    ("concat_elementwise", [join(0, -a, -b), -a]),
    ("concat_appending_reshape", join(1, *(shaped(part, 3, 1) for part in (a, b, c)))),
    ("concatenate_broadcast_in_dim", join(0, spread(a, [4, 3], 1), spread(b, [4, 3], 1))),
    ("concatenate_broadcast_in_dim", join(0, spread(row, [4, 3], 0, 1), spread(x, [2, 3], 0, 1))),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_pieces_are_put_together_anew(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)


def test_zero_padding_times_an_infinity_is_still_nan():
    infinite = {x: np.full((2, 3), np.inf)}
    assert_rewrites("elementwise_pad", left(x) * right(y), to=join(1, x, y) * 0, inputs=infinite)
    assert_unchanged("mul_zero_pad", left(x) * right(y), numerics="default")


def test_native_code_keeps_even_a_small_update_in_place():
    assert_unchanged("dynamic_update_to_concat", write(big, strip, 4, 0), native=True)


def test_the_components_of_an_index_stay_apart():
    components = join(1, *(arg("i32[4,1]") + 1 for _ in range(2)))
    points = ops.IndexingDims((), (0, 1), (0, 1), 1)
    assert_rewrites("concat_elementwise", components)
    assert_unchanged("concat_elementwise", ops.Gather(big, components, points, (1, 1)))


def test_a_scalar_that_was_updated_has_no_pieces():
    updated = write(fill, arg("f32"))
    assert_unchanged("elementwise_concat", -updated)
    assert_unchanged("pad_concat_to_concat_pad", pad(join(1, x, y), [1, 1], [0, 0], fill=updated))
