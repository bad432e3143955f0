"""Every factorization, on matrices that suit a GPU's solver, checked against XLA's on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

import tensorweld as tw


def _program(tall, square, sides):
    n = square.shape[-1]
    definite = square @ square.conj().mT / n + jnp.eye(n, dtype=square.dtype)
    factor = lax.linalg.cholesky(definite, symmetrize_input=False)
    u, values, vh = jnp.linalg.svd(tall, full_matrices=False)
    whole, _, _ = jnp.linalg.svd(tall)
    eigenvalues, vectors = jnp.linalg.eigh(definite, UPLO="U")
    solves = [
        lax.linalg.triangular_solve(
            factor if lower else factor.mT, b if left else b.mT, left_side=left, lower=lower,
            transpose_a=turns, conjugate_a=turns and left, unit_diagonal=lower and turns,
        )
        for b, left, lower, turns in [
            (sides, True, True, False),
            (sides, True, False, True),
            (sides, False, True, True),
            (sides[..., :1], True, True, False),
            (sides[..., :1], True, False, True),
        ]
    ]  # fmt: skip
    return (
        factor,
        jax.scipy.linalg.cholesky(definite),
        *jnp.linalg.qr(tall),
        *lax.linalg.lu(tall)[:2],
        lax.fori_loop(
            0, 3, lambda _, x: jnp.linalg.solve(definite + x @ x.conj().mT / n, x), sides
        ),
        *solves,
        values,
        u * values[..., None, :] @ vh,
        whole @ whole.conj().mT,
        jnp.linalg.svd(tall.mT, compute_uv=False),
        jnp.linalg.eigvalsh(definite),
        vectors * eigenvalues[..., None, :] @ vectors.conj().mT,
    )


def compare(program, arrays, target, tolerance):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(program).lower(*arrays)
        wanted = lowered.compile()(*arrays)
    run = tw.compile(tw.parse(lowered.as_text()), target)
    for at, (x, y) in enumerate(zip(run(*arrays), map(np.asarray, wanted), strict=True)):
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=f"result {at}")
    return run


def check_factorizations(target, dtype, batch, n):
    def draw(*shape):
        parts = np.random.default_rng(shape).normal(size=(*batch, *shape, 2))
        return (parts @ [1, 1j if np.dtype(dtype).kind == "c" else 0]).astype(dtype)

    arrays = draw(n + 7, n), draw(n, n), draw(n, 3)
    return compare(_program, arrays, target, 20 * n * np.finfo(dtype).eps)


def check_bad_matrices(target, batch, n):
    """One is not definite, one has a NaN, one has rank 2, and one is zero."""

    def program(*matrices):
        for a in matrices:
            yield jnp.isnan(lax.linalg.cholesky(a - 0.001 * jnp.eye(n))[..., -1, -1])
            yield jnp.isfinite(jnp.linalg.solve(a.at[..., 0].set(0), a[..., :1])).all()
        _, spoiled, *deficient = matrices
        yield from (jnp.isnan(f(spoiled)).any() for f in (jnp.linalg.inv, jnp.linalg.det))
        yield jnp.isnan(jnp.linalg.qr(spoiled)[1]).any()
        yield jnp.isnan(jnp.linalg.eigvalsh(spoiled)).any()
        yield jnp.linalg.svd(spoiled, compute_uv=False)
        for a in deficient:
            u, values, vh = jnp.linalg.svd(a)
            yield from (u @ u.mT, values, vh @ vh.mT, jnp.linalg.eigvalsh(a))

    x = np.random.default_rng(n).normal(size=(*batch, n, n))
    spoiled = x @ x.mT + np.eye(n)
    spoiled[..., 5, 5] = np.nan
    arrays = x + x.mT, spoiled, x[..., :2] @ x[..., :2].mT, 0 * x
    return compare(lambda *xs: tuple(program(*xs)), arrays, target, 1e-10)
