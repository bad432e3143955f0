import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.shorthand import at, by_rule, cut, flip, iota, shaped, spread, turn
from tensorweld.ir import ops

x, row, line = arg("f32[2,3,5]"), arg("f32[3,1,5]"), arg("f32[24]")

FIRES = [
    ("noop_slice", cut(x, at[:]), x),
    ("noop_slice", ops.Slice(line, (1,), (9,), (3,)), cut(line, at[1:8:3])),
    ("noop_reverse", flip(row, 1), row),
    ("noop_reverse", flip(row, 2, 1, 0), flip(row, 0, 2)),
    ("noop_reshape", shaped(x, 2, 3, 5), x),
    ("transpose_is_reshape", turn(row, 1, 0, 2), shaped(row, 1, 3, 5)),
    ("transpose_is_reshape", turn(x, 0, 1, 2), x),
    ("broadcast_to_reshape", spread(x, [2, 1, 3, 5], 0, 2, 3), shaped(x, 2, 1, 3, 5)),
    ("broadcast_to_reshape", spread(x, [3, 5, 2], 2, 0, 1), turn(x, 1, 2, 0)),
    ("transpose_transpose", turn(turn(x, 1, 0, 2), 0, 2, 1), turn(x, 1, 2, 0)),
    ("transpose_transpose", turn(turn(x, 1, 2, 0), 2, 0, 1), x),
    ("merge_consecutive_reshapes", shaped(shaped(x, 6, 5), 10, 3), shaped(x, 10, 3)),
    ("slice_slice", cut(cut(line, at[1::2]), at[2:11:3]), cut(line, at[5:18:6])),
    ("reverse_reverse", flip(flip(x, 0, 1), 1, 2), flip(x, 0, 2)),
    (
        "broadcast_broadcast",
        spread(spread(row, [3, 4, 5], 0, 1, 2), [5, 2, 3, 4], 2, 3, 0),
        spread(row, [5, 2, 3, 4], 2, 3, 0),
    ),
    (
        "broadcast_transpose",
        spread(turn(x, 1, 2, 0), [3, 4, 5, 2], 0, 2, 3),
        spread(x, [3, 4, 5, 2], 3, 0, 2),
    ),
    ("broadcast_reshape", spread(shaped(line, 24, 1), [24, 7], 0, 1), spread(line, [24, 7], 0)),
    (
        "transpose_broadcast_in_dim_to_broadcast_in_dim",
        turn(spread(line, [2, 24, 3], 1), 1, 2, 0),
        spread(line, [24, 3, 2], 0),
    ),
    (
        "transpose_reshape_to_broadcast",
        turn(shaped(x, 2, 3, 1, 5), 1, 2, 3, 0),
        spread(x, [3, 1, 5, 2], 3, 0, 2),
    ),
    (
        "reshape_transpose_to_broadcast",
        shaped(turn(x, 1, 2, 0), 3, 5, 1, 2),
        spread(x, [3, 5, 1, 2], 3, 0, 1),
    ),
    ("reshape_broadcast", shaped(spread(line, [2, 3, 24], 2), 6, 24), spread(line, [6, 24], 1)),
    ("view_chain", shaped(cut(shaped(line, 6, 4), at[:, 1:2]), 6), cut(line, at[1::4])),
    ("view_chain", turn(flip(turn(x, 1, 2, 0), 0), 2, 0, 1), flip(x, 1)),
    ("view_chain", turn(shaped(turn(x, 2, 0, 1), 5, 6), 1, 0), shaped(x, 6, 5)),
    ("transpose_iota", turn(iota("i32[2,3,5]", 0), 1, 2, 0), iota("i32[3,5,2]", 2)),
    ("reshape_iota", shaped(iota("i32[2,3,5]", 2), 6, 5), iota("i32[6,5]", 1)),
    ("broadcast_iota", spread(iota("i32[5]", 0), [2, 5, 3], 1), iota("i32[2,5,3]", 1)),
    ("reverse_iota", flip(iota("i32[2,3]", 1), 0), iota("i32[2,3]", 1)),
    ("slice_iota", cut(iota("i32[4,6]", 1), at[1:3, :5]), iota("i32[2,5]", 1)),
]

shared = turn(x, 1, 2, 0)
MISSES = [
    ("noop_slice", cut(x, at[:, :, ::2])),
    ("noop_reverse", flip(row, 0)),
    ("noop_reshape", shaped(x, 5, 3, 2)),
    ("transpose_is_reshape", turn(row, 2, 1, 0)),
    ("broadcast_to_reshape", spread(row, [3, 2, 5], 0, 1, 2)),
    ("transpose_transpose", turn(-turn(x, 1, 2, 0), 2, 0, 1)),
    ("merge_consecutive_reshapes", shaped(turn(shaped(x, 6, 5), 1, 0), 2, 3, 5)),
    ("slice_slice", cut(flip(cut(line, at[2:]), 0), at[2:])),
    ("reverse_reverse", flip(cut(flip(line, 0), at[2:]), 0)),
    ("broadcast_broadcast", spread(-spread(line, [2, 24], 1), [3, 2, 24], 1, 2)),
    ("broadcast_transpose", spread(-shared, [3, 4, 5, 2], 0, 2, 3)),
    ("broadcast_reshape", spread(shaped(line, 6, 4), [6, 7, 4], 0, 2)),
    ("transpose_broadcast_in_dim_to_broadcast_in_dim", turn(-spread(line, [2, 24], 1), 1, 0)),
    ("transpose_reshape_to_broadcast", turn(shaped(x, 6, 5), 1, 0)),
    ("reshape_transpose_to_broadcast", shaped(shared, 15, 2)),
    ("reshape_broadcast", shaped(spread(line, [2, 24], 1), 48)),
    ("view_chain", shaped(turn(shaped(line, 4, 6), 1, 0), 4, 6)),
    ("view_chain", [turn(cut(shared, at[1:]), 1, 0, 2), cut(shared, at[1:])]),
    ("transpose_iota", turn(-iota("i32[2,3]", 0), 1, 0)),
    ("reshape_iota", shaped(iota("i32[6]", 0), 2, 3)),
    ("reshape_iota", shaped(iota("i32[3,1]", 1), 3)),
    ("broadcast_iota", spread(iota("i32[1,4]", 0), [3, 4], 0, 1)),
    ("reverse_iota", flip(iota("i32[2,3]", 1), 1)),
    ("slice_iota", cut(iota("i32[4,6]", 1), at[:, 1:])),
    ("slice_iota", cut(iota("i32[4,6]", 1), at[:, ::2])),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_views_merge(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)


def test_a_pair_is_left_to_its_own_rule_so_that_it_can_be_excluded():
    assert_unchanged("view_chain", cut(cut(cut(line, at[1:]), at[1:]), at[1:]))
    assert_unchanged("view_chain", shaped(spread(line, [2, 3, 24], 2), 6, 24))
