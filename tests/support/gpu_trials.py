"""Programs that take every GPU algorithm in turn, over awkward extents, with their results."""

import contextlib
import functools
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support import gpus, native, quantized
from tensorweld.cached import cached_property
from tensorweld.frontends.layers import attention
from tensorweld.ir import ops
from tensorweld.schedule.choices import choosing

normal = native.normal
REDUCTIONS = "lane", "wave", "block", "block_strided", "block_tile", "block_batch", "split"


def forcing(kind, schedule):
    """Stages are taken apart, so that each is asked about."""
    forced = {"fused": {"algorithm": "stages"}, kind: schedule}
    return choosing(lambda choice: forced.get(choice.kind))


def assert_close(results, expected, rtol=3e-5, is_relative=False):
    for actual, wanted in zip(results, expected, strict=True):
        actual = actual.reshape(-1).view(wanted.dtype).reshape(wanted.shape)
        if wanted.dtype.kind in "fc":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) * (not is_relative)
            np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=rtol * scale)
        else:
            np.testing.assert_array_equal(actual, wanted)


@dataclass(frozen=True)
class Trial:
    function: object
    inputs: tuple
    runs: str
    """An algorithm that the program must be found to use."""
    kind: str = ""
    """The kind of choice that `runs` and `knobs` are forced for, if there is one."""
    knobs: dict = field(default_factory=dict)
    numerics: str = "default"
    build: object = native.graph_of
    rtol: float = 3e-5
    launches: str = ""
    """The algorithm that is launched, where `runs` turns into another."""
    is_large: bool = False
    """It takes the paths of a large program."""
    is_relative: bool = False
    """The tolerance is of each element, and not of the largest."""

    @cached_property
    def graph(self):
        return self.build(self.function, *self.inputs)

    @cached_property
    def expected(self):
        return self.graph.main.evaluate(*self.inputs)

    def lower(self, device):
        schedule = {"algorithm": self.runs, **self.knobs}
        with (
            forcing(self.kind, schedule) if self.kind else choosing(lambda choice: None),
            gpus.as_if_large() if self.is_large else contextlib.nullcontext(),
        ):
            program = gpus.lower(self.graph, device, self.numerics)
        assert (self.launches or self.runs) in gpus.algorithms(program)
        return program

    def check(self, results):
        assert_close(results, self.expected, self.rtol, self.is_relative)


def integers(high, *shape, low=0, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _row_statistics(x, y, z):
    return jnp.tanh(x.sum(-1) + 1), y.argmax(0), z.max((0, 2))


def _other_types(x, y, z, w):
    return (x > -2).all(1), y.sum(dtype=jnp.int8), z.sum(1), (w[:, None] * w[:3]).sum(-1)


def _reductions():
    ties = integers(9, 131, 7).astype(np.float32)
    ties[77, 2] = np.nan
    floats = normal(3, 5, 67), ties, normal(5, 3, 52)
    others = normal(33, 9), integers(99, 1031, dtype=np.int8), normal(1, 257, dtype=np.float64)
    for name in REDUCTIONS:
        yield f"{name}-floats", Trial(_row_statistics, floats, name, "reduction")
        yield f"{name}-types", Trial(_other_types, (*others, integers(9, 7, 40)), name, "reduction")
    yield "split-long", Trial(lambda x: x.sum(), (normal(70001) + 1,), "split")
    blocked = Trial(lambda x: x.sum(1), (normal(2, 9001) + 1,), "lane", "reduction")
    yield "lane-in-blocks", blocked
    yield "lane-strict", Trial(lambda x: x.sum(1), (normal(9, 301),), "lane", numerics="strict")

    def last_nonzero(x):
        return lax.reduce(x, np.int32(0), lambda a, b: jnp.where(b == 0, a, b), (1,))

    yield "lane-any-body", Trial(last_nonzero, (integers(3, 9, 301),), "lane")


def _scans():
    def scans(x, y, z):
        return x.cumsum(1), lax.cummax(y, 0, reverse=True), z.cumsum()

    inputs = normal(3, 301), normal(70, 5), integers(99, 1500)
    yield "scan-lane", Trial(scans, inputs, "lane", "scan")
    yield (
        "scan-lane-in-blocks",
        Trial(lambda x: x.cumsum(1), (normal(2, 4201) + 1,), "lane", "scan"),
    )
    yield "scan", Trial(scans, inputs, "scan", "scan")
    yield "scan-split", Trial(scans, inputs, "scan", "scan", {"parts": 7})


def _products():
    def layer(x, w, b):
        return jax.nn.relu(x @ w + b)

    def convolve(x, w):
        dims = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), dims, 2)

    def gated(x, gate, up):
        return jax.nn.silu(jnp.einsum("bmk,bnk->bmn", x, gate)) * jnp.einsum("bmk,bnk->bmn", x, up)

    inputs = normal(67, 35), normal(35, 45), normal(45)
    yield "tiled", Trial(layer, inputs, "tiled")
    yield "tiled-strict", Trial(layer, inputs, "tiled", numerics="strict")
    yield "tiled-split", Trial(layer, inputs, "tiled", "reduction", {"parts": 2})
    yield "tiled-convolution", Trial(convolve, (normal(2, 7, 5, 6), normal(3, 2, 3, 34)), "tiled")
    inputs = normal(2, 17, 19), normal(2, 21, 19), normal(2, 21, 19) + 1
    yield "tiled-gated", Trial(gated, inputs, "tiled")


