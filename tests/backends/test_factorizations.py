"""The generated factorizations, by their backward errors on matrices that are hard to factor."""

import ctypes

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from support.native import graph_of, load
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import simplify
from tensorweld.ir import ops
from tensorweld.ir.external import blas_thread_controls
from tensorweld.runtime.host import host_machine


def gaussian(rng, shape, dtype):
    x = rng.normal(size=shape)
    return x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x


def hard_matrices(m, n, dtype, hermitian=False):
    """Ill conditioned, clustered, repeated, deficient, graded, and near both ends of the range."""
    rng, limits, least = np.random.default_rng((m, n)), np.finfo(dtype), min(m, n)
    u, v = (np.linalg.qr(gaussian(rng, (k, least), dtype))[0] for k in (m, n))
    steps, v = np.arange(least), u if hermitian else v
    spectra = (
        np.geomspace(1, limits.eps / 100, least),
        1 + steps * limits.eps,
        np.ones(least),
        (-1.0) ** steps,
        steps % 2,
        steps == 0,
        1 + steps,
    )
    found = [(u * spectrum) @ v.conj().T for spectrum in spectra]
    grades = np.geomspace(1, limits.eps, max(m, n))
    found += [
        found[-1] * grades[:m, None] * grades[:n],
        found[-1] * grades[::-1][:m, None] * grades[::-1][:n],
        found[-1] * (limits.max / 8 / least / max(m, n)),
        found[-1] * (limits.tiny / limits.eps**1.5),
        np.zeros((m, n)),
        np.ones((m, n)),
        np.eye(m, n),
        np.eye(m, n)[::-1],
    ]
    return np.array(found).astype(dtype)


def run(function, *arrays, generated=True):
    graph = graph_of(function, *arrays)
    kinds = {type(node) for node in simplify(graph, Options()).all_nodes()}
    assert (ops.ForeignCall not in kinds) == generated
    results = load(graph, rewrites=True)(*arrays)
    return [x.astype(np.promote_types(x.dtype, float)) for x in results]


def assert_within(roundings, found, expected, dtype):
    """Relative to each matrix's largest element."""
    axes = tuple(range(1, found.ndim))
    expected = np.broadcast_to(expected, found.shape)
    errors, sizes = abs(found - expected).max(axes), abs(expected).max(axes)
    np.testing.assert_array_less(
        errors / np.where(sizes, sizes, 1), roundings * np.finfo(dtype).eps
    )


def assert_orthonormal(roundings, q, dtype):
    assert_within(roundings, q.conj().mT @ q, np.eye(q.shape[-1]), dtype)


def spoiled(a):
    """Two more matrices come first, which are not finite."""
    a = np.concatenate([a[:2], a])
    a[0, -1, 0], a[1, 0, 0] = np.nan, np.inf
    return a


def finite_part(results):
    assert all(np.isnan(x[:2]).all() for x in results)
    return [x[2:] for x in results]


@pytest.mark.parametrize(
    ("dtype", "m", "n"), [(np.float64, 3, 3), (np.float32, 24, 17), (np.complex64, 5, 8)]
)
def test_svd(dtype, m, n):
    a, least = hard_matrices(m, n, dtype), min(m, n)
    u, s, vh = finite_part(run(jnp.linalg.svd, spoiled(a)))
    bound = 4 * max(m, n)
    assert_within(bound, (u[..., :least] * s[:, None]) @ vh[:, :least], a, dtype)
    assert_within(bound, s, np.linalg.svd(a.astype(complex), compute_uv=False), dtype)
    assert_orthonormal(bound, u, dtype)
    assert_orthonormal(bound, vh, dtype)


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 3), (np.float64, 24), (np.complex128, 7)])
def test_eigh(dtype, n):
    a = hard_matrices(n, n, dtype, hermitian=True)
    v, w = finite_part(run(lambda a: lax.linalg.eigh(a, symmetrize_input=False), spoiled(a)))
    assert_within(4 * n, (v * w[:, None]) @ v.conj().mT, a, dtype)
    assert_within(4 * n, w, np.linalg.eigvalsh(a.astype(complex)), dtype)
    assert_orthonormal(4 * n, v, dtype)


@pytest.mark.parametrize(("dtype", "m", "n"), [(np.float32, 40, 9), (np.complex128, 4, 6)])
def test_qr(dtype, m, n):
    a = hard_matrices(m, n, dtype)
    q, r = run(jnp.linalg.qr, a)
    assert_within(2 * max(m, n), q @ r, a, dtype)
    assert_orthonormal(2 * max(m, n), q, dtype)
    assert_within(20 * max(m, n), r[6:7], scipy.linalg.qr(a[6], mode="economic")[1], dtype)


@pytest.mark.parametrize(
    ("dtype", "m", "n"), [(np.float32, 13, 13), (np.complex64, 23, 30), (np.float64, 131, 109)]
)
def test_lu(dtype, m, n):
    a, least = hard_matrices(m, n, dtype), min(m, n)
    both, _, order = run(lax.linalg.lu, a)
    lower = np.tril(both, -1)[..., :least] + np.eye(m, least)
    permuted = np.take_along_axis(a, order.astype(int)[..., None], 1)
    assert_within(2 * max(m, n), lower @ np.triu(both)[:, :least], permuted, dtype)
    assert abs(lower).max() <= 2**0.5 + 1e-6


