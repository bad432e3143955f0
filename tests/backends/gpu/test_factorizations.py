"""Solves and factorizations with no LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import tensorweld as tw
from support.factorizations import check_factorizations
from support.native import normal
from support.stand_in.libraries import stand_in
from support.toolchains import need_opencl
from tensorweld.ir import ops
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import TensorType, dtype_of
from tensorweld.legalize.linalg.portable import without_factorizations


def matrices(rows, columns, dtype):
    """An ordinary one, a huge one of rank 2, one of zeros, and one with a NaN."""
    rng = np.random.default_rng([rows, columns])
    a = rng.normal(size=(4, rows, columns, 2)) @ [1, 1j if np.dtype(dtype).kind == "c" else 0]
    a[1], a[2], a[3, -1, 0] = a[1, :, :2] @ a[0, :2] * 1e25, 0, np.nan
    return a.astype(dtype)


def both(make, *arrays, has_solver=False):
    """The results of the loops, and those of the routine's own definition, on whole numbers."""
    parts = [[x.real, x.imag] if x.dtype.kind == "c" else [x] for x in arrays]
    given = [np.ascontiguousarray(x) for each in parts for x in each]
    params = parameters(TensorType(x.shape, dtype_of(x.dtype)) for x in given)
    rest = iter(params)
    main = Region(params, make(*(tuple(next(rest) for _ in each) for each in parts)).results[:-1])
    with np.errstate(all="ignore"):
        return without_factorizations(main, has_solver).evaluate(*given), main.evaluate(*given)


def assert_agree(make, *arrays, **options):
    for actual, wanted in zip(*both(make, *arrays, **options), strict=True):
        assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_direct_methods_are_the_routines(dtype):
    tall, wide, square = (matrices(m, n, dtype)[::2] for m, n in ((6, 4), (3, 5), (5, 5)))
    for a in tall, wide:
        assert_agree(ops.Lu, a)
        assert_agree(ops.Reflectors, a)
    assert_agree(ops.ReflectorProduct, tall, tall[:, 0, :3])
    definite = square @ square.conj().mT
    for lower in True, False:
        assert_agree(lambda a, lower=lower: ops.CholeskyFactor(a, lower), definite)
    a = square + 3 * np.eye(5, dtype=dtype)
    for options in (True, True, False, "ADJOINT"), (False, True, True, "NO_TRANSPOSE"):
        assert_agree(lambda a, b, options=options: ops.Substitution(a, b, *options), a, definite)
    assert_agree(lambda a, b: ops.CholeskyPullback(a, b[0]), a.real, definite.real)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("n", [4, 5])
def test_jacobi_is_backward_stable_and_has_the_routines_signs(dtype, n):
    def joined(parts):
        return parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]

    def check(found, wanted, a, u, v):
        close = 50 * np.finfo(dtype).eps
        assert all(np.isnan(x[3]).all() for x in found)
        for at, scale in enumerate([3, 1e26, 1]):
            assert_allclose(found[0][at], wanted[0][at], atol=close * scale)
            whole = u[at, :, :n] * found[0][at] @ v[at].conj().T
            assert_allclose(whole, a[at], atol=close * scale)
            for vectors in u[at], v[at]:
                assert_allclose(vectors.conj().T @ vectors, np.eye(len(vectors)), atol=close)
        assert_allclose(found[-1][0], wanted[-1][0], atol=100 * close)

    a = matrices(n + 2, n, dtype)
    found, wanted = both(lambda a: ops.Svd(a, n + 2), a)
    count = len(found) // 2
    check(found, wanted, a, joined(found[1 : 1 + count]), joined(found[1 + count :]))
    a = (a := matrices(n, n, dtype)) + a.conj().mT
    found, wanted = both(lambda a: ops.Eigh(a, True, True), np.tril(a))
    check(found, wanted, a, joined(found[1:]), joined(found[1:]))


def test_a_device_solves_and_factors():
    def program(a, b):
        definite, (q, r) = a @ a.T + jnp.eye(5), jnp.linalg.qr(a)
        values = jnp.linalg.eigvalsh(definite), jnp.linalg.svd(a, compute_uv=False)
        return jnp.linalg.solve(a, b), lax.linalg.cholesky(definite), q, r, *values

    need_opencl()
    inputs = normal(5, 5), normal(5)
    run = tw.compile(tw.parse(jax.jit(program).lower(*inputs).as_text()), "opencl")
    for actual, wanted in zip(run(*inputs), program(*inputs), strict=True):
        assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("dtype", "batch"), [(np.float64, ()), (np.complex64, (2,))])
def test_large_matrices_go_to_the_vendors_solver(dtype, batch, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    with stand_in("cuda") as api:
        assert check_factorizations("cuda", dtype, batch, 25).stats.library_calls >= 18
        assert bool(api.machine.calls["trsm_batched"]) == bool(batch)


def test_the_solvers_calls_mean_what_the_routines_do():
    tall, square = (matrices(30, n, np.complex128)[:1] for n in (26, 30))
    definite = square @ square.conj().mT
    for make, *arrays in [
        (ops.Lu, tall),
        (ops.Reflectors, tall),
        (ops.ReflectorProduct, tall / 9, tall[:, 0, :3] / 9),
        (lambda a: ops.CholeskyFactor(a, False), definite),
        (lambda a: ops.CholeskyFactor(a, True), square),
        (lambda a, b: ops.Substitution(a, b, True, False, False, "ADJOINT"), definite, tall),
        (lambda a, b: ops.CholeskyPullback(a, b[0]), definite.real, square.real),
        (lambda a: ops.Eigh(a, False, True), square),
        (lambda a: ops.Svd(a, 26), matrices(30, 26, np.complex128)[::3]),
    ]:
        assert_agree(make, *arrays, has_solver=True)
