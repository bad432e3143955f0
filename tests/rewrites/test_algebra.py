"""Every identity of the tables on special values, and the rules for conversions and parts."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from support.rewriting import arg, assert_rewrites, assert_same_array, assert_unchanged, region_of
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Abs, Complex, Convert, Imag, Max, Min, Pow, Real, Rem, Sign, splat
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BF16, BOOL, C64, C128, F16, F32, F64, I4, I8, I32, I64, U8, U32
from tensorweld.rewrites.algebra.identities import TABLES
from tensorweld.rewrites.rule import registered_rules

registered_rules()
IDENTITIES = {f"{name}-{at}": row for name, rows in TABLES.items() for at, row in enumerate(rows)}
TYPES = (BOOL, I4, I8, U8, F16, F32, C64)


@functools.cache
def special_values(dtype):
    if dtype.is_complex:
        parts = [0.0, -0.0, 1.5, np.inf, np.nan]
        return np.array([complex(a, b) for a in parts for b in parts], dtype.numpy)
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        sizes = [0.0, info.smallest_subnormal, 0.1, 1.0, 3.0, info.max, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan], dtype.numpy)
    low, high = dtype.limits
    near = {low, low + 1, -3, -1, 0, 1, 2, 3, 7, high - 1, high}
    return np.array(sorted(n for n in near if low <= n <= high), dtype.numpy)


def choices_for(name, dtype, count):
    """Constants, or else any value and values of which more is known."""
    shape = f"[{count}]"
    x = arg(f"{dtype}{shape}")
    if name.startswith("c"):
        numbers = [0, 1, 2, 5, 9, -1] if not dtype.is_float else [-0.0, 2, -0.25, 3, 6e4, np.inf]
        return [splat(number, x.type) for number in numbers]
    if not dtype.is_float and not dtype.is_integer:
        return [x]
    small = Convert(arg(f"i1{shape}"), dtype)
    return [x, Abs(x), small, small + 1]


def compare_on_special_values(before, after, numerics):
    region = region_of([before, after])
    values = [special_values(param.dtype) for param in region.params]
    if numerics is Numerics.FAST:
        values = [np.array([0.75, 1.5, 2.5]).astype(each.dtype) for each in values]
    grid = [np.resize(axis, before.shape) for axis in np.meshgrid(*values)]
    wanted, got = region.evaluate(*grid)
    if numerics is Numerics.FAST:
        usual = np.isfinite(wanted) & np.isfinite(got)
        np.testing.assert_allclose(got[usual], wanted[usual], rtol=1e-4, atol=1e-4)
    else:
        assert_same_array(got, wanted)


@pytest.mark.parametrize("name", IDENTITIES)
def test_an_identity_holds_wherever_it_applies(name):
    """Bit for bit, unless it waits for fast numerics. It must apply to some of these operands."""
    identity, applied = IDENTITIES[name], 0
    unknowns = sum(not variable.startswith("c") for variable in identity.variables)
    for dtype in filter(identity.covers, TYPES):
        count = len(special_values(dtype)) ** unknowns
        choices = [choices_for(variable, dtype, count) for variable in identity.variables]
        combinations = list(itertools.product(*choices))
        for values in combinations[:: len(combinations) // 24 * 2 + 1]:
            before = identity.before(*values)
            for numerics in (Numerics.STRICT, Numerics.FAST)[: 1 + (dtype in (F32, C64))]:
                if after := identity.apply(before, numerics):
                    compare_on_special_values(before, after, numerics)
                    applied += 1
                    break
    assert applied


x, y, z = (arg("f32[2,3]") for _ in range(3))
i, j, k = (arg("i32[2,3]") for _ in range(3))
p, q = arg("i1[2,3]"), arg("i1[2,3]")
u, v = arg("c64[2,3]"), arg("c64[2,3]")
half, byte, double = arg("f16[2,3]"), arg("i8[2,3]"), arg("f64[2,3]")
bounded = Convert(byte, F32)


def like(number, value=x):
    return splat(number, value.type)


def conj(w):
    return Complex(Real(w), -Imag(w))


def whole_conj(w):
    """As a graph on its way to text holds it."""
    body = Region.of(scalar_parameters([w.dtype]), conj if w.dtype.is_complex else Real)
    return ops.Composite("chlo.conj", (w,), body)


def via(value, *dtypes):
    return functools.reduce(Convert, dtypes, value)


# For each rule: what it rewrites, to what, and a near miss.
EXACT = [
    ("add_simplify", 0 + bounded, bounded, x + 0),
    ("sub_simplify", x - 0, x, 0 - x),
    ("mul_simplify", -1 * x, -x, u * 1),
    ("div_simplify", x / 4, x * 0.25, x / 3),
    ("div_simplify", i / -1, -i, x / 2.0**127),
    ("rem_simplify", Rem(i, i), like(0, i), Rem(x, x)),
    ("fma_simplify", ops.Fma(x, y, like(-0.0)), x * y, ops.Fma(x, y, like(0))),
    ("no_nan_self_sub_simplify", bounded - bounded, like(0), x - x),
    ("no_nan_mul_simplify", i * 0, like(0, i), bounded * 0),
    ("no_nan_div_simplify", (bounded + 200) / (bounded + 200), like(1), i / i),
    ("no_nan_add_sub_simplify", (j + i) - j, i, (x + y) - y),
    ("involution_neg_simplify", ops.Neg(-u), u, -Abs(x)),
    ("replace_neg_add_with_subtract", -y + x, x - y, x + Abs(y)),
    ("replace_subtract_neg_with_add", x - -y, x + y, -x - y),
    ("negate_subtract", -(i - j), j - i, -(x - y)),
    ("multiply_negated_operands_simplify", -x * -y, x * y, -x * y),
    ("divide_negated_operands_simplify", -x / -y, x / y, -i / -j),
    ("neg_mul_const_simplify", -(x * 3), x * -3, -(x * y)),
    ("neg_div_const_simplify", -(3 / x), -3 / x, -(i / 3)),
    ("abs_positive_simplify", Abs(ops.Exp(x)), ops.Exp(x), Abs(Abs(i) + 0)),
    ("square_abs_simplify", Abs(x) * Abs(x), x * x, Abs(u) * Abs(u)),
    ("sign_abs_simplify", Abs(x) * Sign(x), x, Abs(x) * Sign(y)),
    ("max_simplify", Max(x, like(-np.inf)), x, Max(Min(x, y), x)),
    ("min_simplify", Min(y, Min(x, y)), Min(x, y), Min(x, like(-np.inf))),
    ("max_to_abs", Max(-x, x), Abs(x), Max(x, -y)),
    ("min_max_to_clamp", Min(Max(x, like(0)), like(6)), None, Max(Min(x, like(0)), like(6))),
    ("associative_binary_op_reordering", (i + 2) + (3 + j), (i + j) + 5, (x + 1e8) + -1e8),
    ("associative_binary_op_reordering", x * 2 * 3, x * 6, x * 3 * 2),
    ("binop_const_simplify", i / 2 / 3, i / 6, i / 2**16 / 2**16),
    ("binop_const_simplify", 5 - (i + 2), 3 - i, i * 2 / 2),
    ("associative_common_mul_op_reordering", j * i + i * k, i * (j + k), x * y + x * z),
    ("and_simplify", (i | j) & i, i, (i | j) & k),
    ("or_simplify", p | ~p, like(1, p), p | ~q),
    ("xor_simplify", p ^ 1, ~p, i ^ 1),
    ("involution_not_simplify", ops.Not(~i), i, ~-i),
    ("de_morgan", ~p & ~q, ~(p | q), [~p & ~q, ~p, ~q]),
    ("boolean_arithmetic", Min(p, q) + q, (p & q) | q, i + j),
    ("shift_left_simplify", i << 3 << 4, i << 7, i << 3 << -3),
    ("shift_right_logical_simplify", ops.ShiftRightLogical(i, like(32, i)), like(0, i), i >> 0),
    ("shift_right_arithmetic_simplify", i >> 0, i, i >> 32),
    ("pow_simplify", Pow(x, like(2)), x * x, Pow(x, like(0.5))),
    ("even_function", ops.Cos(-x), ops.Cos(x), ops.Sin(-x)),
    ("round_whole_number", ops.Floor(ops.Ceil(x)), ops.Ceil(x), ops.Floor(Convert(half, F32))),
    ("convert_op_canon", Convert(x, F32), x, Convert(i, U32)),
    ("convert_convert_float", via(half, F64, F16), half, via(x, BF16, F32)),
    ("convert_convert_float", via(byte, F32, I64), via(byte, I64), via(i, F64, I8)),
    ("convert_convert_float", via(u, C128, C64), u, via(u, F32, C64)),
    ("convert_convert_float", via(x, C64, F64), via(x, F64), via(i, F32, I32)),
    ("convert_convert_int", via(i, U32, I8), via(i, I8), via(i, U32, I64)),
    ("convert_convert_int", via(p, I32, BOOL), p, via(i, I8, BOOL)),
    ("bitcast_bitcast", ops.Repack(ops.Repack(x, U8), I32), ops.Bitcast(x, I32), ops.Repack(x, U8)),
    (
        "convert_binop_convert",
        via(via(half, F32) * 3, F16),
        half * 3,
        via(via(half, F32) * 0.1, F16),
    ),
    (
        "convert_binop_convert",
        via(via(i, I64) + via(j, I64), I32),
        i + j,
        via(via(i, I64) / 3, I32),
    ),
    (
        "convert_reduce_convert",
        via(ops.reduce(ops.Add, via(i, I64), [0]), I32),
        ops.reduce(ops.Add, i, [0]),
        via(ops.reduce(ops.Max, via(i, I64), [0]), I8),
    ),
    ("noop_reduce_precision", ops.ReducePrecision(x, 8, 23), x, ops.ReducePrecision(x, 8, 7)),
    ("real_op_canon", Real(conj(u)), Real(u), Real(Convert(u, C128))),
    ("real_op_canon", Real(whole_conj(u)), Real(u), Imag(whole_conj(u))),
    ("conj_complex_simplify", whole_conj(whole_conj(u)), u, whole_conj(-u)),
    ("conj_complex_simplify", whole_conj(x), x, whole_conj(Convert(x, C64))),
    ("conj_complex_simplify", whole_conj(Complex(x, -y)), Complex(x, y), whole_conj(Complex(x, y))),
    ("conj_complex_simplify", -Imag(whole_conj(u)), Imag(u), -Real(whole_conj(u))),
    ("imag_op_canon", Imag(Convert(double, C64)), like(0), Imag(u)),
    ("complex_of_parts", Complex(Real(u), Imag(u)), u, Complex(Real(u), Imag(v))),
    ("complex_of_parts", Complex(x, like(0)), Convert(x, C64), Complex(x, like(-0.0))),
    ("part_of_sum", Real(Complex(x, y) - Complex(z, x)), x - z, Real(u + v)),
    ("sum_by_parts", -Complex(x, -y), Complex(-x, y), Complex(x, y) + u),
    ("unread_part", Abs(conj(u)), Abs(u), Abs(Complex(Real(u), -Imag(v)))),
    ("unread_part", Convert(Complex(x, y), F64), Convert(x, F64), Convert(Complex(x, y), BOOL)),
]
FAST = [
    ("add_simplify", x + 0, x, x + 1),
    ("convert_convert_float", via(x, F16, F32), x, via(x, I32, F32)),
    ("divide_divide_simplify", x / y / z, x / (y * z), i / j / k),
    ("power_multiply_to_power", ops.Exp(x) * ops.Exp(y), ops.Exp(x + y), Pow(x, y) * Pow(z, y)),
    ("divide_sqrt_to_multiply_rsqrt", x / ops.Sqrt(y), x * ops.Rsqrt(y), ops.Sqrt(y) / x),
    ("sqrt_square", ops.Sqrt(x * x), Abs(x), ops.Sqrt(x * y)),
    ("log_simplify", ops.Log(ops.Exp(x)), x, ops.Log(Pow(x, like(2)))),
    ("exponential_minus_one_fuse", ops.Exp(x) - 1, ops.Expm1(x), ops.Exp(x) - 2),
]


@pytest.mark.parametrize(("name", "before", "after", "near_miss"), EXACT)
def test_exact_rule(name, before, after, near_miss):
    assert_rewrites(name, before, after, numerics="strict")
    assert_unchanged(name, near_miss, numerics="default")


@pytest.mark.parametrize(("name", "before", "after", "near_miss"), FAST)
def test_rule_that_waits_for_fast_numerics(name, before, after, near_miss):
    assert_rewrites(name, before, after, numerics="fast")
    assert_unchanged(name, before, numerics="default")
    assert_unchanged(name, near_miss, numerics="fast")


def test_a_product_keeps_the_conversion_that_stops_native_code_contracting_it():
    product = via(via(x, F64) * via(y, F64), F32)
    assert_rewrites("convert_binop_convert", product, x * y)
    assert_unchanged("convert_binop_convert", product, native=True)


def test_floats_without_zero_or_infinity_are_left_alone():
    assert_unchanged("sub_simplify", arg("f8E8M0FNU[2]") - 0)