@pytest.mark.parametrize(("dtype", "n"), [(np.complex64, 11), (np.float64, 101)])
def test_cholesky_and_its_solves(dtype, n):
    rng, eps = np.random.default_rng(n), np.finfo(dtype).eps
    q = np.linalg.qr(gaussian(rng, (5, n, n), dtype))[0]
    a = ((q * np.geomspace(1, 100 * eps, n)) @ q.conj().mT).astype(dtype)
    a[0, -1, -1], b = -1, gaussian(rng, (5, n, 7), dtype).astype(dtype)

    def solve(a, b):
        factor = jnp.linalg.cholesky(a)
        forward = lax.linalg.triangular_solve(factor, b, left_side=True, lower=True)
        return factor, forward, lax.linalg.triangular_solve(factor, b[..., :1].mT, lower=True)

    results = run(solve, a, b)
    assert np.isnan(results[0][0][np.tri(n, dtype=bool)]).all()
    (factor, x, y), a, b = (each[1:] for each in results), a[1:], b[1:]
    assert_within(n, factor @ factor.conj().mT, a, dtype)
    assert (abs(factor @ x - b) <= n * eps * abs(factor) @ abs(x)).all()
    assert (abs(y @ factor - b[..., :1].mT) <= n * eps * abs(y) @ abs(factor)).all()


def test_each_thread_has_its_own_workspace_for_lapack():
    a = np.random.default_rng(0).normal(size=(70, 26, 25))
    u, s, vh = run(lambda a: jnp.linalg.svd(a, full_matrices=False), a, generated=False)
    assert_within(100, (u * s[:, None]) @ vh, a, a.dtype)


def _tall_factors(a):
    return *jnp.linalg.qr(a), *jnp.linalg.svd(a, full_matrices=False), *jnp.linalg.svd(a.T, False)


def test_tall_matrices_by_either_branch():
    """Only some suit CholeskyQR2. One that does has LAPACK's signs."""
    m, n, dtype, eps = 2400, 30, np.float32, np.finfo(np.float32).eps
    matrices = hard_matrices(m, n, dtype)
    u, _, vh = scipy.linalg.svd(matrices[6].astype(float), full_matrices=False)
    borderline = [(u * np.geomspace(1, x * eps**0.5, n)) @ vh for x in (0.1, 1, 3, 10)]
    graph = graph_of(_tall_factors, matrices[0])
    assert any(isinstance(node, ops.Case) for node in simplify(graph, Options()).nodes)
    program = load(graph, rewrites=True)
    a = np.concatenate([matrices, borderline]).astype(dtype)
    # LAPACK's QR does not scale the extremes, and its rounding errors on ones all add up.
    for x in a[[9, 10, 12]]:
        assert_within(n, program(x)[1][None], scipy.linalg.qr(x, mode="r")[0][:n], dtype)
    a = np.delete(a, [9, 10, 12], 0)
    q, r, u, s, vh, *wide = (np.stack(x).astype(float) for x in zip(*map(program, a)))
    for left, right in (
        (q, r),
        (u, s[..., None] * vh),
        (wide[2].mT, wide[1][..., None] * wide[0].mT),
    ):
        assert_within(20 * n, left @ right, a, dtype)
        assert_orthonormal(20 * n, left, dtype)
    for found, expected in (
        (r, scipy.linalg.qr(a[6], mode="r")[0][:n]),
        (vh, scipy.linalg.svd(a[6], False)[2]),
    ):
        assert_within(200 * n, found[6:7], expected, dtype)
    a[6, -1, -1] = np.nan
    q, r, *others = program(a[6])
    assert np.isfinite(q[:, :-1]).all()
    assert all(np.isnan(x).all() for x in (q[:, -1], r[:, -1], *others))


def test_gram_matrices_of_tall_operands():
    def grams(x, y):
        return x.T @ x, y @ y.T, x[70:].T @ x[70:], x[:-1].T @ x[1:], y.T[:90].T @ y.T[:90]

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2101, 13)), rng.normal(size=(37, 900)).astype(np.float32)
    graph = graph_of(grams, x, y)
    kinds = [type(node) for node in simplify(graph, Options(), cpu=host_machine()).nodes]
    assert (kinds.count(ops.PartialGrams), kinds.count(ops.Dot)) == (3, 2)
    for found, expected in zip(load(graph, rewrites=True, checked=True)(x, y), grams(x, y)):
        assert_within(20, found[None], expected, found.dtype)


def test_openblas_gets_its_threads_back():
    getter, setter = (x.address for x in blas_thread_controls())
    if not getter:
        pytest.skip("this SciPy's BLAS is not OpenBLAS")
    get, set_ = ctypes.CFUNCTYPE(ctypes.c_int)(getter), ctypes.CFUNCTYPE(None, ctypes.c_int)(setter)
    before = get()
    set_(2)
    try:
        (values,) = run(jnp.linalg.eigvalsh, np.diag([3.0, 1, 2]), generated=False)
        assert (list(values), get()) == ([1, 2, 3], 2)
    finally:
        set_(before)
