"""Gaussian processes, Krylov iterations, least squares and batches of factorizations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from jax.scipy.sparse.linalg import bicgstab, cg, gmres
from jax.scipy.stats import multivariate_normal

from workloads._common import Workload

__all__ = [
    "alternating_least_squares",
    "batched_svd_eigh",
    "bcoo_cg",
    "bcsr_pagerank",
    "bicgstab_convection",
    "cg_dense",
    "cgls",
    "gauss_newton_peaks",
    "gmres_dense",
    "gmres_sparse",
    "gp_cho_solve_gradient",
    "gp_classification",
    "gp_evidence_1500",
    "gp_hyperparameter_fit",
    "gp_matern_ard",
    "gp_on_a_grid",
    "gp_prediction",
    "gp_sparse_elbo",
    "gp_with_solve",
    "irls_huber",
    "lanczos_chain",
    "levenberg_marquardt",
    "lobpcg_laplacian",
    "local_kriging",
    "many_small_fits",
    "randomized_svd",
    "tall_lstsq",
]


def _observations(count, features, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, features))
    return x, np.sin(x).sum(1) + rng.normal(0, 0.3, count)


def _squared_exponential(log_scales, x, z):
    length, signal = jnp.exp(log_scales[:2])
    return signal * jnp.exp(-0.5 * jnp.sum((x[:, None] - z) ** 2, -1) / length**2)


def _covariance(log_scales, x):
    return _squared_exponential(log_scales, x, x) + jnp.exp(log_scales[2]) * jnp.eye(len(x))


def _evidence(log_scales, x, y):
    factor = jnp.linalg.cholesky(_covariance(log_scales, x))
    white = solve_triangular(factor, y, lower=True)
    return -0.5 * white @ white - jnp.log(jnp.diag(factor)).sum()


_SCALES = np.array([0.3, 0.1, -1.5])


def gp_evidence_1500() -> Workload:
    """The marginal likelihood of 1,500 observations, and its gradient in the hyperparameters."""
    return jax.value_and_grad(_evidence), (_SCALES, *_observations(1500, 2, 40))


def gp_hyperparameter_fit() -> Workload:
    """40 steps of gradient ascent on the marginal likelihood of 100 observations."""

    def fit(log_scales, x, y):
        def step(log_scales, _):
            value, gradient = jax.value_and_grad(_evidence)(log_scales, x, y)
            return log_scales + 0.005 * gradient, value

        return lax.scan(step, log_scales, length=40)

    return fit, (_SCALES, *_observations(100, 1, 41))


def gp_matern_ard() -> Workload:
    """A Matern kernel with a length for each of 6 features, through `multivariate_normal`."""

    def evidence(log_lengths, log_noise, x, y):
        scaled = x * jnp.exp(-log_lengths)
        r = jnp.sqrt(3 * jnp.sum((scaled[:, None] - scaled) ** 2, -1) + 1e-12)
        k = (1 + r) * jnp.exp(-r) + jnp.exp(log_noise) * jnp.eye(len(x))
        return multivariate_normal.logpdf(y, jnp.zeros_like(y), k)

    scales = np.linspace(0.2, 0.9, 6), np.array(-1.5)
    return jax.value_and_grad(evidence, (0, 1)), (*scales, *_observations(600, 6, 42))


def gp_with_solve() -> Workload:
    """The gradient of a likelihood written with `solve` and `slogdet`, for 400 observations."""

    def evidence(log_scales, x, y):
        k = _covariance(log_scales, x)
        return -0.5 * y @ jnp.linalg.solve(k, y) - 0.5 * jnp.linalg.slogdet(k)[1]

    return jax.value_and_grad(evidence), (_SCALES, *_observations(400, 3, 43))


def gp_prediction() -> Workload:
    """The posterior mean and variance at 500 points, from 800 observations."""

    def predict(log_scales, x, y, new):
        factor = cho_factor(_covariance(log_scales, x), lower=True)
        cross = _squared_exponential(log_scales, x, new)
        white = solve_triangular(factor[0], cross, lower=True)
        return cross.T @ cho_solve(factor, y), jnp.exp(log_scales[1]) - jnp.sum(white**2, 0)

    return predict, (_SCALES, *_observations(800, 3, 44), _observations(500, 3, 45)[0])


def gp_sparse_elbo() -> Workload:
    """Titsias's bound for 4,000 observations and 64 inducing points, with its gradient."""

    def bound(log_scales, z, x, y):
        noise, identity = jnp.exp(log_scales[2]), jnp.eye(len(z))
        inducing = jnp.linalg.cholesky(_squared_exponential(log_scales, z, z) + 0.01 * identity)
        a = solve_triangular(inducing, _squared_exponential(log_scales, z, x), lower=True)
        b = jnp.linalg.cholesky(identity + a @ a.T / noise)
        c = solve_triangular(b, a @ y, lower=True) / noise
        lost = len(x) * jnp.exp(log_scales[1]) - jnp.sum(a**2)
        fit = c @ c - (y @ y + lost) / noise - len(x) * log_scales[2]
        return 0.5 * fit - jnp.log(jnp.diag(b)).sum()

    arguments = _SCALES, _observations(64, 3, 46)[0], *_observations(4000, 3, 47)
    return jax.value_and_grad(bound, (0, 1)), arguments


