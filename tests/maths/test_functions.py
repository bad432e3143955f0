"""The elementary and special functions: error bounds, special values and exact cases."""

import numpy as np
import pytest

from support.accuracy import (
    PRECISE,
    arguments,
    assert_identical,
    edge_values,
    expanded,
    interpreted,
    pairs,
    ulp_errors,
)
from tensorweld import maths
from tensorweld.ir import ops
from tensorweld.ir.types import F32, F64

each_function = pytest.mark.parametrize("op", PRECISE, ids=lambda op: op.__name__)
each_float = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def test_every_function_is_measured():
    assert set(ops.Function.__subclasses__()) == {*PRECISE, ops.Sqrt}


@each_function
@each_float
def test_within_four_ulp(op, dtype):
    xs = arguments(op, dtype, 50_000 if dtype is F32 else 3_000)
    errors = ulp_errors(op, expanded(op, *xs), *xs)
    assert errors.max() <= 4, [x[errors.argmax()] for x in xs]


@each_function
@each_float
def test_special_values(op, dtype):
    xs = pairs(edge_values(dtype)) if issubclass(op, ops.Binary) else [edge_values(dtype)]
    actual, expected = expanded(op, *xs), interpreted(op, *xs)
    special = ~np.isfinite(expected) | (expected == 0)
    assert_identical(actual[special], expected[special])
    assert ulp_errors(op, actual, *xs).max() <= 4


@each_float
@pytest.mark.parametrize(
    ("op", "xs", "expected"),
    [
        (ops.Exp, [0], [1]),
        (ops.Cos, [0, 1e-9], [1, 1]),
        (ops.Tanh, [30, -np.inf], [1, -1]),
        (ops.Erf, [7, -np.inf], [1, -1]),
        (ops.Logistic, [0, 40, np.inf], [0.5, 1, 1]),
        (ops.Exp2, np.arange(-149, 128), 2.0 ** np.arange(-149, 128)),
        (ops.Log2, 2.0 ** np.arange(-149, 128), np.arange(-149, 128)),
        (ops.Cbrt, np.arange(-250, 250) ** 3, np.arange(-250, 250)),
    ],
)
def test_results_that_users_expect_to_be_exact(op, xs, expected, dtype):
    assert_identical(expanded(op, np.array(xs, dtype.numpy)), np.array(expected, dtype.numpy))


@each_float
def test_powers_that_a_float_holds_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) < limit]
    x, y, expected = np.array(cases, dtype.numpy).T
    assert_identical(expanded(ops.Pow, x, y), expected)
    assert_identical(expanded(ops.Pow, x * x, np.full_like(x, 0.5)), np.abs(x))


@each_float
@pytest.mark.parametrize("exponent", np.arange(-8, 10) / 2)
def test_constant_exponents(exponent, dtype):
    x = np.concatenate([*arguments(ops.Cbrt, dtype, 300), edge_values(dtype)])
    y = np.full_like(x, exponent)
    actual = expanded(lambda x: ops.Pow(x, ops.scalar(exponent, dtype)), x)
    assert ulp_errors(ops.Pow, actual, x, y).max() <= 3
    special = ~np.isfinite(x) | (x == 0)
    assert_identical(actual[special], interpreted(ops.Pow, x, y)[special])


@each_float
@pytest.mark.parametrize("exponent", [-1.67, -0.2, 1e-3, 1 / 3, 1.4, 1.67])
def test_moderate_constant_exponents_cost_half_as_much(exponent, dtype):
    x = np.concatenate([*arguments(ops.Cbrt, dtype, 300), edge_values(dtype)])
    y, constant = np.full_like(x, exponent), ops.scalar(exponent, dtype)
    actual = expanded(lambda x: ops.Pow(x, constant), x)
    assert ulp_errors(ops.Pow, actual, x, y).max() <= 4
    special = ~np.isfinite(x) | (x <= 0) | (x == 1)
    assert_identical(actual[special], interpreted(ops.Pow, x, y)[special])
    assert maths.cost(ops.Pow(-constant, constant)) < 0.55 * maths.cost(
        ops.Pow(constant, -constant)
    )


@each_float
@pytest.mark.parametrize("op", [ops.Sin, ops.Cos, ops.Tanh, ops.Erf, ops.Logistic])
def test_bounded_functions_stay_within_one(op, dtype):
    (x,) = arguments(op, dtype, 20_000, seed=1)
    assert np.nanmax(np.abs(expanded(op, x))) == 1


@pytest.mark.parametrize("op", [ops.Sin, ops.Cos, ops.Tan])
def test_arguments_nearest_to_multiples_of_a_quarter_turn(op):
    doubles = np.array([6381956970095103 * 2.0**797, 6411027962775774 * 2.0**-47, -1e22])
    singles = np.array([16367173 * 2.0**72, 252.89821, -5.2516434e10], np.float32)
    for x in (doubles, singles):
        assert ulp_errors(op, expanded(op, x), x).max() <= 4


@pytest.mark.parametrize(
    ("op", "zero"),
    [(ops.Lgamma, -2.4570247), (ops.Lgamma, -3.9552942), (ops.Digamma, -1.5734985)],
)
def test_singles_near_the_negative_zeros_of_the_gamma_functions(op, zero):
    x = (np.float32(zero).view(np.int32) + np.arange(-20, 20, dtype=np.int32)).view(np.float32)
    assert ulp_errors(op, expanded(op, x), x).max() <= 4


@pytest.mark.parametrize(
    ("op", "zero"), [(ops.Lgamma, 1), (ops.Lgamma, 2), (ops.Digamma, 1.4616321449683622)]
)
def test_doubles_near_the_positive_zeros_of_the_gamma_functions(op, zero):
    x = (np.float64(zero).view(np.int64) + np.arange(-20, 20)).view(np.float64)
    assert ulp_errors(op, expanded(op, x), x).max() <= 4
