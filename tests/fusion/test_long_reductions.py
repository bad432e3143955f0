"""Long reductions, scans, windows and scatters do not stall, and keep their terms' order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support import native, toolchains
from support.programs_folds import BODIES, F8, make, reduction, scan, scatter, windows
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import simplify
from tensorweld.compiler.targets import TARGETS
from tensorweld.ir import ops
from tensorweld.ir.accumulation import chain_length, is_associative
from tensorweld.ir.ops import WindowAxis
from tensorweld.ir.types import BF16, C64, F16, F32, F64, I32

FOLDS = {
    "whole": ("logaddexp", BF16, (1031,), reduction(0)),
    "8 bits": ("hypot", F8, (300,), reduction(0)),
    "variadic": ("welford", F16, (3, 700), reduction(1)),
    "axes apart": ("affine", BF16, (40, 2, 30), reduction(0, 2)),
    "axes together": ("affine", F32, (2, 41, 31), reduction(1, 2), (2, 3)),
    "exact": ("matrix product", I32, (2051,), reduction(0), (1, 2, 3, 4)),
    "complex": ("complex product", C64, (600,), reduction(0)),
    "not associative": ("squares", BF16, (1000,), reduction(0)),
    "scan": ("affine", BF16, (2, 601), scan(1)),
    "scan backwards": ("affine", F32, (600, 2), scan(0, backwards=True)),
    "scan of monoids": ("sum and maximum", F16, (600,), scan(0)),
    "overlapping windows": ("affine", BF16, (900,), windows(WindowAxis(600, 2, 5, 3))),
    "windows apart": ("affine", F16, (1300, 3), windows(WindowAxis(600, 650), WindowAxis(2))),
    "window sums": ("sum", BF16, (900,), windows(WindowAxis(600, 100))),
    "crowded scatter": ("sum", BF16, (3000,), scatter(3, 2)),
    "scatter to a large table": ("affine", BF16, (1000, 2), scatter(20_000, 2), (2, 3)),
}


@functools.cache
def fold_named(name):
    return make(*FOLDS[name])


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("name", FOLDS)
def test_fold_matches_a_chain_in_f64(name, target):
    fold = fold_named(name)
    fold.check(TARGETS[target](fold.graph, Options(), None).run(*fold.inputs))


@pytest.mark.parametrize("name", ["whole", "scan", "scatter to a large table"])
def test_fold_on_a_device(name):
    toolchains.need_opencl()
    fold = fold_named(name)
    fold.check(TARGETS["opencl"](fold.graph, Options(), None).run(*fold.inputs))


@pytest.mark.parametrize("name", ["whole", "scan", "crowded scatter"])
def test_strict_numerics_keep_the_chain(name):
    fold = fold_named(name)
    results = native.run(fold.graph, fold.inputs, numerics="strict")
    for actual, chain in zip(results, fold.graph.main.evaluate(*fold.inputs), strict=True):
        assert actual.tobytes() == chain.tobytes()


def folds_in(graph, **options):
    nodes = simplify(graph, Options(), **options).all_nodes()
    return [node for node in nodes if isinstance(node, ops.Combining)]


@pytest.mark.parametrize("name", ["variadic", "exact", "complex", "scan", "overlapping windows"])
def test_a_tree_has_only_short_chains(name):
    assert max(map(chain_length, folds_in(fold_named(name).graph))) <= 512


def test_a_device_without_f64_is_given_none():
    for name in ("not associative", "crowded scatter"):
        graph = make(FOLDS[name][0], F32, (4000,), FOLDS[name][3]).graph
        assert [op.types[0].dtype for op in folds_in(graph)] == [F64]
        assert [op.types[0].dtype for op in folds_in(graph, has_f64=False)] == [F32]


@pytest.mark.parametrize("name", BODIES)
def test_which_bodies_are_associative(name):
    body = BODIES[name]
    main = make(name, body.dtypes[0], (999,), reduction(0)).graph.main
    op = main.results[0].op
    # Two terms of -inf would make a NaN of the softmax, which a chain from a number never meets.
    assert is_associative(op) == (name not in ("squares", "average", "softmax"))


@pytest.mark.parametrize(
    "body",
    [
        lambda total, x: total + jnp.abs(x),
        lambda total, x: jnp.where(jnp.isnan(x), total, total + x),
        lambda total, x: jnp.clip(total + x, -5000, 5000),
        lambda total, x: total + (x > 300),
    ],
)
def test_bodies_that_are_associative_only_on_tame_values_stay_chains(body):
    graph = native.graph_of(lambda x: lax.reduce(x, np.float32(0), body, (0,)), native.normal(999))
    assert [*map(chain_length, folds_in(graph))] == [999]


def test_a_backward_scan_starts_from_an_init_that_is_not_neutral():
    def first(x):
        return lax.reduce_window(x, 5, lambda a, b: jnp.where(a != 0, a, b), (9,), (1,), [(0, 8)])

    np.testing.assert_array_equal(tw.jit(first)(np.arange(9, dtype=np.int32)), [5] * 9)


def test_a_body_with_a_loop_does_not_stall():
    def slowly(a, b):
        return lax.fori_loop(0, (b > 0).astype(np.int32) * 2, lambda _, total: total + b / 2, a)

    x = np.ones(1024, jnp.bfloat16)
    assert tw.jit(lambda x: lax.reduce(x, np.zeros((), x.dtype), slowly, (0,)))(x) == 1024


MANY = 1 << 21
TENTH = float(np.float32(0.1))


def _sum_and_maximum(x):
    def body(p, q):
        return jnp.maximum(p[0], q[0]), p[1] + q[1]

    return sum(lax.reduce((x, x), (np.float32(0), np.float32(0)), body, (0,))) - TENTH


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: lax.cumlogsumexp(x)[-1], TENTH + np.log(MANY)),
        (lambda x: lax.reduce(x, np.float32(0), jnp.hypot, (0,)), TENTH * MANY**0.5),
        (lambda x: lax.reduce(x, np.float32(0), lambda a, b: a + b * b, (0,)), TENTH**2 * MANY),
        (lambda x: jax.ops.segment_sum(x, (x > 1).astype(np.int32), MANY)[0], TENTH * MANY),
        (lambda x: jnp.zeros(3).at[(x > 1).astype(np.int32)].subtract(x)[0], -TENTH * MANY),
        (_sum_and_maximum, TENTH * MANY),
    ],
)
def test_millions_of_equal_singles(function, expected):
    x = np.full(MANY, TENTH, np.float32)
    one, three = (tw.jit(function, threads=threads)(x) for threads in (1, 3))
    assert one == three
    assert float(one) == pytest.approx(expected, rel=1e-5)


def test_a_long_narrow_cumulative_sum_does_not_drift():
    x = np.full(MANY, 0.01, np.float16)
    expected = np.cumsum(x.astype(float)).astype(np.float16)
    np.testing.assert_array_equal(tw.jit(jnp.cumsum)(x), expected)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_many_windows_that_choose_one_element(target):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (600,), (1,), "VALID").sum()

    x = np.zeros(1199, jnp.bfloat16)
    x[599] = 1
    module = tw.parse(jax.jit(jax.grad(pooled)).lower(x).as_text())
    assert tw.compile(module, target=target)(x)[0][599] == 600


def test_constants_are_folded_without_stalling():
    def total():
        ones = jnp.ones(200, jnp.float8_e4m3fn)
        return jnp.zeros(2, ones.dtype).at[jnp.zeros(200, np.int32)].add(ones)

    (result,) = simplify(native.graph_of(total), Options()).results
    assert result.literal.array.tolist() == [192, 0]


@pytest.mark.parametrize(("dtype", "count"), [(jnp.bfloat16, 4096), (np.float32, 1 << 18)])
def test_xla_is_given_wide_accumulators(dtype, count):
    def totals(x):
        windows = lax.reduce_window(x, np.zeros((), dtype), lax.add, (count - 1,), (1,), "VALID")
        return windows, jax.ops.segment_sum(x, (x > 1).astype(np.int32), 1)

    x = np.full(count, 0.1, dtype)
    for total in tw.jit(totals, backend="xla")(x):
        np.testing.assert_allclose(np.asarray(total, float), float(x[0]) * count, rtol=1e-5)


_NORM = """
func.func @main(%x: tensor<{n}x{t}>, %start: tensor<{t}>) -> tensor<{t}> {{
  %r = linalg.reduce ins(%x : tensor<{n}x{t}>) outs(%start : tensor<{t}>) dimensions = [0]
    (%term: {t}, %total: {t}) {{
      %a = arith.mulf %total, %total : {t}
      %b = arith.addf %a, %term : {t}
      %c = math.sqrt %b : {t}
      linalg.yield %c : {t}
    }}
  return %r : tensor<{t}>
}}
"""


@pytest.mark.parametrize(("dtype", "count"), [(BF16, 4096), (F32, 1 << 20)])
def test_a_linalg_body_runs_in_order_without_stalling(dtype, count):
    module = tw.parse(_NORM.format(n=count, t=dtype))
    arguments = np.ones(count, dtype.numpy), np.zeros((), dtype.numpy)
    assert tw.compile(module)(*arguments)[0] == count**0.5
    assert tw.compile(module, numerics="strict")(*arguments)[0] != count**0.5


def test_a_few_updates_do_not_widen_a_large_table():
    def add(table, rows, updates):
        return table.at[rows].add(updates)

    table, updates = np.ones((4000, 64), jnp.bfloat16), np.full((40, 64), 2**-9, jnp.bfloat16)
    arguments = table, np.array([7] * 32 + [4000] * 8, np.int32), updates
    graph = native.graph_of(add, *arguments)
    values = (type_ for node in simplify(graph, Options()).nodes for type_ in node.types)
    assert max(type_.size for type_ in values if type_.dtype is F32) == updates.size
    expected = table.copy()
    expected[7] = 1.0625
    np.testing.assert_array_equal(native.run(graph, arguments, checked=True)[0], expected)


def test_a_large_scatter_takes_f64_only_for_a_crowded_element():
    def summed(x, rows, columns, terms):
        return x.at[rows, columns].add(terms)

    rng, count = np.random.default_rng(0), 1 << 19
    x, terms = np.zeros((256, 256), np.float32), np.full(count, 0.1, np.float32)
    spread = rng.integers(0, 256, (2, count), np.int32)
    spread[:, :2000] = 7
    program = native.load(native.graph_of(summed, x, *spread, terms), rewrites=True)
    chained = x.copy()
    np.add.at(chained, tuple(spread), terms)
    assert abs(program(x, *spread, terms)[0][7, 7] / chained[7, 7] - 1) < 1e-6
    for crowded in np.s_[::4], np.s_[3::4], np.s_[-count // 4 :]:
        places = spread.copy()
        places[:, crowded] = 9
        total = np.float32(0.1) * (places == 9).all(0).sum()
        np.testing.assert_allclose(program(x, *places, terms)[0][9, 9], total, 1e-6)
