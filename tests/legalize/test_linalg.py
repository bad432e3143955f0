"""Factorizations and solves, inline and through LAPACK, against XLA."""

import functools
import itertools

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax

from support.legalizing import (
    assert_close,
    count,
    graph_of,
    interpreted,
    legalized,
    native,
    normal,
    on_xla,
    reference,
    trace,
)
from support.rewriting import arg
from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.legalize.linalg.direct import LARGEST_INLINE

LARGE = LARGEST_INLINE + 3
DTYPES = np.float32, np.float64, np.complex64, np.complex128


def check(function, *arguments, natively=False):
    """Compiling takes seconds, so each kind of lowering runs natively for only some types."""
    graph, expected = trace(function, *arguments), on_xla(function, *arguments)
    assert count(legalized(graph), ops.HostCall) == 0
    for run in (interpreted, reference, *[native] * natively):
        assert_close(run(graph, *arguments), expected, roundings=200)
    return legalized(graph)


def positive_definite(shape, dtype):
    a = normal(shape, dtype)
    return (a @ a.conj().mT + shape[-1] * np.eye(shape[-1])).astype(dtype)


def eig_invariants(a):
    """An eigenvector's sign follows LAPACK's rounding, but its projector does not."""
    values, *vectors = lax.linalg.eig(a)
    return values, [v[..., :, None, :] * v[..., None, :, :].conj() for v in vectors]


def schur_invariants(a):
    """The phases of complex Schur vectors are free, and jaxlib's releases choose different ones."""
    form, vectors = lax.linalg.schur(a)
    (alone,) = lax.linalg.schur(a, compute_schur_vectors=False)
    if not jnp.iscomplexobj(a):
        return form, vectors, alone
    eigenvalues = [jnp.diagonal(x, 0, -2, -1) for x in (form, alone)]
    return abs(form), abs(vectors), abs(alone), eigenvalues, vectors @ form @ vectors.conj().mT


def square_routines(a):
    linalg = lax.linalg
    return (
        linalg.eigh(a, symmetrize_input=False),
        linalg.eigh(a, lower=False, symmetrize_input=False),
        eig_invariants(a),
        linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False),
        schur_invariants(a),
        linalg.hessenberg(a),
        linalg.tridiagonal(a),
        linalg.tridiagonal(a, lower=False),
    )


def rectangular_routines(a):
    linalg = lax.linalg
    reflectors, taus = jnp.linalg.qr(a, mode="raw")
    return (
        linalg.lu(a),
        linalg.qr(a),
        linalg.qr(a, pivoting=True, full_matrices=False),
        linalg.ormqr(reflectors.mT, taus, a, left=True, transpose=True),
        linalg.ormqr(reflectors.mT, taus, a.mT, left=False, transpose=False),
        [
            linalg.svd(a, full_matrices=full, compute_uv=vectors, algorithm=algorithm)
            for algorithm in (linalg.SvdAlgorithm.DEFAULT, linalg.SvdAlgorithm.QR)
            for full, vectors in ((True, True), (False, True), (False, False))
        ],
    )


@pytest.mark.parametrize(("dtype", "batch"), list(zip(DTYPES, [(), (1, 3), (2,), (1,)])))
def test_square_routines(dtype, batch):
    check(square_routines, normal((*batch, 5, 5), dtype), natively=len(batch) != 1)


@pytest.mark.parametrize(
    ("dtype", "shape"), list(zip(DTYPES, [(2, 3, 5), (LARGE, 4), (3, 2, LARGE), (4, 3)]))
)
def test_rectangular_routines(dtype, shape):
    check(rectangular_routines, normal(shape, dtype), natively=dtype is np.complex128)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (1, 1)])
def test_empty_and_single_elements(shape):
    def factor(a):
        return lax.linalg.lu(a), jnp.linalg.cholesky(a), jnp.linalg.qr(a), jnp.linalg.eigh(a)

    check(factor, np.abs(normal(shape)), natively=True)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(2, 2), (35, 4, 4), (2, LARGE, LARGE)])
def test_solving_and_inverting(dtype, shape):
    def solve(a, b):
        factor = jax.scipy.linalg.cho_factor(a)
        return jnp.linalg.inv(a[..., ::-1, :]), jax.scipy.linalg.cho_solve(factor, b), factor[0]

    arguments = positive_definite(shape, dtype), normal((*shape[:-1], 2), dtype)
    graph = check(solve, *arguments, natively=dtype is np.float32)
    assert (count(graph, ops.Routine) > 0) == (shape[-1] == LARGE)


@pytest.mark.parametrize("shape", [(32, 8, 8), (32, 3, 7), (32, 6, 2)])
def test_inline_lu_up_to_its_largest_order(shape):
    assert count(check(lax.linalg.lu, normal(shape)), ops.Routine) == 0


