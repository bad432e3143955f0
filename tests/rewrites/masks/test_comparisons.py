import pytest

from support.masks import splat_like
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.ops import Compare, convert
from tensorweld.ir.types import F32, F64, I8, I32, I64, U32

i, j, k = (arg("i32[40]") for _ in range(3))
x, y, p = arg("f32[40]"), arg("f32[40]"), arg("i1[40]")
small = convert(arg("i8[40]"), I32)
YES, NO = splat_like(p, True), splat_like(p, False)
REMAINDER = ops.Rem(i, splat_like(i, 4))

REWRITES = [
    ("compare_self", i >= i, YES),
    ("compare_self", x < x, NO),
    ("compare_self", Compare(x, x, "EQ", total_order=True), YES),
    ("no_nan_compare_simplify", x.eq(x), YES),
    ("no_nan_compare_simplify", ops.Abs(x) >= 0, YES),
    ("not_compare", ~(i < j), i >= j),
    ("not_compare", ~x.eq(y), x.ne(y)),
    ("compare_bool_const", p.ne(False), p),
    ("compare_bool_const", p < True, ~p),
    ("compare_bool_const", convert(p, F32) > 0.5, p),
    ("compare_bool_const", ops.where(p, splat_like(i, 3), 7).eq(7), ~p),
    ("compare_convert", convert(i, I64) < convert(j, I64), i < j),
    ("compare_convert", convert(x, F64) > 0.5, x > 0.5),
    ("compare_abs", ops.Abs(x) <= 0, x.eq(0)),
    ("compare_abs", ops.Abs(i).ne(0), i.ne(0)),
    ("compare_negate_const_simplify", -x < 2, x > -2),
    ("compare_negate_const_simplify", -small >= 5, small <= -5),
    ("compare_negate_const_simplify", (-i).eq(-j), i.eq(j)),
    ("compare_cleanup", (i + 3).eq(1), i.eq(-2)),
    ("compare_cleanup", small + 3 < 1, small < -2),
    ("compare_cleanup", 5 - small < 1, small > 4),
    ("compare_cleanup", small * 4 < 6, small < 2),
    ("compare_cleanup", small * -4 < 6, small > -2),
    ("compare_cleanup", (i - j).ne(0), i.ne(j)),
    ("merge_comparisons", (x < y) | y.eq(x), x <= y),
    ("merge_comparisons", (i < j) | (j <= i), YES),
    ("merge_comparisons", (i < 7) & (i <= 3), i <= 3),
    ("merge_comparisons", (i > 2) & (i < 4), i.eq(3)),
    ("merge_comparisons", (i < 7) & p & (i < 3), (i < 3) & p),
    ("reshuffle_ands_compares", (i < j) & (i < k), i < ops.Min(j, k)),
    ("reshuffle_ands_compares", (i < k) | (j < k), ops.Min(i, j) < k),
    ("floor_divide_sign_test", ops.Sign(i).ne(1) & REMAINDER.ne(0), REMAINDER < 0),
]
NEAR_MISSES = [
    ("compare_self", x.eq(x)),
    ("no_nan_compare_simplify", ops.Abs(x) > 0),
    ("not_compare", ~(x < y)),
    ("compare_bool_const", ops.where(p, i, 7).eq(7)),
    ("compare_convert", convert(i, I8) < convert(j, I8)),
    ("compare_convert", convert(i, U32) < convert(j, U32)),
    ("compare_convert", convert(i, F32).eq(convert(j, F32))),
    ("compare_convert", convert(x, F64) > 0.1),
    ("compare_negate_const_simplify", -i >= 5),
    ("compare_abs", ops.Abs(x) > 0),
    ("compare_abs", ops.Abs(i) <= 0),
    ("compare_abs", ops.Abs(x).eq(1)),
    ("compare_abs", Compare(ops.Abs(x), splat_like(x, 0), "EQ", total_order=True)),
    ("compare_cleanup", i + 3 < 1),
    ("compare_cleanup", (i * 2).eq(4)),
    ("compare_cleanup", x + 3 < 1),
    ("merge_comparisons", (x < y) | (x >= y)),
    ("merge_comparisons", (x < y) | (x > y)),
    ("merge_comparisons", (i > 2) & (i < 5)),
    ("merge_comparisons", ((i < 7) | p) & (i < 3)),
    ("reshuffle_ands_compares", (i < j) & (i > k)),
    ("reshuffle_ands_compares", (x < y) | (x < -y)),
    ("floor_divide_sign_test", ops.Sign(j).ne(1) & REMAINDER.ne(0)),
]


@pytest.mark.parametrize(("rule", "before", "after"), REWRITES)
def test_rewrites(rule, before, after):
    assert_rewrites(rule, before, to=after)


@pytest.mark.parametrize(("rule", "expression"), NEAR_MISSES)
def test_near_misses(rule, expression):
    assert_unchanged(rule, expression)


def sort_key(x):
    return ops.where(x.ne(x), float("nan"), ops.where(x.eq(0), 0, x))


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE"])
def test_canonical_floats_need_no_total_order(direction):
    assert_rewrites("compare_sort_keys", Compare(sort_key(x), sort_key(y), direction, True))
    assert_unchanged("compare_sort_keys", Compare(sort_key(x), y, direction, True))
