import itertools
import operator

import pytest

from tensorweld.analysis.loops import CountedLoop, counted_loop, induction_ranges, loop_info
from tensorweld.ir import ops
from tensorweld.ir.region import parameters
from tensorweld.ir.types import BOOL, I8, I32, I64, U8, scalar_type

LIMIT, FLAG = parameters([scalar_type(I32), scalar_type(BOOL)])


def counting(start, step, test, dtype=I32, captures=()):
    return ops.While.of([ops.scalar(start, dtype)], captures, test, lambda i, *_: [i + step])


@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE", "EQ"])
def test_trip_counts_agree_with_running_the_loop(dtype, direction):
    low, high = dtype.limits
    points = [low, low + 1, 3, 20, high - 1, high]
    holds = getattr(operator, direction.lower())
    for start, step, limit in itertools.product(points, [-7, -1, 1, 2, 100], points):
        trips, i = 0, start
        while low <= i <= high and holds(i, limit):
            trips, i = trips + 1, i + step
        bound = ops.scalar(limit, dtype)
        loop = counting(start, step, lambda i, b=bound: ops.Compare(i, b, direction), dtype)
        wraps = not low <= i <= high
        assert counted_loop(loop) == (None if wraps else CountedLoop(0, start, step, trips))


def test_limit_and_step_may_be_captured_or_carried_constants():
    three, two, limit = (ops.scalar(n, I64) for n in (3, 2, 19))
    loop = ops.While.of(
        [two, three], [limit], lambda step, i, n: n > i, lambda step, i, n: [step, step + i]
    )
    assert counted_loop(loop) == CountedLoop(1, 3, 2, 8)
    assert induction_ranges(loop) == {1: (3, 17)}


def test_the_test_may_be_negated_shifted_and_widened():
    loop = counting(0, 1, lambda i: ~(ops.Convert(i + 1, I64) >= 10))
    assert counted_loop(loop) == CountedLoop(0, 0, 1, 9)


def test_a_limit_that_moves_is_followed():
    inits = [ops.scalar(0, I32), ops.scalar(10, I32)]
    loop = ops.While.of(inits, [], lambda i, n: i < n, lambda i, n: [i + 1, n - 1])
    assert counted_loop(loop).trip_count == 5
    assert induction_ranges(loop) == {0: (0, 4), 1: (6, 10)}


def test_a_second_counter_that_wraps_has_no_range():
    inits = [ops.scalar(0, I32), ops.scalar(120, I8)]
    loop = ops.While.of(inits, [], lambda i, j: i < 20, lambda i, j: [i + 1, j + 1])
    assert induction_ranges(loop) == {0: (0, 19)}


def test_an_early_exit_gives_a_range_but_no_count():
    loop = counting(0, 1, lambda i, flag: (i < 100) & flag, captures=[FLAG])
    assert counted_loop(loop) is None
    assert induction_ranges(loop) == {0: (0, 99)}


def test_a_run_time_limit_bounds_only_a_counter_that_cannot_jump_past_the_end():
    assert induction_ranges(counting(0, 1, operator.lt, captures=[LIMIT])) == {0: (0, 2**31 - 2)}
    assert induction_ranges(counting(0, 2, operator.lt, captures=[LIMIT])) == {}
    assert induction_ranges(counting(0, 1, operator.le, captures=[LIMIT])) == {}


def test_index_wrapping_around_a_counter_is_seen_through():
    def body(i, j):
        return [i + 1, ops.Select(i * 4 < 0, i * 4 + 64, i * 4)]

    loop = ops.While.of([ops.scalar(0, I32), LIMIT], [], lambda i, j: i < 16, body)
    assert loop_info(loop).scev.exact(loop.body.results[1]) == (0, 4)
