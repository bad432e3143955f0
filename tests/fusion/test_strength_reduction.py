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
from tensorweld.maths.floats import split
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


@pytest.mark.parametrize(
    ("dtype", "least"), [(F32, 2.0**-75), (F64, 2.0**-900)], ids=["f32", "f64"]
)
def test_division_by_a_constant_stays_correctly_rounded(dtype, least):
    divisors = np.array(DIVISORS, dtype.numpy)
    hardest = [x for y in divisors.tolist() for x in exact.near_midpoints(y, dtype)]
    extra = np.array([*hardest, 0, -0.0, np.inf, -np.inf, np.nan], dtype.numpy)
    x = np.concatenate([random_bits(np.random.default_rng(0), dtype, 4000), extra])
    x = x[(x == 0) | ~(np.abs(x) < np.finfo(x.dtype).tiny)]
    function = compiled(lambda x: [x / y for y in divisors.tolist()], x, numerics=Numerics.DEFAULT)
    for actual, y in zip(function(x), divisors):
        with np.errstate(all="ignore"):
            expected = x / y
        is_small = (np.abs(expected) < least) & (x != 0)
        assert_identical(actual[~is_small], expected[~is_small])
        kept = is_small & (np.abs(expected) > 2 * np.finfo(x.dtype).tiny)
        assert (
            np.abs(actual[kept] - expected[kept]) <= 3 * np.spacing(np.abs(expected[kept]))
        ).all()


def test_a_reciprocal_is_refused_exactly_if_it_would_misround_some_single():
    """Every significand is tried, where the compiler tries only those that it derives."""
    x = np.arange(2**23, 2**24, dtype=np.float32)
    divisors = np.random.default_rng(1).uniform(1, 2, 400).astype(np.float32).tolist()
    refused = [y for y in divisors if not exact.exact_reciprocal(y, F32)]
    assert 0 < len(refused) < 80

    def misrounds(x, y, high, low):
        y, high, low = (ops.broadcast(each, x.shape) for each in (y, high, low))
        return ops.reduce(ops.Or, ops.Fma(x, high, x * low).ne(x / y), [0])

    function = compiled(misrounds, x, *[np.array(1, np.float32)] * 3)
    for y in divisors:
        scalars = (np.array(each, np.float32) for each in (y, *split(1 / Fraction(y), F32)))
        assert function(x, *scalars)[0] == (y in refused)
    assert ops.Div in kinds_after(lambda x: x / refused[0], normal(8))


def test_subnormals_that_are_kept_are_divided():
    assert ops.Div not in kinds_after(lambda x: x / 6, normal(8))
    assert ops.Div in kinds_after(lambda x: x / 6, normal(8), may_divide_by_fma=False)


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