def _random_graph(nodes, degree, seed):
    rng = np.random.default_rng(seed)
    pairs = np.unique(rng.integers(0, nodes, (nodes * degree, 2), dtype=np.int32), axis=0)
    return rng, pairs


def cg_dense() -> Workload:
    """Kernel ridge regression on 700 points, by 40 steps of preconditioned conjugate gradients."""

    def solve(log_scales, x, y):
        k = _covariance(log_scales, x) + 10 * jnp.eye(len(x))
        return cg(lambda v: k @ v, y, tol=0.0, maxiter=40, M=lambda v: v / jnp.diag(k))[0]

    return solve, (_SCALES, *_observations(700, 4, 48))


def gmres_sparse() -> Workload:
    """Three cycles of GMRES(20) on a BCOO matrix of order 10,000 with 70,000 entries."""
    rng, pairs = _random_graph(10_000, 7, 49)

    def solve(values, pairs, b):
        a = sparse.BCOO((values, pairs), shape=(len(b), len(b)))
        return gmres(lambda v: 3.5 * v + a @ v, b, tol=0.0, restart=20, maxiter=3)[0]

    return solve, (rng.normal(size=len(pairs)), pairs, rng.normal(size=10_000))


def bicgstab_convection() -> Workload:
    """An implicit step of convection and diffusion on a 128 x 128 grid, by 30 steps of BiCGSTAB."""

    def solve(wind, b):
        def operator(u):
            p = jnp.pad(u, 1)
            around = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
            return 5.0 * u - around + wind * (u - p[:-2, 1:-1])

        return bicgstab(operator, b, tol=0.0, maxiter=30)[0]

    rng = np.random.default_rng(50)
    return solve, (rng.uniform(0, 1, (128, 128)), rng.normal(size=(128, 128)))


def bcsr_pagerank() -> Workload:
    """30 steps of PageRank on a BCSR matrix with 30,000 pages and 300,000 links (float32)."""
    _, pairs = _random_graph(30_000, 10, 51)
    starts = np.searchsorted(pairs[:, 0], np.arange(30_001)).astype(np.int32)
    shares = (1 / np.bincount(pairs[:, 1])[pairs[:, 1]]).astype(np.float32)

    def rank(shares, columns, starts):
        a = sparse.BCSR((shares, columns, starts), shape=(30_000, 30_000))
        first = jnp.full(30_000, 1 / 30_000, jnp.float32)
        return lax.fori_loop(0, 30, lambda _, x: 0.85 * (a @ x) + 0.15 * first, first)

    return rank, (shares, pairs[:, 1].copy(), starts)


def lanczos_chain() -> Workload:
    """Ritz values of a disordered chain of 5,000 sites, from 48 reorthogonalized steps."""

    def ritz_values(potential, start):
        def step(basis, k):
            v = basis[k]
            w = potential * v - jnp.roll(v, 1) - jnp.roll(v, -1)
            alpha = v @ w
            w -= basis.T @ (basis @ w)
            beta = jnp.linalg.norm(w)
            return basis.at[k + 1].set(w / beta), (alpha, beta)

        basis = jnp.zeros((49, len(start))).at[0].set(start / jnp.linalg.norm(start))
        _, (alphas, betas) = lax.scan(step, basis, jnp.arange(48))
        t = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
        return jnp.linalg.eigvalsh(t)[:5]

    rng = np.random.default_rng(52)
    return ritz_values, (rng.uniform(-1, 1, 5000), rng.normal(size=5000))


def lobpcg_laplacian() -> Workload:
    """The six largest eigenvalues of a 3,000-site operator, after 12 steps of LOBPCG."""

    def eigenvalues(potential, start):
        def operator(x):
            return potential[:, None] * x - jnp.roll(x, 1, 0) - jnp.roll(x, -1, 0)

        return lobpcg_standard(operator, start, m=12, tol=0.0)[0]

    rng = np.random.default_rng(53)
    return eigenvalues, (3 + rng.exponential(2, 3000), rng.normal(size=(3000, 6)))


def _peaks(p, t):
    heights, centres, widths = p.reshape(3, -1, 1)
    return jnp.sum(heights * jnp.exp(-0.5 * ((t - centres) / widths) ** 2), 0)


