"""The functions of `sweep.py`. A parameter's name says which operand it gets: see `operand`."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import grad, lax, nn, random
from jax.experimental import sparse

FUNCTIONS: dict[str, Callable[..., Any]] = {}
DENSE: set[str] = set()
"""Those whose time is in products, convolutions or factorizations."""
SINGLE_PRECISION = {"nn.dot_product_attention"}
"""JAX computes a part of these in f32, whatever the operands."""


def operand(name: str, n: int, rng: np.random.Generator) -> np.ndarray:
    """It has about n elements, unless it is small by nature."""
    rows, side, order = round((n / 3) ** 0.5), round((n / 12) ** 0.5), round(n**0.5 / 2)
    match name:
        case "v" | "w":
            return rng.normal(size=n)
        case "p":
            return rng.uniform(0.05, 0.95, n)
        case "g" | "h":
            return rng.uniform(1.1, 5, n)
        case "ascending":
            return np.sort(rng.normal(size=n))
        case "few":
            return rng.normal(size=9)
        case "m" | "k":
            return rng.normal(size=(rows, 3 * rows))
        case "row":
            return rng.normal(size=3 * rows)
        case "points" | "others":
            return rng.normal(size=(n // 3, 3))
        case "im":
            return rng.normal(size=(4, side, side, 3))
        case "spd":
            x = rng.normal(size=(order, order))
            return x @ x.T / order + np.eye(order)
        case "i" | "j":
            return rng.integers(0, n, n, np.int32)
        case "bins":
            return rng.integers(0, 100, n, np.int32)
        case "segments":
            return np.sort(rng.integers(0, n // 8, n, np.int32))
        case "lines":
            return rng.integers(0, rows, rows, np.int32)
        case "coo":
            return np.stack(np.divmod(np.sort(rng.choice(n * n // 64, n, False)), n // 8), 1)
        case "t":
            return np.int32(7)
        case "b":
            return rng.uniform(size=n) < 0.5
        case "seed":
            return rng.integers(0, 1000, (), np.int32)
    raise KeyError(name)


def add(names: str, call: Callable[..., Any], dense: bool = False) -> None:
    """`call` takes the function and then operands. The first name is a prefix, under `jax`."""
    prefix, *functions = names.split()
    for name in functions:
        path = f"{prefix}.{name}".partition(":")[0]
        function = pkgutil.resolve_name(f"jax.{path}")
        FUNCTIONS[f"{prefix}.{name}"] = partial(call, function)
        if dense:
            DENSE.add(f"{prefix}.{name}")


def _like(f: Any, seed: Any, *args: Any, x: Any) -> Any:
    return f(random.key(seed), *args, shape=x.shape, dtype=x.dtype)


def _bcoo(v: Any, coo: Any) -> Any:
    return sparse.BCOO((v, coo.astype(jnp.int32)), shape=(v.size // 8,) * 2, indices_sorted=True)


add(
    """numpy abs arcsinh arctan cbrt ceil cos cosh exp exp2 expm1 i0 isfinite nan_to_num round sign
    sin sinc sinh square tanh frexp modf spacing sum mean var std max ptp argmax nanmean nanvar
    nanmax nanargmin nansum count_nonzero cumsum nancumsum sort argsort median nanmedian diff
    ediff1d gradient flip trapezoid unwrap linalg.norm angle""",
    lambda f, v: f(v),
)
add("numpy arccos arcsin arctanh tan cumprod nancumprod prod", lambda f, p: f(p))
add("numpy arccosh log log10 log1p log2 sqrt reciprocal", lambda f, g: f(g))
add(
    """numpy add divide arctan2 hypot copysign fmax logaddexp logaddexp2 heaviside isclose
    nextafter vdot append average:weighted allclose""",
    lambda f, v, g: f(v, weights=g) if f is jnp.average else f(v, g),
)
add("numpy power float_power remainder fmod floor_divide divmod", lambda f, g, h: f(g, h))
add("numpy gcd lcm bitwise_xor floor_divide:int remainder:int", lambda f, i, j: f(i, j + 1))
add("numpy bitwise_count sort:int argsort:int cumsum:int", lambda f, i: f(i))
add("numpy all any packbits cumsum:bool argmax:bool", lambda f, b: f(b))
for axis in 0, 1:
    names = "sum mean var max argmin cumsum sort argsort median flip linalg.norm diff"
    add("numpy " + f":{axis} ".join([*names.split(), ""]), lambda f, m, *, a=axis: f(m, axis=a))
    add(f"numpy roll:{axis}", lambda f, m, t, *, a=axis: f(m, t, a))
    add(f"numpy repeat:{axis}", lambda f, m, *, a=axis: f(m, 3, a))
    add(f"numpy take:{axis}", lambda f, m, lines, *, a=axis: f(m, lines, a))
    add(f"numpy concatenate:{axis} stack:{axis}", lambda f, m, k, *, a=axis: f([m, k], a))
    add(f"numpy percentile:{axis}", lambda f, m, *, a=axis: f(m, jnp.array([10.0, 90]), a))
    add(f"nn softmax:{axis} log_softmax:{axis} logsumexp:{axis}", lambda f, m, *, a=axis: f(m, a))
    add(f"lax cummax:{axis} cumlogsumexp:{axis}", lambda f, m, *, a=axis: f(m, a))
add(
    """numpy transpose rot90 tril triu diagonal trace fft.fftshift fft.fft fft.rfft fft.fft2
    fft.rfft2 fft.irfft fft.hfft""",
    lambda f, m: f(m),
)
add("numpy fft.fft:long fft.rfft:long fft.ifft", lambda f, v: f(v))
add("numpy fft.fftn fft.rfftn", lambda f, im: f(im, axes=(1, 2)))
add("numpy fft.fft:prime", lambda f, m: f(m.reshape(-1)[: m.size // 1009 * 1009].reshape(-1, 1009)))
add(
    "numpy cross column_stack",
    lambda f, points, others: f(points, others) if f is jnp.cross else f([points, others]),
)
add(
    "numpy sum:last linalg.norm:last argmax:last sort:last cumsum:last",
    lambda f, points: f(points, axis=1),
)
add("numpy mean:first max:first cumsum:first", lambda f, points: f(points, axis=0))
for mode in ["constant", "edge", "reflect", "wrap", "linear_ramp", "mean"]:
    add(f"numpy pad:{mode}", lambda f, m, *, mode=mode: f(m, 5, mode))
add(
    "numpy where select", lambda f, b, v, w: f(b, v, w) if f is jnp.where else f([b, v > w], [v, w])
)
add("numpy clip", lambda f, v: f(v, -1, 1))
add("numpy tile", lambda f, m: f(m, (2, 2)))
add("numpy resize", lambda f, v: f(v, (3, v.size - 1)))
add("numpy roll", lambda f, v, t: f(v, t))
add("numpy take", lambda f, v, i: f(v, i))
add("numpy take_along_axis", lambda f, m, lines: f(m, lines[:, None], 1))
add("numpy put", lambda f, v, i, w: f(v, i, w[i], inplace=False))
add("numpy put_along_axis", lambda f, m, lines: f(m, lines[:, None], 1, 1, inplace=False))
add("numpy place", lambda f, v, b, few: f(v, b, few, inplace=False))
add("numpy fill_diagonal", lambda f, m: f(m, 2, inplace=False))
add("numpy choose", lambda f, bins, v, w, p: f(bins % 3, [v, w, p], mode="clip"))
add("numpy insert", lambda f, v, t: f(v, t, 1))
add("numpy delete", lambda f, v, t: f(v, t[None], assume_unique_indices=True))
add("numpy repeat:counts", lambda f, v, bins: f(v, bins % 3, total_repeat_length=v.size))
add("numpy nonzero flatnonzero argwhere", lambda f, b: f(b, size=b.size // 2))
add("numpy compress extract", lambda f, b, v: f(b, v, size=b.size // 2))
add("numpy unique unique_counts unique_inverse", lambda f, i: f(i, size=i.size))
add("numpy union1d intersect1d setxor1d", lambda f, i, j: f(i, j, size=i.size))
add("numpy isin", lambda f, i, j: f(i, j[:50]))
add("numpy isin:sorting", lambda f, i, j: f(i, j, method="binary_search"))
add("numpy searchsorted", lambda f, ascending, v: f(ascending, v))
add("numpy searchsorted:sorting", lambda f, ascending, v: f(ascending, v, method="sort"))
add("numpy digitize", lambda f, v, few: f(v, jnp.sort(few)))
add("numpy interp", lambda f, v, w: f(v, jnp.linspace(-5, 5, 200, dtype=v.dtype), w[:200]))
add("numpy bincount", lambda f, bins, v: f(bins, v, length=100))
add("numpy bincount:long", lambda f, i: f(i, length=i.size))
add("numpy histogram", lambda f, v: f(v, 64, (-4, 4)))
add("numpy histogram2d", lambda f, v, w: f(v, w, 16, [(-4, 4)] * 2))
add("numpy lexsort", lambda f, bins, v: f((v, bins)))
add("numpy partition argpartition", lambda f, m: f(m, 10))
add("numpy quantile nanquantile", lambda f, v: f(v, 0.3))
add("numpy polyval", lambda f, few, v: f(few, v))
add("numpy vander", lambda f, v: f(v, 5))
add("numpy piecewise", lambda f, v: f(v, [v < 0, v > 1], [jnp.sin, jnp.exp, 0]))
add("numpy outer kron meshgrid", lambda f, row: f(row, row[::3]))
add("numpy diag", lambda f, row: f(row))
add("numpy ldexp", lambda f, v, bins: f(v, bins % 8))
add("numpy unravel_index", lambda f, i: f(i, (i.size, 7, 5)))
add("numpy unpackbits", lambda f, bins: f(bins.astype(jnp.uint8)))
add("numpy transpose:channels", lambda f, im: f(im, (0, 3, 1, 2)))
add("numpy maximum.accumulate add.accumulate", lambda f, m: f(m))
add("numpy add.reduceat", lambda f, m, lines: f(m, jnp.sort(lines[:8])))
add("numpy convolve correlate polymul", lambda f, v, few: f(v, few), True)
add("numpy cov corrcoef linalg.qr linalg.svdvals linalg.pinv", lambda f, m: f(m[::3]), True)
add("numpy matvec", lambda f, m, row: f(m, row), True)
add("numpy matmul:bool", lambda f, m, k: f(m > 1, k.T > 1), True)
add("numpy inner", lambda f, m, k: f(m, k), True)
add("numpy.linalg inv cholesky slogdet eigvalsh", lambda f, spd: f(spd), True)
add("numpy polyfit", lambda f, v, w: f(v, w, 3), True)

add("lax erf erfc logistic cummin cumsum", lambda f, v: f(v))
add("lax cumlogsumexp cummax:reverse", lambda f, v: f(v, reverse=f is lax.cummax))
add("lax rsqrt lgamma digamma bessel_i0e bessel_i1e", lambda f, g: f(g))
add("lax clz population_count", lambda f, i: f(i))
add("lax top_k", lambda f, m: f(m, 8))
add("lax approx_max_k", lambda f, m: f(m, 8)[0])  # the order of ties is unspecified
add("lax top_k:long", lambda f, v: f(v, 100))
add("lax sort_key_val", lambda f, v, w: f(v, w))
add("lax reduce_precision", lambda f, v: f(v, 5, 7))
add("lax pad", lambda f, m: f(m, jnp.zeros((), m.dtype), [(1, 1, 1), (0, 2, 1)]))
add("lax slice", lambda f, m: f(m, (0, 1), m.shape, (1, 2)))
add("lax dynamic_slice", lambda f, v, t: f(v, [t], [v.size // 2]))
add("lax dynamic_update_slice", lambda f, v, w, t: f(v, w[::2], [t]))
add("lax associative_scan", lambda f, v: f(jnp.add, v))
add(
    "lax associative_scan:affine",
    lambda f, p, v: f(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (p, v)),
)
add("lax scan", lambda f, v: f(lambda c, x: (c / 2 + x,) * 2, v[0], v))
add(
    "lax fori_loop:dynamic",
    lambda f, v, t: f(0, v.size - t, lambda n, x: x / 2 + jnp.sin(v[n]), v[0]),
)
add("lax map", lambda f, m: f(nn.softmax, m))
add("lax fori_loop", lambda f, v, i: f(0, v.size // 8, lambda n, x: x.at[i[n]].add(x[n] / 2), v))
add("lax switch", lambda f, t, v: f(t % 3, [jnp.sin, jnp.exp, jnp.cumsum], v))
for name, init, op in ("max", -np.inf, lax.max), ("sum", 0.0, lax.add):
    add(
        f"lax reduce_window:{name}",
        lambda f, im, *, a=(init, op): f(im, *a, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    )
    add(
        f"lax reduce_window:long-{name}", lambda f, v, *, a=(init, op): f(v, *a, [100], [1], "SAME")
    )
add(
    "lax conv_general_dilated_patches",
    lambda f, im: f(im.mT.swapaxes(1, 2), (3, 3), (1, 1), "SAME"),
    True,
)
add("lax linalg.tridiagonal_solve", lambda f, p, g, v: f(p / 2, g, p / 2, v[:, None]), True)
add("ops segment_sum segment_max segment_prod", lambda f, p, segments: f(p, segments, p.size // 8))
add("ops segment_sum:rows segment_min", lambda f, m, lines: f(m, lines, len(m)))
add("ops segment_sum:unsorted", lambda f, v, i: f(v, i, v.size))

add(
    """nn relu relu6 sigmoid softplus soft_sign silu log_sigmoid leaky_relu hard_sigmoid hard_silu
    hard_tanh elu celu selu gelu mish squareplus sparse_plus softmax logsumexp""",
    lambda f, v: f(v),
)
add("nn standardize", lambda f, m: f(m))
add("nn glu", lambda f, m: f(m[:, : m.shape[1] // 2 * 2]))
add("nn softmax:short log_softmax:short", lambda f, points: f(points))
add("nn one_hot", lambda f, bins: f(bins % 10, 10))
add("nn dot_product_attention", lambda f, m, k: f(*[x[:, None, :64] for x in (m, k, k)]), True)

add("scipy.special erfinv logit ndtri entr spence", lambda f, p: f(p))
add("scipy.special ndtr log_ndtr expit i0 i1 fresnel", lambda f, v: f(v))
add("scipy.special gamma gammaln factorial", lambda f, g: f(g))
add("scipy.special exp1 expi sici", lambda f, g: f(g[: g.size // 30]))
add("scipy.special beta betaln xlogy xlog1py rel_entr kl_div poch", lambda f, g, h: f(g, h))
add("scipy.special gammainc gammaincc zeta", lambda f, g, h: f(g[::8], h[::8]))
add("scipy.special betainc", lambda f, p: f(2.5, 1.5, p[::8]))
add("scipy.special hyp1f1", lambda f, g, h, p: f(g[::30], h[::30], p[::30]))
add("scipy.special polygamma", lambda f, g: f(1, g[::8]))
add("scipy.special multigammaln", lambda f, g: f(g + 1, 3))
add("scipy.special bessel_jn", lambda f, g: f(g[::8], v=3, n_iter=15))
add(
    """scipy.stats norm.logpdf norm.cdf norm.logsf cauchy.cdf laplace.cdf logistic.logpdf
    gumbel_r.logpdf rankdata sem""",
    lambda f, v: f(v),
)
add(
    "scipy.stats t.logpdf gamma.logpdf chi2.logpdf pareto.logpdf vonmises.logpdf",
    lambda f, g, h: f(g, h),
)
add("scipy.stats beta.logpdf", lambda f, p, g, h: f(p, g, h))
add("scipy.stats poisson.logpmf", lambda f, bins, g: f(bins, g))
add("scipy.stats binom.logpmf nbinom.logpmf", lambda f, bins, p: f(bins, 100, p))
add("scipy.stats truncnorm.logpdf", lambda f, p: f(p, 0, 1))
add("scipy.stats mode", lambda f, bins: f(bins))
add(
    "scipy.stats multivariate_normal.logpdf",
    lambda f, points: f(points, points[0], jnp.eye(3, dtype=points.dtype)),
)
add("scipy.stats gaussian_kde", lambda f, row: f(row[::3])(row))
add("scipy.fft dct idct dctn", lambda f, m: f(m))
add("scipy.signal fftconvolve", lambda f, v, w: f(v, w[:999]))
add("scipy.signal stft welch", lambda f, v: f(v)[-1])
add("scipy.signal detrend", lambda f, m: f(m), True)
add("scipy.signal convolve2d correlate2d", lambda f, m, few: f(m, few.reshape(3, 3), "same"), True)
add("scipy.ndimage map_coordinates", lambda f, m, g, h: f(m, [10 * g, 20 * h], 1))
add("scipy.cluster vq.vq", lambda f, points, few: f(points, few.reshape(3, 3)))
add("scipy.integrate trapezoid", lambda f, v, ascending: f(v, ascending))
add(
    "scipy.interpolate RegularGridInterpolator",
    lambda f, m, points: f([jnp.linspace(-6, 6, n, dtype=m.dtype) for n in m.shape], m)(
        points[:, :2]
    ),
)
add(
    "scipy.spatial transform.Rotation",
    lambda f, points, others: f.from_rotvec(points).apply(others),
)
add("scipy.linalg toeplitz", lambda f, row: f(row))
add("scipy.linalg block_diag", lambda f, m, k: f(m, k))
add("scipy.linalg expm lu", lambda f, spd: f(spd), True)

add(
    """random uniform normal exponential laplace logistic gumbel maxwell rademacher""",
    lambda f, seed, v: _like(f, seed, x=v),
)
add("random rayleigh pareto lognormal wald", lambda f, seed, g: _like(f, seed, g, x=g))
add("random gamma loggamma chisquare t", lambda f, seed, g: _like(f, seed, g[::8], x=g[::8]))
add("random beta f", lambda f, seed, g, h: _like(f, seed, g[::8], h[::8], x=g[::8]))
add("random truncated_normal", lambda f, seed, g: _like(f, seed, -g, g, x=g))
add("random bernoulli geometric", lambda f, seed, p: f(random.key(seed), p))
add("random poisson", lambda f, seed, g: f(random.key(seed), 4 * g[::8]))
add("random binomial", lambda f, seed, p: f(random.key(seed), 40, p[::8]))
add("random dirichlet", lambda f, seed, points: f(random.key(seed), 1 + points[::8] ** 2))
add("random randint", lambda f, seed, i: f(random.key(seed), i.shape, 0, 1000))
add("random bits", lambda f, seed, i: f(random.key(seed), i.shape))
add("random split", lambda f, seed, i: random.key_data(f(random.key(seed), i.size)))
add("random permutation", lambda f, seed, v: f(random.key(seed), v))
add("random permutation:rows categorical", lambda f, seed, m: f(random.key(seed), m))
add("random choice", lambda f, seed, v: f(random.key(seed), v, v.shape))
add("random choice:distinct", lambda f, seed, v, p: f(random.key(seed), v, (50,), False, p))

for method in ["nearest", "linear", "cubic", "lanczos3"]:
    for name, factor in ("up", 2), ("down", 0.5):
        add(
            f"image resize:{method}-{name}",
            lambda f, im, *, a=(factor, method): f(
                im, (4, *[int(im.shape[1] * a[0])] * 2, 3), a[1]
            ),
            method != "nearest",
        )
add(
    "image scale_and_translate",
    lambda f, im, p: f(im, im.shape, (1, 2), 1 + p[:2], p[2:4], "linear"),
    True,
)

for name, call in {
    "matvec": lambda v, coo, w: _bcoo(v, coo) @ w[: v.size // 8],
    "vecmat": lambda v, coo, w: w[: v.size // 8] @ _bcoo(v, coo),
    "matmat": lambda v, coo, w: _bcoo(v, coo) @ w[: v.size // 8 * 8].reshape(-1, 8),
    "csr_matvec": lambda v, coo, w: sparse.BCSR.from_bcoo(_bcoo(v, coo)) @ w[: v.size // 8],
    "sum": lambda v, coo: _bcoo(v, coo).sum(0).data,
    "sum_duplicates": lambda v, coo: _bcoo(v, coo // 2).sum_duplicates(v.size).data,
    "sort_indices": lambda v, coo: _bcoo(v, coo).T.sort_indices().data,
    "add": lambda v, w, coo: (_bcoo(v, coo) + _bcoo(w, coo).T).data,
    "fromdense": lambda m: sparse.BCOO.fromdense(jnp.maximum(m - 1, 0), nse=m.size // 4).data,
    "todense": lambda m, lines: sparse.BCOO(
        (m[:, 0], jnp.stack([lines] * 2, 1)), shape=m.shape
    ).todense(),
}.items():
    FUNCTIONS[f"sparse.{name}"] = call


def _windows(count: int, size: int, hop: int) -> Any:
    return hop * jnp.arange(count)[:, None] + jnp.arange(size)


for name, call in {
    "frames": lambda v: v[_windows(v.size // 16 - 4, 64, 16)],
    "overlap_add": lambda m: jnp.zeros(m.size, m.dtype).at[_windows(*m.shape, 16)].add(m),
    "periodic": lambda v: v[(jnp.arange(v.size) + 1) % v.size] - v,
    "diagonals": lambda m: jnp.stack([m.diagonal(k) for k in range(12)]),
    "add_columns": lambda m, lines: m.at[:, lines].add(m[:, : len(m)]),
    "add_complex": lambda v, w, i: jnp.zeros_like(v[::4] * 1j).at[i // 4].add(v + 1j * w),
    "components": lambda points: points.at[:, 1].multiply(-1).at[:, 2].add(points[:, 0]),
    "columns": lambda m, lines: m[:, lines],
    "asymmetry": lambda spd: (spd - spd.T / 2).sum(),
    "deposit": lambda v, bins: jnp.zeros((100, 100), v.dtype).at[bins, bins[::-1]].add(v),
    "by_columns": lambda m: lax.fori_loop(
        1, m.shape[1], lambda t, m: m.at[:, t].add(jnp.roll(m[:, t - 1], 1) / 2), m
    ),
    "homogeneous": lambda points: jnp.hstack([points, jnp.ones_like(points[:, :1])]),
}.items():
    FUNCTIONS[f"indexing.{name}"] = call


def in_loop(step: Callable[..., Any]) -> None:
    """A scan of `step(state, i, x)`, with a trip for every 1,000 elements of the state."""

    def loop(v: Any, i: Any, p: Any) -> Any:
        trips = i[: v.size // 1000], p[: v.size // 1000]
        return lax.scan(lambda state, xs: (step(state, *xs), None), v, trips)[0]

    FUNCTIONS[f"loop.{step.__name__}"] = loop


def reading(read: Callable[..., Any]) -> None:
    """A recurrence over `read(table, i)`, whose gradient updates the table."""

    def loop(v: Any, i: Any) -> Any:
        def trip(h: Any, at: Any) -> Any:
            return jnp.tanh(h + read(v, at).sum()), None

        return lax.scan(trip, v[0], i[: v.size // 1000])[0]

    FUNCTIONS[f"loop.{read.__name__}"] = loop


@in_loop
def guarded_store(s, i, x):
    return jnp.where(x < 0.5, s.at[i].set(-s[i]), s)


@in_loop
def guarded_add(s, i, x):
    return jnp.where(x < 0.5, s, s.at[i + jnp.arange(4) * 9].add(x))


@in_loop
def guarded_swap(s, i, x):
    return jnp.where(s[i] < x, s.at[i].set(s[i // 2]).at[i // 2].set(s[i]), s)


@in_loop
def either_store(s, i, x):
    return jnp.where(x < 0.5, s.at[i].set(x), s.at[i // 2].multiply(x))


@in_loop
def proposal(s, i, x):
    new = s.at[i].add(x)
    return jnp.where(new[i] * new[i // 2] < s[i] * s[i // 2], new, s)


@in_loop
def branched_store(s, i, x):
    return lax.cond(x < 0.5, lambda: s.at[i].set(x * s[i - 1]), lambda: s)


@in_loop
def added_to_zeros(s, i, x):
    return s + jnp.zeros_like(s).at[i].set(x)


@in_loop
def one_hot_add(s, i, x):
    return s + x * nn.one_hot(i, s.size, dtype=s.dtype)


@in_loop
def masked_store(s, i, x):
    return jnp.where(jnp.arange(s.size) == i, x, s)


@in_loop
def sparse_descent(s, i, x):
    return s - 0.125 * grad(lambda s: (s[i] - x) ** 2)(s)


@in_loop
def reshaped_store(s, i, x):
    rows = s[: s.size // 8 * 8].reshape(-1, 8)
    return jnp.where(x < 0.5, rows.at[i // 8].multiply(x), rows).reshape(-1)


@in_loop
def inner_loop(s, i, x):
    return lax.fori_loop(0, 3, lambda n, s: s.at[i // (n + 1)].add(x * s[i]), s)


@reading
def lookup(table, i):
    return table[i]


@reading
def window(table, i):
    return lax.dynamic_slice(table, [i], [16])


@reading
def several_lookups(table, i):
    return table[i // jnp.arange(1, 9)] * table[i - 1] + table[0]


@reading
def branched_lookup(table, i):
    return lax.cond(i % 3 == 0, lambda: table[i] ** 2, lambda: table[i // 2])


@reading
def nested_lookups(table, i):
    return lax.scan(lambda h, n: (jnp.sin(h + table[i // n]), None), table[i], jnp.arange(1, 21))[0]
