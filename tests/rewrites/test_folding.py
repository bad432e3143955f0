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
    same,
    shaped,
    spread,
    summed,
    turn,
    write,
)
from tensorweld.ir import ops
from tensorweld.ir.types import BF16, F32

FLOATS = data([[4.0, 0.5, 2.25], [0.5, 3.0, -0.0]])
INTEGERS = data([[7, -2, 0], [33, 1, -(2**31)]], np.int32)
POINTS = ops.IndexingDims((1,), (0,), (0,), 1)


def product(x, y):
    return ops.Dot(x, y, ops.DotDims((1,), (1,)), x.dtype)


def scattered(x):
    rows = data([1, 5], np.int32)
    return ops.Scatter(ops.combiner(ops.Add, F32), (x,), rows, (FLOATS,), POINTS)


ON_FLOATS = {
    "abs_const_prop": ops.Abs,
    "add_const_prop": lambda x: x + 1,
    "atan2_const_prop": lambda x: ops.Atan2(x, FLOATS),
    "cbrt_const_prop": ops.Cbrt,
    "ceil_const_prop": ops.Ceil,
    "clamp_const_prop": lambda x: ops.Clamp(same(1, "f32[2,3]"), x, same(3, "f32[2,3]")),
    "compare_const_prop": lambda x: x < 1,
    "complex_const_prop": lambda x: ops.Complex(FLOATS, x),
    "cos_const_prop": ops.Cos,
    "div_const_prop": lambda x: 1 / x,
    "exp_const_prop": ops.Exp,
    "exp2_const_prop": ops.Exp2,
    "expm1_const_prop": ops.Expm1,
    "floor_const_prop": ops.Floor,
    "fma_const_prop": lambda x: ops.Fma(FLOATS, FLOATS, x),
    "gather_const_prop": lambda x: ops.Gather(x, data([1, -4, 9], np.int32), POINTS, (1, 3)),
    "imag_const_prop": ops.Imag,
    "is_finite_const_prop": ops.IsFinite,
    "lgamma_const_prop": ops.Lgamma,
    "log_const_prop": ops.Log,
    "log2_const_prop": ops.Log2,
    "log_plus_one_const_prop": ops.Log1p,
    "logistic_const_prop": ops.Logistic,
    "max_const_prop": lambda x: ops.Max(x, same(0, "f32[2,3]")),
    "min_const_prop": lambda x: ops.Min(x, same(0, "f32[2,3]")),
    "mul_const_prop": lambda x: x * 3,
    "neg_const_prop": ops.Neg,
    "pow_const_prop": lambda x: ops.Pow(FLOATS, x),
    "real_const_prop": ops.Real,
    "round_const_prop": ops.RoundAway,
    "round_nearest_even_const_prop": ops.RoundEven,
    "rsqrt_const_prop": ops.Rsqrt,
    "select_const_prop": lambda x: ops.where(data([[1, 0, 0], [0, 1, 1]], bool), x, 9),
    "sign_const_prop": ops.Sign,
    "sin_const_prop": ops.Sin,
    "special_function_const_prop": ops.Erf,
    "sqrt_const_prop": ops.Sqrt,
    "sub_const_prop": lambda x: 1 - x,
    "tan_const_prop": ops.Tan,
    "tanh_const_prop": ops.Tanh,
    "convert_simplify": lambda x: ops.Convert(x, BF16),
    "broadcast_in_dim_simplify": lambda x: spread(x, [3, 4, 2], 2, 0),
    "transpose_simplify": lambda x: turn(x, 1, 0),
    "reshape_const_prop": lambda x: shaped(x, 3, 2),
    "reverse_const_prop": lambda x: flip(x, 1),
    "slice_simplify": lambda x: cut(x, at[:, ::2]),
    "dynamic_slice_simplify": lambda x: read(x, [-1, 7], [1, 2]),
    "dynamic_update_slice_const_prop": lambda x: write(x, same(8, "f32[1,2]"), 5, 5),
    "concat_const_prop": lambda x: join(1, FLOATS, x),
    "pad_const_prop": lambda x: pad(x, [1, -1], [0, 2], [1, 0], fill=6),
    "scatter_const_fold": scattered,
    "window_const_prop": lambda x: pooled(x, ops.WindowAxis(1), ops.WindowAxis(2)),
    "sort_const_prop": lambda x: ordered(x, 1),
    "linear_algebra_const_prop": lambda x: ops.Fft(x, "RFFT", (3,)),
}
ON_INTEGERS = {
    "and_const_prop": lambda x: x & 6,
    "or_const_prop": lambda x: x | 6,
    "xor_const_prop": lambda x: x ^ 6,
    "not_const_prop": ops.Not,
    "rem_const_prop": lambda x: ops.Rem(same(9, "i32[2,3]"), x),
    "shift_const_prop": lambda x: INTEGERS << x,
    "bit_count_const_prop": ops.Popcount,
    "reduce_const_prop": lambda x: summed(x, 0),
    "contraction_const_prop": lambda x: product(INTEGERS, x),
}
FOLDS = [(name, make, FLOATS) for name, make in ON_FLOATS.items()] + [
    (name, make, INTEGERS) for name, make in ON_INTEGERS.items()
]


