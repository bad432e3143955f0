import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.shorthand import at, by_rule, cut, iota, join, read, same, shaped, spread, turn, write
from tensorweld.ir import ops

x, cube = arg("f32[6,8]"), arg("f32[4,5,6]")
u, v, small = arg("f32[2,4]"), arg("f32[2,4]"), arg("f32[1,3]")
i, j = arg("i32"), arg("i32")
low = i & 1
"""A start that is 0 or 1."""

FIRES = [
    ("dynamic_slice_to_static", read(x, [-3, 7], [2, 3]), cut(x, at[:2, 5:])),
    ("dynamic_slice_to_static", read(x, [i, 1], [6, 3]), cut(x, at[:, 1:4])),
    ("dynamic_slice_to_static", read(x, [same(2**64 - 1, "ui64")] * 2, [1, 1]), cut(x, at[5:, 7:])),
    ("clamp_starts", read(cube, [i, j + 1, 9], [1, 5, 2]), read(cube, [i, 0, 4], [1, 5, 2])),
    ("slice_dynamic_slice", cut(read(x, [i, 2], [2, 5]), at[:, 1:3]), read(x, [i, 3], [2, 2])),
    ("slice_dynamic_slice", cut(read(x, [low, 0], [4, 8]), at[:2]), read(x, [low, 0], [2, 8])),
    ("dynamic_slice_slice", read(cut(x, at[:, 2:7]), [i, 9], [2, 2]), read(x, [i, 5], [2, 2])),
    (
        "dynamic_slice_dynamic_slice",
        read(shaped(read(x, [i, 0], [1, 8]), 8), [j], [3]),
        shaped(read(x, [i, j], [1, 3]), 3),
    ),
    (
        "dynamic_slice_broadcast",
        read(spread(x, [8, 5, 6], 2, 0), [i, j, 0], [2, 3, 6]),
        spread(read(x, [0, i], [6, 2]), [2, 3, 6], 2, 0),
    ),
    ("dynamic_slice_broadcast", read(iota("i32[6,8]", 1), [i, 0], [2, 3]), iota("i32[2,3]", 1)),
    (
        "dynamic_slice_transpose",
        read(turn(cube, 1, 2, 0), [i, j, 1], [2, 3, 2]),
        turn(read(cube, [1, i, j], [2, 2, 3]), 1, 2, 0),
    ),
    ("dynamic_slice_elementwise", read(x * 2, [i, j], [2, 3]), read(x, [i, j], [2, 3]) * 2),
    ("dus_dynamic_slice_simplify", read(write(x, u, i, j), [i, j], [2, 4]), u),
    ("dus_dynamic_slice_simplify", read(write(x, u, i, 2), [i, 3], [2, 2]), cut(u, at[:, 1:3])),
    (
        "dus_dynamic_slice_simplify",
        read(write(x, u, low, j), [3, i], [3, 2]),
        read(x, [3, i], [3, 2]),
    ),
    ("dus_dynamic_slice_simplify", read(write(write(x, u, i, 0), v, j, 4), [i, 0], [2, 4]), u),
    ("dynamic_update_slice_elim", write(u, v, i, j), v),
    ("dynamic_update_slice_elim", write(x, arg("f32[0,3]"), i, j), x),
    ("dus_of_same_block", write(x, read(x, [i, j], [2, 3]), i, j), x),
    (
        "dus_of_same_block",
        write(x, write(read(x, [i, 0], [2, 8]), u, 0, j), i, 0),
        write(x, u, i, j),
    ),
    ("dus_dus", write(write(x, u, i, j), v, i, j), write(x, v, i, j)),
    (
        "dus_dus",
        write(write(write(x, small, 9, 9), u, i, j), v, 4, 4),
        write(write(x, u, i, j), v, 4, 4),
    ),
    ("dus_dus_adjacent", write(write(x, u, 3, j), v, 1, j), write(x, join(0, v, u), 1, j)),
]

first = write(x, u, i, j)
MISSES = [
    ("dynamic_slice_to_static", read(x, [i, 1], [5, 3])),
    ("clamp_starts", read(x, [i, 5], [2, 3])),
    ("slice_dynamic_slice", cut(read(x, [i, 0], [4, 8]), at[:2])),
    ("slice_dynamic_slice", cut(read(x, [i, 0], [4, 8]), at[:, ::2])),
    ("dynamic_slice_slice", read(cut(x, at[:4]), [i, 0], [2, 8])),
    ("dynamic_slice_dynamic_slice", read(read(x, [i, 0], [4, 8]), [j, 0], [2, 8])),
    ("dynamic_slice_dynamic_slice", read(shaped(read(x, [i, 0], [2, 8]), 16), [j], [3])),
    ("dynamic_slice_broadcast", read(iota("i32[6,8]", 0), [i, 0], [2, 3])),
    ("dynamic_slice_transpose", [read(turn(x, 1, 0), [i, j], [2, 3]), turn(x, 1, 0)]),
    ("dynamic_slice_elementwise", [read(-x, [i, j], [2, 3]), read(-x, [j, i], [2, 3])]),
    ("dus_dynamic_slice_simplify", read(first, [i, j], [1, 4])),
    ("dus_dynamic_slice_simplify", read(write(x, u, low, j), [2, i], [3, 2])),
    ("dynamic_update_slice_elim", first),
    ("dus_of_same_block", write(x, read(x, [i, j], [2, 3]), j, i)),
    ("dus_of_same_block", write(-x, read(x, [i, j], [2, 3]), i, j)),
    ("dus_dus", write(write(x, small, i, j), v, i, j)),
    ("dus_dus", write(write(x, u, 0, 0), v, 0, 1)),
    ("dus_dus", [write(first, v, i, j), first]),
    ("dus_dus_adjacent", write(write(x, u, 4, j), v, 1, j)),
    ("dus_dus_adjacent", write(write(x, u, 3, i), v, 1, j)),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_reads_and_updates_simplify(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)


def test_native_code_does_not_read_a_tensor_that_is_being_updated_in_place():
    updated = write(x, u, 0, j)
    before = [read(updated, [3, i], [3, 2]), updated]
    assert_rewrites("dus_dynamic_slice_simplify", before, to=[read(x, [3, i], [3, 2]), updated])
    assert_unchanged("dus_dynamic_slice_simplify", before, native=True)


def test_a_start_that_its_type_cannot_hold_is_not_made():
    narrow = arg("i8"), same(100, "i8")
    before = ops.DynamicSlice(cut(arg("f32[4,300]"), at[:, 100:]), narrow, (2, 5))
    assert_unchanged("dynamic_slice_slice", before)


def test_the_halves_of_a_block_in_zeros_are_a_roll():
    block, start = arg("f32[2,5]"), arg("i32")

    def folded(fill, second):
        placed = ops.DynamicUpdateSlice(ops.full((2, 10), fill, block.dtype), block, (start, start))
        return ops.slice_axis(placed, 1, 0, 5) + ops.slice_axis(placed, 1, second, second + 5)

    assert_rewrites("folded_update_to_roll", folded(0, 5), native=True)
    assert_unchanged("folded_update_to_roll", folded(0, 4), native=True)
    assert_unchanged("folded_update_to_roll", folded(1, 5), native=True)