def _spectrum(peaks, samples, seed):
    rng, t = np.random.default_rng(seed), np.linspace(0, peaks + 1, samples)
    true = np.r_[rng.uniform(1, 2, peaks), 1 + np.arange(peaks), rng.uniform(0.2, 0.3, peaks)]
    y = np.asarray(_peaks(true, t)) + rng.normal(0, 0.02, samples)
    return true + rng.normal(0, 0.03, true.size), t, y


def gauss_newton_peaks() -> Workload:
    """Ten Gauss-Newton steps with `lstsq`, fitting five peaks to 2,000 samples."""

    def fit(p, t, y):
        def step(_, p):
            return p - jnp.linalg.lstsq(jax.jacfwd(_peaks)(p, t), _peaks(p, t) - y)[0]

        return lax.fori_loop(0, 10, step, p)

    return fit, _spectrum(5, 2000, 54)


def _damped_fit(model, p, t, y, steps):
    def step(_, state):
        p, damping = state
        residual, jacobian = model(p, t) - y, jax.jacfwd(model)(p, t)
        normal = jacobian.T @ jacobian
        new = p - jnp.linalg.solve(
            normal + damping * jnp.diag(jnp.diag(normal)), jacobian.T @ residual
        )
        is_better = jnp.sum((model(new, t) - y) ** 2) < 1.001 * residual @ residual
        return jnp.where(is_better, new, p), jnp.where(is_better, damping / 3, damping * 4)

    return lax.fori_loop(0, steps, step, (p, 1.0))[0]


def levenberg_marquardt() -> Workload:
    """20 steps on the normal equations, fitting eight peaks to 1,000 samples."""
    return lambda *xs: _damped_fit(_peaks, *xs, 20), _spectrum(8, 1000, 55)


def many_small_fits() -> Workload:
    """12 steps of Levenberg-Marquardt on each of 500 decay curves of 40 samples."""

    def decay(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2]

    rng, t = np.random.default_rng(56), np.linspace(0, 4, 40)
    true = rng.uniform(0.8, 1.6, (3, 500, 1))
    y = true[0] * np.exp(-true[1] * t) + true[2] + rng.normal(0, 0.01, (500, 40))
    return jax.vmap(lambda *xs: _damped_fit(decay, *xs, 12), (None, None, 0)), (np.ones(3), t, y)


def _regression(count, features, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, features))
    return x, x @ rng.normal(size=features) + rng.standard_t(2, count)


def irls_huber() -> Workload:
    """Robust regression of 5,000 observations on 30 features, by 15 reweighted solves."""

    def fit(x, y):
        def step(_, w):
            weights = 1 / jnp.maximum(jnp.abs(y - x @ w), 1.0)
            return cho_solve(cho_factor((x.T * weights) @ x), x.T @ (weights * y))

        return lax.fori_loop(0, 15, step, jnp.zeros(x.shape[1]))

    return fit, _regression(5000, 30, 57)


def tall_lstsq() -> Workload:
    """`lstsq` for 6,000 observations of 60 features."""
    return lambda x, y: jnp.linalg.lstsq(x, y)[:2], _regression(6000, 60, 58)


def gp_classification() -> Workload:
    """Laplace's approximation for 300 binary labels, by eight Newton steps."""

    def mode(log_scales, x, y):
        k = _squared_exponential(log_scales, x, x)

        def step(_, f):
            p = jax.nn.sigmoid(f)
            root, b = jnp.sqrt(p * (1 - p)), p * (1 - p) * f + (y > 0) - p
            factor = jnp.linalg.cholesky(jnp.eye(len(x)) + root[:, None] * k * root)
            return k @ (b - root * cho_solve((factor, True), root * (k @ b)))

        return lax.fori_loop(0, 8, step, jnp.zeros_like(y))

    return mode, (_SCALES, *_observations(300, 2, 65))


def gp_cho_solve_gradient() -> Workload:
    """The gradient of a likelihood written with `cho_solve` and a matrix product for distances."""

    def evidence(log_scales, x, y):
        length, signal, noise = jnp.exp(log_scales)
        squares = jnp.sum((z := x / length) ** 2, 1)
        k = signal * jnp.exp(z @ z.T - 0.5 * (squares[:, None] + squares)) + noise * jnp.eye(len(x))
        factor = cho_factor(k)
        return -0.5 * y @ cho_solve(factor, y) - jnp.log(jnp.diag(factor[0])).sum()

    return jax.value_and_grad(evidence), (_SCALES, *_observations(500, 5, 66))