def test_larger_inline_code_is_only_for_matrices_factored_often():
    def in_a_loop(a):
        return lax.fori_loop(0, 100, lambda _, a: jnp.linalg.cholesky(a), a)

    def calls(function, *shape):
        return count(legalized(trace(function, normal(shape))), ops.Routine)

    assert calls(jnp.linalg.cholesky, 6, 6) == 1
    assert calls(jnp.linalg.cholesky, 4, 4) == calls(jnp.linalg.cholesky, 32, 6, 6) == 0
    assert (calls(in_a_loop, 6, 6), calls(in_a_loop, LARGE, LARGE)) == (0, 1)


AWKWARD = np.array(
    [
        [[1, 2, 3], [2, 4, 6], [1, 1, 1]],
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
        [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
        [[1, 2, 0], [-4, 1, 1], [4, 3, 2]],
        [[4, 4, 1], [4, 4, 3], [-4, -4, 5]],
        [[4, 2, 0], [2, 1, 0], [0, 0, 1]],
        [[4, 2, 0], [2, 5, 0], [0, 0, -1]],
        [[4, 2, 0], [2, 5, 1], [0, 1, np.nan]],
        [[4, 2, 0], [2, np.inf, 1], [0, 1, 3]],
    ]
)


@pytest.mark.parametrize("routine", ["getrf", "potrf"])
@pytest.mark.parametrize("run", [interpreted, native])
def test_inline_code_has_lapacks_pivots_and_info(routine, run):
    """Ties, zero pivots, indefinite matrices and NaN, with the raw results of the custom call."""
    function = lax.linalg.lu if routine == "getrf" else lax.linalg.cholesky
    nodes = trace(function, AWKWARD).main.nodes
    (call,) = (node for node in nodes if isinstance(node, ops.CustomCall))
    graph = graph_of(call.replace(xs=(arg("f64[9,3,3]"),)))
    inline, lapack = run(graph, AWKWARD), reference(graph, AWKWARD)
    assert count(legalized(graph), ops.Routine) == 0
    assert len(set(lapack[-1])) > 2
    if routine == "potrf":  # JAX discards what a failed factorization leaves
        inline[0], lapack[0] = inline[0][lapack[-1] == 0], lapack[0][lapack[-1] == 0]
    assert_close(inline, lapack, roundings=4)


def test_iterations_end_on_matrices_that_are_not_finite():
    a = normal((3, 4, 4))
    a[0, 1, 2], a[2, 0, 0] = np.nan, np.inf

    def iterate(a):
        return jnp.linalg.svd(a), jnp.linalg.eig(a), lax.linalg.schur(a)

    results = interpreted(trace(iterate, a), a)
    assert all(np.isnan(result[::2]).all() for result in results)
    assert_close([result[1] for result in results], on_xla(iterate, a[1]), 200)


@pytest.mark.parametrize(
    ("dtype", "batch", "order", "width"),
    [
        ("f32", "2,", 4, 3),
        ("c128", "", 2, 5),
        ("f64", "", LARGE, 1),
        ("c64", "2,", LARGE, 1),
        ("c128", "", LARGE, 2),
        ("f16", "", 2, 2),
    ],
)
def test_every_form_of_triangular_solve(dtype, batch, order, width):
    a = arg(f"{dtype}[{batch}{order},{order}]")
    sides = arg(f"{dtype}[{batch}{width},{order}]"), arg(f"{dtype}[{batch}{order},{width}]")
    flags = itertools.product(*[(False, True)] * 3, ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
    graph = graph_of([ops.TriangularSolve(a, sides[flag[0]], *flag) for flag in flags])
    arrays = [normal(x.shape, x.dtype.numpy) for x in (a, *sides)]
    arrays[0] += 4 * np.eye(order, dtype=a.dtype.numpy)
    assert_close(interpreted(graph, *arrays), graph.main.evaluate(*arrays), 20)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(("dtype", "order"), [("f32", 4), ("c128", 2), ("c64", LARGE)])
def test_cholesky_op_reads_one_triangle(dtype, order, lower):
    a = arg(f"{dtype}[2,{order},{order}]")
    matrices = positive_definite(a.shape, a.dtype.numpy)
    matrices[1, -1, -1] = -1
    graph, unread = graph_of(ops.Cholesky(a, lower)), np.tri(order, k=-1, dtype=bool)
    spoiled = np.where(unread.T if lower else unread, np.nan, matrices)
    assert_close(interpreted(graph, spoiled), graph.main.evaluate(matrices), 20)


@pytest.mark.parametrize("perturb", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [(np.float64, (2, 7)), (np.complex64, (4,))])
def test_tridiagonal_solve(dtype, shape, perturb):
    bands = [normal(shape, dtype, seed) for seed in range(3)]
    bands[0][..., 0] = bands[2][..., -1] = 0
    solve = functools.partial(lax.linalg.tridiagonal_solve, perturb_singular=perturb)
    check(solve, *bands, normal((*shape, 3), dtype), natively=dtype is np.float64)


@pytest.mark.parametrize("order", [1, 2, 21])
def test_a_singular_tridiagonal_system_spoils_only_itself(order):
    lower, diagonal, upper = (normal((3, order), np.float64, seed) for seed in range(3))
    lower[:, 0] = upper[:, -1] = np.nan  # They lie outside the matrix.
    lower[1, -1] = diagonal[1, -1] = 0
    sides = normal((3, order, 2), np.float64)
    legal = check(lax.linalg.tridiagonal_solve, lower, diagonal, upper, sides, natively=order > 2)
    assert count(legal, ops.ForeignCall) == 0


@pytest.mark.parametrize("diagonal", [[1.0, 2, 2, 1], [0.0]])
def test_singular_tridiagonal_solve_stays_finite(diagonal):
    diagonal = np.array(diagonal)
    lower = -np.minimum(np.arange(diagonal.size), 1.0)
    solve = functools.partial(lax.linalg.tridiagonal_solve, perturb_singular=True)
    arguments = lower, diagonal, lower[::-1].copy(), np.ones((diagonal.size, 1))
    assert np.isfinite(on_xla(solve, *arguments)).all()
    check(solve, *arguments)


def test_gradients_through_factorizations():
    def loss(a):
        return jnp.linalg.slogdet(a)[1] + jnp.linalg.eigh(a)[0][0] + jnp.linalg.cholesky(a).sum()

    check(jax.grad(loss), positive_definite((4, 4), np.float64))


def _qr_call():
    nodes = trace(functools.partial(jnp.linalg.qr, mode="raw"), normal((3, 2))).main.nodes
    (call,) = (node for node in nodes if isinstance(node, ops.CustomCall))
    return call


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"xs": (arg("f64[4,2]"),)}, ShapeError, r"returns \[f64\[4,2\], f64\[2\]\]"),
        ({"xs": (arg("f32[3,2]"),)}, ShapeError, "do not fit lapack_dgeqrf_ffi"),
        ({"xs": (arg("f64[6]"),)}, ShapeError, "do not fit lapack_dgeqrf_ffi"),
        ({"target": "lapack_dsyevd_ffi"}, ShapeError, "do not fit lapack_dsyevd_ffi"),
        ({"target": "lapack_dgesdd_ffi"}, ShapeError, "needs an integer 'mode'"),
        ({"target": "lapack_dheevd_ffi"}, UnsupportedError, "not a LAPACK routine"),
        ({"attributes": ()}, UnsupportedError, "must be column-major"),
    ],
)
def test_malformed_calls_never_reach_lapack(change, error, message):
    with pytest.raises(error, match=message):
        legalized(graph_of(_qr_call().replace(**change)))


