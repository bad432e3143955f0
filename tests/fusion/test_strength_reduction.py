"""Whole powers, divisions by constants, and products of boolean matrices."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

from support.accuracy import (
    arguments,
    assert_identical,
    compiled,
    edge_values,
    interpreted,
    random_bits,
    ulp_errors,
)
from support.native import check, graph_of, normal
from tensorweld.fusion.strength_reduction import reduce_strength
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F16, F32, F64
from tensorweld.maths import exact
from tensorweld.maths.powers import WholePower
from tensorweld.rewrites import optimize_graph


def kinds_after(function, *arrays, may_divide_by_fma=True):
    graph = optimize_graph(graph_of(function, *arrays), Numerics.DEFAULT)
    return {type(x) for x in reduce_strength(graph.main, may_divide_by_fma).nodes}


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("exponents", [range(6), range(-63, 64, 7), [12], [-7]], ids=str)
def test_whole_powers_are_as_accurate_as_any(dtype, exponents):
    moderate = np.random.default_rng(0).uniform(-3, 3, 100).astype(dtype.numpy)
    x = np.concatenate([*arguments(ops.Cbrt, dtype, 100), edge_values(dtype), moderate])
    x, y = (grid.ravel() for grid in np.meshgrid(x, np.array(exponents, dtype.numpy)))
    (actual,) = compiled(lambda x: ops.Pow(x, ops.constant(y)), x)(x)
    expected = interpreted(ops.Pow, x, y)
    special = ~np.isfinite(expected) | (expected == 0)
    assert_identical(actual[special], expected[special])
    assert ulp_errors(ops.Pow, actual, x, y).max() <= 1.5


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_whole_powers_that_a_float_holds_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    cases = [(x, y, x**y) for x in range(-99, 99) for y in range(54) if abs(x**y) < limit]
    x, y, expected = np.array(cases, dtype.numpy).T.copy()
    assert_identical(compiled(lambda x: ops.Pow(x, ops.constant(y)), x)(x)[0], expected)


@pytest.mark.parametrize(
    ("function", "is_whole"),
    [
        (lambda x: jnp.vander(x, 7), True),
        (lambda x: x**-6.0, True),
        (lambda x: x ** jnp.arange(len(x)), True),
        (lambda x: x ** (jnp.arange(len(x)) / 2), False),
        (lambda x: x ** (jnp.arange(len(x)) * 9), False),
        (lambda x: x ** jnp.clip(x, 0, 9), False),
    ],
)
def test_only_small_whole_exponents_take_squares(function, is_whole):
    assert (WholePower in kinds_after(function, normal(20))) is is_whole


DIVISORS = [3, -6, 0.1, np.pi, 1e-7, 72, 0.25, *np.random.default_rng(0).uniform(1, 2, 40)]


def test_division_by_a_constant_stays_correctly_rounded():
    hardest = (exact._near_midpoints(int(np.frexp(abs(y))[0] * 2**53)) for y in DIVISORS)
    x = np.concatenate([random_bits(np.random.default_rng(0), F64, 2000), *map(list, hardest)])
    x = np.concatenate([x[~(np.abs(x) < 2.0**-800)], [0, -0.0, np.inf, -np.inf, np.nan]])
    function = compiled(lambda x: [x / y for y in DIVISORS], x, numerics=Numerics.DEFAULT)
    for actual, y in zip(function(x), DIVISORS):
        with np.errstate(all="ignore"):
            assert_identical(actual, x / y)


def test_the_quotients_that_are_tried_lie_next_to_midpoints():
    y = int(np.frexp(np.pi)[0] * 2**53) + 1
    distances = [abs(Fraction(x, y) * 2**54 % 1 - Fraction(1, 2)) for x in exact._near_midpoints(y)]
    assert distances and min(distances) > 0.5 - 2.0**-45


def test_a_divisor_that_would_misround_some_quotient_is_kept():
    divisors = np.random.default_rng(1).uniform(1, 2, 300).tolist()
    kept = [y for y in divisors if not exact.exact_reciprocal(y)]
    assert 0 < len(kept) < 60
    x = normal(8, dtype=np.float64)
    assert ops.Div in kinds_after(lambda x: x / kept[0], x)
    assert ops.Div not in kinds_after(lambda x: x / 6, x)
    assert ops.Div in kinds_after(lambda x: x / 6, x, may_divide_by_fma=False)
    assert ops.Div in kinds_after(lambda x: x / 6, normal(8))


def test_boolean_matrices_are_multiplied_by_counting():
    a, b = normal(40, 300) > 1.6, normal(300, 50) > 1.6
    assert ops.Convert in kinds_after(jnp.matmul, a, b)
    check(lambda a, b: (a @ b, a @ ~b, ~a @ ~b, a @ b[:, 0]), a, b)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_repeated_base_has_one_logarithm_and_the_same_bits(dtype):
    x = np.concatenate([edge_values(dtype), normal(30, dtype=dtype.numpy)])
    y = np.tile(x, (len(x), 1))
    assert ops.Pow not in kinds_after(lambda x, y: x[:, None] ** y, x, y)
    (shared,) = compiled(lambda x, y: ops.Pow(ops.broadcast(x, y.shape, [0]), y), x, y)(x, y)
    bases = y.T.copy()
    assert_identical(shared, compiled(ops.Pow, bases, y)(bases, y)[0])