def gp_on_a_grid() -> Workload:
    """A Kronecker-structured posterior mean on a 90 x 70 grid, from two eigendecompositions."""

    def mean(log_scales, x, z, y):
        kernels = [_squared_exponential(log_scales, each, each) for each in (x, z)]
        (a, u), (b, v) = map(jnp.linalg.eigh, kernels)
        spectrum = a[:, None] * b
        return u @ (spectrum / (spectrum + jnp.exp(log_scales[2])) * (u.T @ y @ v)) @ v.T

    x, z = (np.linspace(0, n / 2, n)[:, None] for n in (90, 70))
    return mean, (_SCALES, x, z, np.random.default_rng(67).normal(size=(90, 70)))


def gmres_dense() -> Workload:
    """Two cycles of GMRES(30), with Givens rotations, on an integral equation of order 500."""

    def solve(t, b):
        a = jnp.eye(len(t)) + 0.08 * jnp.sin(40 * t[:, None] * t**2) / (1 + abs(t[:, None] - t))
        return gmres(a, b, tol=0.0, restart=30, maxiter=2, solve_method="incremental")[0]

    return solve, (np.linspace(0, 4, 500), np.random.default_rng(68).normal(size=500))


def cgls() -> Workload:
    """25 steps of conjugate gradients on the normal equations of a 3,000 x 300 problem."""

    def solve(x, y):
        return cg(lambda w: x.T @ (x @ w) + 0.1 * w, x.T @ y, tol=0.0, maxiter=25)[0]

    return solve, _regression(3000, 300, 69)


def randomized_svd() -> Workload:
    """The leading singular values of a 4,000 x 500 matrix, by subspace iteration with QR."""

    def values(a, sketch):
        q = jnp.linalg.qr(a @ sketch)[0]
        for _ in range(2):
            q = jnp.linalg.qr(a @ jnp.linalg.qr(a.T @ q)[0])[0]
        return jnp.linalg.svd(q.T @ a, compute_uv=False)

    rng = np.random.default_rng(70)
    return values, (rng.normal(size=(4000, 500)) / np.arange(1, 501), rng.normal(size=(500, 24)))


def alternating_least_squares() -> Workload:
    """Five sweeps that complete a 300 x 200 matrix at rank 12: a solve for each row and column."""

    def complete(ratings, seen, items):
        def fit(others, ratings, seen):
            gram = (others.T * seen) @ others + 0.5 * jnp.eye(12)
            return jnp.linalg.solve(gram, others.T @ (seen * ratings))

        def sweep(_, items):
            users = jax.vmap(fit, (None, 0, 0))(items, ratings, seen)
            return jax.vmap(fit, (None, 1, 1))(users, ratings, seen)

        return lax.fori_loop(0, 5, sweep, items)

    rng = np.random.default_rng(71)
    seen = (rng.uniform(size=(300, 200)) < 0.3).astype(float)
    return complete, (rng.normal(size=(300, 200)), seen, rng.normal(size=(200, 12)))


def batched_svd_eigh() -> Workload:
    """Polar rotations (SVD) and principal stresses (eigh) of 4000 3 x 3 matrices (float64)."""

    def stresses(f):
        u, s, vt = jnp.linalg.svd(f)
        stress = 2 * (f - u @ vt) @ f.T + (s.prod() - 1) * jnp.eye(3)
        return stress, jnp.linalg.eigvalsh(stress)

    return jax.vmap(stresses), (
        np.eye(3) + np.random.default_rng(21).normal(0, 0.15, (4000, 3, 3)),
    )


def bcoo_cg() -> Workload:
    """50 steps of CG on a BCOO graph Laplacian, 20,000 nodes, 180,000 entries (float64)."""
    n, rng = 20000, np.random.default_rng(23)
    i, j = np.repeat(np.arange(n), 4), rng.integers(0, n, 4 * n)
    w = rng.uniform(0.5, 1, 4 * n)
    degree = np.bincount(i, w, n) + np.bincount(j, w, n) + 0.5
    rows, columns = np.r_[i, j, np.arange(n)], np.r_[j, i, np.arange(n)]
    order = np.lexsort((columns, rows))
    indices = np.stack([rows, columns], 1)[order].astype(np.int32)

    def solve(data, indices, b):
        a = sparse.BCOO((data, indices), shape=(n, n), indices_sorted=True)
        return cg(lambda v: a @ v, b, tol=0.0, maxiter=50)[0]

    return solve, (np.r_[-w, -w, degree][order], indices, rng.normal(size=n))


def local_kriging() -> Workload:
    """Leave-one-out kriging in 256 neighbourhoods of 48 points: a batch of inverses (float64)."""

    def residuals(x, y):
        k = jnp.exp(-0.5 * jnp.sum((x[:, None] - x) ** 2, -1)) + 0.1 * jnp.eye(len(x))
        inverse = jnp.linalg.inv(k)
        return inverse @ y / jnp.diag(inverse)

    rng = np.random.default_rng(30)
    return jax.vmap(residuals), (rng.normal(size=(256, 48, 2)), rng.normal(size=(256, 48)))