def _fused():
    def norms(x, y):
        centred = y - y.mean(0)
        return jax.nn.softmax(x), centred * lax.rsqrt((centred**2).mean(0))

    def elements(u, d):
        return jnp.einsum("eij,ki->ekj", jnp.sin(jnp.einsum("eij,kj->eik", u, d)), d)

    def sampling(x):
        weights = jnp.exp(x - x.max(1, keepdims=True)).cumsum(1)
        return (weights < 0.5 * weights[:, -1:]).sum(1), weights

    def iterate(x):
        def step(state):
            return state[0] + 1, jnp.roll(state[1], 1) * 0.5 + state[1].mean() * 0.1

        n, x = lax.while_loop(lambda state: abs(state[1]).max() > 0.1, step, (0, x))
        return lax.switch(n % 2, [jnp.sin, jnp.cos], lax.fori_loop(0, 11, lambda i, y: y + i, x))

    yield "fused-norms", Trial(norms, (normal(37, 131), normal(33, 75)), "fused")
    yield "fused-long-rows", Trial(jax.nn.softmax, (normal(5, 1031),), "fused")
    yield "fused-elements", Trial(elements, (normal(71, 5, 5), normal(5, 5)), "fused")
    yield "fused-scan", Trial(sampling, (normal(9, 301),), "fused")
    yield "loops", Trial(iterate, (normal(301),), "loop")
    vectors = Trial(lambda x, y: x * 2 + y[:, None], (normal(130, 132), normal(130)), "map")
    yield "map-vectors", vectors
    inputs = normal(2, 33, 70), normal(2, 70, 33)
    yield "map-transposed", Trial(lambda x, y: x.swapaxes(1, 2) + y, inputs, "transpose")


