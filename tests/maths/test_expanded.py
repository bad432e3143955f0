import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, lax

import tensorweld as tw


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 4), (np.float16, 1)])
def test_functions_that_expand_are_rounded_once_up_to_overflow(dtype, ulps):
    edge = np.log(float(np.finfo(dtype).max)) + 0.75
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-30]
    x = np.concatenate([np.linspace(-edge, edge, 4001), np.linspace(-1, 1, 999), special])
    x, names = x.astype(dtype), ("sinh", "cosh", "arcsin", "arccos")
    for name, got in zip(names, tw.jit(lambda x: [getattr(jnp, f)(x) for f in names])(x)):
        with np.errstate(all="ignore"):
            wanted = getattr(np, name)(x.astype(float)).astype(dtype)
        finite, got = np.isfinite(wanted), np.asarray(got)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        np.testing.assert_array_max_ulp(got[finite], wanted[finite], ulps)
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(wanted[finite]))


def test_atan_has_the_bits_of_atan2():
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-30, 1e30]
    y = np.concatenate([np.random.default_rng(0).standard_cauchy(999), special]).astype("f")
    short, general = tw.jit(lambda y, x: (jnp.arctan(y), jnp.arctan2(y, x)))(y, np.ones_like(y))
    np.testing.assert_array_equal(short, general)
    assert np.signbit(short[1000])


def test_vector_division_at_its_edges_and_under_combined_masks():
    edges = [0, 1, -1, 7, -7, 2**31 - 1, -(2**31)]
    x, y = (np.tile(z.ravel(), 9).astype(np.int32) for z in np.meshgrid(edges, edges))
    quotient, rest, floored = tw.jit(lambda x, y: (lax.div(x, y), lax.rem(x, y), x // y))(x, y)
    wanted = [int(a / b) if b else -1 for a, b in zip(x.tolist(), y.tolist())]
    np.testing.assert_array_equal(quotient, np.array(wanted).astype(np.int32))
    np.testing.assert_array_equal(rest, x - np.array(wanted).astype(np.int32) * y)
    exact = x[y != 0].astype(np.int64) // y[y != 0]
    np.testing.assert_array_equal(np.asarray(floored)[y != 0], exact.astype(np.int32))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_first_extreme_wins_along_either_axis(name):
    x = np.random.default_rng(0).choice([-np.inf, -0.0, 0, 1, np.inf], (70, 301)).astype("f")
    x[3], x[:, 5], x[4], x[9, 200::7], x[20::3, 8] = -np.inf, -np.inf, np.inf, np.nan, np.nan
    got = tw.jit(lambda x: [getattr(jnp, name)(x, axis) for axis in (0, 1, None)])(x)
    for axis, found in zip((0, 1, None), got):
        np.testing.assert_array_equal(found, getattr(np, name)(x, axis))


def test_a_narrow_scan_is_linear_and_a_diagonals_gradient_is_placed():
    x = np.random.default_rng(0).normal(size=20_000).astype(jnp.bfloat16)
    scan = tw.jit(lax.cumlogsumexp)
    wanted = np.logaddexp.accumulate(x.astype(float))
    np.testing.assert_allclose(np.asarray(scan(x), float), wanted, 2**-8, 1e-6)
    assert scan.stats.temp_bytes < 3 * x.nbytes
    matrix = np.arange(20 * 30, dtype="f").reshape(20, 30)
    got = tw.jit(grad(lambda m: (jnp.diagonal(m, 2) ** 2).sum()))(matrix)
    np.testing.assert_array_equal(got, 2 * matrix * np.eye(20, 30, 2))


def test_costly_summands_of_one_long_scan_are_computed_in_vectors_first():
    x = np.linspace(0, 1, 20_000, dtype="f")
    cheap, costly = (tw.jit(lambda x, f=f: jnp.cumsum(f(x))) for f in (jnp.negative, jnp.exp))
    np.testing.assert_allclose(costly(x), np.cumsum(np.exp(x.astype(float))), 1e-6)
    np.testing.assert_allclose(cheap(x), -np.cumsum(x.astype(float)), 1e-6)
    assert (
        cheap.stats.temp_bytes == 0
        and "exp" not in tw.explain(costly, x).text(code=True).split("r0 =")[-1]
    )