@pytest.mark.parametrize(("name", "make", "operand"), FOLDS, ids=by_rule(FOLDS))
def test_an_op_folds_only_when_every_operand_is_known(name, make, operand):
    (result,) = assert_rewrites(name, make(operand), numerics="default")
    assert isinstance(result, ops.Constant | ops.Splat)
    assert_unchanged(name, make(arg(repr(operand.type))), numerics="default")


def test_folding_rounds_in_the_op_s_own_precision():
    assert_rewrites("add_const_prop", same(256, "bf16[]") + 1, to=same(256, "bf16[]"))


def test_splats_fold_at_any_size():
    assert_rewrites("mul_const_prop", same(2, "f32[300,300]") * 3, to=same(6, "f32[300,300]"))
    before = pad(same(7, "f32[5000]"), [1], [2], fill=7)
    assert_rewrites("pad_const_prop", before, to=same(7, "f32[5003]"))


def test_a_read_of_a_splat_is_known_wherever_it_starts():
    before = read(same(3, "f32[4,5]"), [arg("i32"), 0], [2, 5])
    assert_rewrites("dynamic_slice_simplify", before, to=same(3, "f32[2,5]"))


def test_zeros_of_different_signs_are_different_splats():
    before = join(0, same(0.0, "f32[2000]"), same(-0.0, "f32[2000]"))
    assert_unchanged("concat_const_prop", before)


def test_no_large_constant_is_made():
    assert_unchanged("add_const_prop", iota("i32[1025]", 0) + 1)
    assert_unchanged("add_const_prop", iota("i32[9]", 0) + 1, parameter=8)
    assert_unchanged("broadcast_in_dim_simplify", spread(FLOATS, [2, 3, 500], 0, 1))
    assert_unchanged("broadcast_in_dim_simplify", spread(FLOATS, [2, 3, 2], 0, 1), native=True)


def test_a_large_constant_folds_only_into_one_that_takes_its_place():
    table = data(np.arange(2000))
    assert_rewrites("neg_const_prop", -table, to=data(-np.arange(2000, dtype=np.float32)))
    assert_unchanged("neg_const_prop", [-table, table])
    assert_unchanged("convert_simplify", ops.Convert(data(np.arange(2000), np.int8), F32))


def test_weights_are_not_copied():
    weights = data(np.arange(1 << 16).reshape(256, 256))
    assert_unchanged("transpose_simplify", turn(weights, 1, 0))
    assert_rewrites("slice_simplify", cut(weights, at[1:2, :2]), to=data([[256, 257]]))


def test_strict_numerics_leave_float_sums_in_their_own_order():
    assert_unchanged("reduce_const_prop", summed(FLOATS, 1), numerics="strict")
    assert_unchanged("contraction_const_prop", product(FLOATS, FLOATS), numerics="strict")


x, y, nothing = arg("f32[2,3]"), arg("f32[2,3]"), arg("f32[2,0]")
z, w, start = arg("c64[3]"), arg("c64[3]"), arg("f32")
first = x + y
FIRES = [
    ("iota_simplify", iota("i32[2,2]", 1), data([[0, 1], [0, 1]], np.int32)),
    ("unit_iota", iota("i32[1,4]", 0), same(0, "i32[1,4]")),
    ("zero_extent_tensor_canon", ops.Exp(nothing), same(0, "f32[2,0]")),
    (
        "empty_reduce_op_canon",
        ops.Reduce(ops.combiner(ops.Mul, F32), (nothing,), (start,), (1,)),
        spread(start, [2]),
    ),
    ("empty_contraction", product(nothing, nothing), same(0, "f32[2,2]")),
    ("order_operands", 2 * x, x * 2),
    ("order_operands", ops.Compare(FLOATS, x, "LT"), x > FLOATS),
    ("order_operands", [first, y + x], [first, first]),
]
MISSES = [
    ("iota_simplify", iota("i32[2000]", 0)),
    ("unit_iota", iota("i32[1,4]", 1)),
    ("zero_extent_tensor_canon", summed(nothing, 1)),
    ("empty_reduce_op_canon", summed(x, 1)),
    ("empty_contraction", product(x, y)),
    ("order_operands", 2 - x),
    ("order_operands", [x - y, y - x, y * x]),
    ("order_operands", [ops.Max(z, w), ops.Max(w, z)]),
]


@pytest.mark.parametrize(("name", "before", "after"), FIRES, ids=by_rule(FIRES))
def test_trivial_forms(name, before, after):
    assert_rewrites(name, before, to=after)


@pytest.mark.parametrize(("name", "expression"), MISSES, ids=by_rule(MISSES))
def test_near_misses_stay(name, expression):
    assert_unchanged(name, expression)