def _control_flow():
    def stepping(x):
        """Its carries change places, a branch swaps one, and its history is too large to move."""

        def step(state, _):
            x, y = state
            z = lax.cond(x[0] > y[1], lambda: jnp.roll(x, 1) * 0.5 + y.mean(), lambda: x)
            return (y, z), z

        return lax.scan(step, (x, x[::-1]), length=40)

    def relaxing(x):
        def step(state):
            n, x, y = state
            y = lax.cond(n % 3 == 0, lambda: jnp.roll(y, 1) + 1, lambda: y)
            return n + 1, jnp.roll(x, 1) * 0.5, y

        ends = (lax.while_loop(lambda s, n=n: s[1].max() > n, step, (0, x, x)) for n in (0.9, 0.45))
        return [*ends], lax.fori_loop(0, 35, lambda i, y: jnp.roll(y, i) - y[0], x)

    def clamping(x, y):
        """On sm_90, some releases of ptxas miscompile a comparison of a clamped integer."""

        def step(at, y):
            pair = lax.dynamic_slice(y, [2 * at], [2], allow_negative_indices=False) + x[0] - at
            return lax.dynamic_update_slice(y, pair, [2 * at], allow_negative_indices=False)

        clamped = jnp.where(x < 0, 0, jnp.where(x > 2, 2, x))
        return jnp.where(clamped != 2, y, -x) + clamped, lax.fori_loop(0, x[8], step, y[:4])

    yield "clamps", Trial(clamping, (np.arange(-3, 6, dtype=np.int32), integers(99, 9)), "loop")
    yield "loop-swaps", Trial(stepping, (normal(301),), "loop")
    yield "predicated", Trial(relaxing, (normal(301),), "set_state", is_large=True)

    def attend(q, k, v, bias):
        scores = jnp.einsum("qghd,kgd->ghqk", q, k) * 0.25 + bias
        is_seen = jnp.arange(45) >= jnp.arange(19)[:, None] * 2  # some rows see no key at first
        return jnp.einsum("ghqk,kge->qghe", jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)), v)

    inputs = normal(19, 2, 2, 5), normal(45, 2, 5), normal(45, 2, 18), normal(19, 45)
    heads = tuple(normal(1, 18, 2, 6) * n for n in (1, 2, 3))
    yield "attention-of-jax", Trial(jax.nn.dot_product_attention, heads, "attention", is_large=True)
    yield "attention-online", Trial(attend, inputs, "attention", is_large=True)


def _scatters():
    def scatters(x, at, u, rows, v):
        return x.at[at].add(u), x.at[at].max(u), rows.at[at % 7].add(v)

    def overwrite(x, at, u):
        dims = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter(x, at[:, None], u, dims), x.at[at].apply(lambda y: y * 3 + 1)

    at = integers(26, 301, low=-30)
    floats = normal(23), at, normal(301), normal(7, 3), normal(301, 3)
    whole = tuple((x * 9).astype(np.int32) if x is not at else x for x in floats)
    for name in ("serial", "sorted"):
        yield f"scatter-{name}", Trial(scatters, floats, name, "scatter", numerics="strict", rtol=0)
        inputs = whole[0], at, integers(99, 301, 3)
        yield f"scatter-{name}-any-body", Trial(overwrite, inputs, name, "scatter")

    def assemble(x, at):
        return lax.fori_loop(0, 40, lambda i, y: (y / 9).at[at].add(y[at] / (9 + i)), x)

    inputs = normal(23), np.sort(abs(at)), normal(301)
    in_order = Trial(lambda x, at, u: x.at[at].add(u), inputs, "sorted", "scatter", is_large=True)
    yield "scatter-in-order", in_order
    yield "scatter-out-of-order", replace(in_order, inputs=floats[:3])
    yield "scatter-in-a-loop", Trial(assemble, floats[:2], "sorted", "scatter")
    yield "scatter-atomic", Trial(scatters, whole, "atomic", "scatter")
    few = floats[0], at[:70], floats[2][:70], floats[3], floats[4][:70]
    yield "scatter-matched", Trial(scatters, few, "matched", "scatter", numerics="strict", rtol=0)
    inputs = whole[0], at[:70], integers(99, 70, 3)
    yield "scatter-matched-any-body", Trial(overwrite, inputs, "matched", "scatter")

    def replaced(x, at, u, rows, v):
        return x.at[at].set(u), rows.at[at % 9].set(v), *overwrite(x, at, v)[:1]

    yield "scatter-priority", Trial(replaced, floats, "atomic", "scatter", rtol=0)

    def extremes(x, at, u):
        return x.at[at].add(u), x.at[at].max(u), x.at[at].min(u), x.at[at].set(u)

    for dtype in np.float32, np.float64:
        info, u, targets = np.finfo(dtype), normal(301, dtype=dtype), np.arange(301) % 19
        scales = np.array([info.tiny * 2**20, info.max / 64, 1e-9, 1e9, *[1] * 15], dtype)
        u *= scales[targets]
        u[[4, 5, 6, 25, 7]], u[targets == 8] = [np.inf, -np.inf, np.inf, -np.inf, np.nan], -0.0
        inputs = np.zeros(23, dtype), targets, u
        trial = Trial(extremes, inputs, "atomic", "scatter", rtol=300 * info.eps, is_relative=True)
        yield f"scatter-atomic-{info.dtype}", trial
    wide = tuple(x.astype(np.int64) << 31 if x is not at else x for x in whole)
    yield "scatter-atomic-int64", Trial(extremes, wide[:3], "atomic", "scatter")
    yield "scatter-masked", Trial(scatters, floats, "masked", "scatter", launches="block")