def spoiled_batch(order, dtype, value=np.nan):
    """One in a pivot, one below the diagonal, one under a zero pivot, and a clean matrix."""
    a = positive_definite((4, order, order), dtype)
    a[2, :, 0] = a[2, 0, :] = 0
    a[0, 1, 1] = a[1, -1, 0] = a[2, 1, 0] = value
    a[2, 0, 1] = 1
    return a


@pytest.mark.parametrize(
    ("order", "dtype"), [(4, np.float32), (9, np.float64), (100, np.float32), (9, np.complex64)]
)
def test_a_nan_reaches_what_depends_on_it_and_no_other_matrix(order, dtype):
    def results(a):
        factor = lax.linalg.cholesky(a, symmetrize_input=False)
        return (
            jnp.linalg.solve(a, jnp.ones(order, dtype)),
            jnp.linalg.inv(a),
            jnp.linalg.det(a / order / 2),
            factor[..., *jnp.tril_indices(order)],
            lax.linalg.eigh(a, symmetrize_input=False)[1],
        )

    a = spoiled_batch(order, dtype)
    graph, expected = trace(results, a), on_xla(results, a[3])
    for run in (interpreted, reference, *[native] * (order == 100)):
        found = run(graph, a)
        assert [bool(np.isnan(x[:3]).all()) for x in found] == [True] * 5
        assert_close([x[3] for x in found], expected, 400)


@pytest.mark.parametrize("shape", [(9, 12), (12, 9)])
def test_a_nan_pivot_spoils_only_what_is_eliminated_after_it(shape):
    a = normal(shape) + 20 * np.eye(*shape)
    a[2:, 2] = np.nan
    expected = np.zeros(shape, bool)
    expected[3:, 2:] = expected[2, 2] = True
    factors = interpreted(trace(lax.linalg.lu, a), a)[0]
    np.testing.assert_array_equal(np.isnan(factors), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("lower", [False, True])
def test_eigh_minds_only_the_triangle_that_it_reads(lower, value):
    clean = positive_definite((3, 5, 5), np.complex128)
    a = clean.copy()
    a[0, 0, 0] = a[1, 4, 0] = a[2, 0, 4] = value
    a[1:, 2, 2].imag = value
    eigh = functools.partial(lax.linalg.eigh, lower=lower, symmetrize_input=False)
    found, unread = interpreted(trace(eigh, a), a), 1 + lower
    assert all(np.isnan(x[[0, 3 - unread]]).all() for x in found)
    assert_close([x[unread] for x in found], on_xla(eigh, clean[unread]), 200)
