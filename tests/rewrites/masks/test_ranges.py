import numpy as np
import pytest

from support.masks import iota, splat_like
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.types import BOOL, F16, F32, I8, I32, I64

i, x, p = arg("i32[6]"), arg("f32[6]"), arg("i1[6]")
n, row, column = iota("i32[6]"), iota("i32[6,8]"), iota("i32[6,8]", 1)
small = ops.convert(arg("ui8[6]"), I32)
YES, NO = splat_like(p, True), splat_like(p, False)


def clamp(low, value, high):
    return ops.Clamp(splat_like(value, low), value, splat_like(value, high))


def greatest(value, axis, init=-(2**31)):
    return ops.Reduce(ops.combiner(ops.Max, I32), (value,), (ops.scalar(init, I32),), (axis,))


CORNER = ops.Pad(ops.full([4, 3], True, BOOL), ops.scalar(False, BOOL), (0, 0), (2, 5), (0, 0))
COUNTING = ops.constant(np.arange(2000, dtype=np.int32))

REWRITES = [
    ("fold_by_range", n * 3 + 1 < 0, NO),
    ("fold_by_range", small / 256, splat_like(i, 0)),
    ("fold_by_range", ops.Abs(x) < 0, NO),
    ("fold_by_range", ops.IsFinite(ops.convert(i, F32)), YES),
    ("all_finite_is_finite", ops.IsFinite(x), YES),
    ("min_max_by_range", ops.Max(small, splat_like(i, 0)), small),
    ("min_max_by_range", ops.Min(n, n + 1), n),
    ("min_max_by_range", ops.Max(ops.Abs(x), splat_like(x, 0)), ops.Abs(x)),
    ("clamp_by_range", clamp(0, small, 9), ops.Min(small, splat_like(i, 9))),
    ("clamp_by_range", clamp(2, n, 5), ops.Max(n, splat_like(i, 2))),
    ("modulus_by_range", ops.Rem(n, splat_like(n, 6)), n),
    ("modulus_by_range", small & 255, small),
    ("idle_mask", ((n < 3) & p) & (n < 4), (n < 3) & p),
    ("iota_arithmetic", (row + 1) * 2 - row - 1, row + 1),
    ("iota_arithmetic", row * 8 + column, ops.reshape(iota("i32[48]"), [6, 8])),
    ("iota_arithmetic", ops.convert(n, I64), iota("i64[6]")),
    ("iota_arithmetic", ops.convert(n, F32), iota("f32[6]")),
    ("iota_arithmetic", ops.broadcast(ops.constant(np.arange(8, dtype="i4")), [6, 8]), column),
    ("compare_iota_const_simplify", (row < 4) & (column < 3), CORNER),
    ("recognize_from_constant", COUNTING, iota("i32[2000]")),
    ("reduce_min_max_iota_like", greatest(row - column, 1), n),
]
NEAR_MISSES = [
    ("fold_by_range", iota("i8[100]") * 3 < 0),
    ("fold_by_range", ops.Abs(x) >= 0),
    ("fold_by_range", ops.IsFinite(ops.convert(i, F16))),
    ("all_finite_is_finite", ops.IsFinite(splat_like(x, np.inf))),
    ("min_max_by_range", ops.Max(small - 1, splat_like(i, 0))),
    ("min_max_by_range", ops.Max(ops.Sqrt(x), splat_like(x, 0))),
    ("min_max_by_range", ops.Max(splat_like(x, 1), -ops.Abs(x))),
    ("clamp_by_range", clamp(1, n, 4)),
    ("modulus_by_range", ops.Rem(n, splat_like(n, 5))),
    ("modulus_by_range", small & 511 - 2),
    ("idle_mask", ((n < 4) & p) & (n < 3)),
    ("iota_arithmetic", row * column + 1),
    ("iota_arithmetic", ops.convert(iota("i32[300]"), I8)),
    ("iota_arithmetic", ops.convert(iota("i32[3000]"), F16)),
    ("compare_iota_const_simplify", (row < column) & (column < 7)),
    ("recognize_from_constant", ops.constant(np.arange(2000, dtype=np.int32) % 1999)),
    ("reduce_min_max_iota_like", greatest(row * column, 1)),
]


@pytest.mark.parametrize(("rule", "before", "after"), REWRITES)
def test_rewrites(rule, before, after):
    assert_rewrites(rule, before, to=after)


@pytest.mark.parametrize(("rule", "expression"), NEAR_MISSES)
def test_near_misses(rule, expression):
    assert_unchanged(rule, expression)