def _sorts_and_transforms():
    def sorts(x, y):
        return jnp.sort(x), *lax.sort((y, jnp.arange(y.size).reshape(y.shape)), dimension=0)

    inputs = integers(99, 19, 13), integers(9, 33, 3, dtype=np.float64)
    yield "sort-tiles", Trial(sorts, inputs, "sort_tiles")
    yield "sort-merge", Trial(jnp.sort, (integers(999, 4201),), "sort_merge")
    yield "sort-top", Trial(lambda x: lax.top_k(x, 5), (normal(2, 2051),), "sort_merge")
    signals = normal(7, 96) + 1j * normal(96), normal(2 * 3 * 11, 7, dtype=np.float64)
    yield "fft", Trial(lambda x, y: (jnp.fft.fft(x), jnp.fft.rfft(y, axis=0)), signals, "fused")


def _language_models():
    gate, up = (quantized.Matrix(37, 160, seed=seed) for seed in (0, 1))
    down = quantized.Matrix(160, 37, zeros=np.uint8)

    def block(x, rounds):
        gated = gate.times(x, rounds)
        return x + down.times(gated * ops.Logistic(gated) * up.times(x, rounds), False)

    def trial(tokens, rounds, *how):
        function = functools.partial(block, rounds=rounds)
        return Trial(function, (normal(tokens, 160),), *how, build=quantized.graph_on)

    yield "int4-wave", trial(1, True, "wave", "reduction")
    yield "int4-floats", trial(1, False, "block", "reduction")
    yield "int4-tokens", trial(3, True, "block_tile", "reduction")
    wide = quantized.Matrix(96, 800)
    yield "prologue", Trial(wide.times, (normal(1, 800),), "wave", build=quantized.graph_on)
    yield "int4-tiled", trial(19, True, "tiled", "reduction")
    for tokens, *how in [(1, "fused"), (17, "tiled"), (2, "split", "reduction")]:
        yield f"attention-{how[0]}", attention_trial(tokens, 2, *how)


def attention_trial(tokens, heads, *how):
    """The caches have 75 rows filled, and NaN in the rest."""

    def attend(query, keys, values, starts):
        cache = attention.Cache(keys, values)
        return attention.cached_attention(query, cache, starts, attention.Scoring())

    keys, values = normal(1, heads, 160, 16), normal(1, heads, 160, 16) + 1
    keys[:, :, 75:] = values[:, :, 75:] = np.nan
    inputs = normal(1, 2 * heads, tokens, 16), keys, values, np.array([75 - tokens], np.int32)
    return Trial(attend, inputs, *how, build=quantized.graph_on)


_GROUPS = (
    _reductions,
    _scans,
    _products,
    _fused,
    _control_flow,
    _scatters,
    _sorts_and_transforms,
    _language_models,
)
TRIALS = {name: trial for group in _GROUPS for name, trial in group()}
