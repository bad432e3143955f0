import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.native import check, normal

X = normal(512, 384)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.tanh(x.T.reshape(96, 4, 512)[::2, ::-1]) + 1,
        lambda x: jnp.pad(x, 1)[2:, 1:-1] + jnp.roll(x, 1, axis=1),
        lambda x: jnp.exp(x).sum(axis=1) * 2,
        lambda x: x.argmax(axis=1),
        jax.nn.softmax,
        layer_norm,
        lambda x: jax.nn.softmax(layer_norm(x)[:, None, :].reshape(16, 32, 384)),
    ],
)
@pytest.mark.parametrize("rewrites", [False, True])
def test_one_kernel_and_no_whole_temporary(function, rewrites):
    stats = check(function, X, rewrites=rewrites, threads=2)
    assert (stats.kernels, stats.copies) == (1, 0)
    assert stats.temp_bytes < X.nbytes // 8


def test_a_product_takes_its_epilogue():
    stats = check(lambda x, w, b: jax.nn.gelu(x @ w + b), X, normal(384, 16), normal(16))
    assert (stats.kernels, stats.allocs) == (1, 1)


def test_slices_of_one_product_are_summed_together():
    def swiglu(x, w):
        gate, up = jnp.split(x @ w, 2, axis=-1)
        return jax.nn.silu(gate) * up

    stats = check(swiglu, normal(1, 256), normal(256, 1024))
    assert (stats.kernels, stats.allocs) == (1, 1)


def test_attention_never_stores_all_its_scores():
    def attention(q, k, v):
        return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k)) @ v

    q = normal(4, 512, 32)
    assert check(attention, q, q[::-1], -q, threads=2).temp_bytes < 4 * 512 * 512 * 4 // 4


def test_all_pairs_are_summed_both_ways_without_being_stored():
    def forces(x):
        energy = lambda x: jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum()  # noqa: E731
        return jax.grad(energy)(x)

    assert check(forces, normal(1024, 3), threads=2).temp_bytes < 1024 * 1024 * 4 // 2


def test_a_cheap_outer_product_is_computed_only_where_it_is_read():
    a = np.arange(50_000, dtype=np.int32)
    picked = check(lambda a: (a[:300, None] * a[None, :]).reshape(-1)[::999_983], a, rewrites=False)
    assert (picked.kernels, picked.temp_bytes) == (1, 0)


def test_a_long_chain_compiles_without_recursion():
    def chain(x):
        for step in range(3000):
            x = x * np.int32(3) + np.int32(step)
        return x

    # LLVM's time is quadratic in a kernel's size, so the chain is cut, but not into crumbs.
    assert 1 < check(chain, np.arange(5, dtype=np.int32), rewrites=False).kernels < 30


def test_rolls_and_periodic_halos_are_views():
    def neighbours(x):
        around = sum(jnp.roll(x, (i, j), (0, 1)) for i in (-1, 1) for j in (-2, 0, 1))
        return around + jnp.pad(x, 1, mode="wrap")[2:, :-2]

    stats = check(neighbours, X)
    assert (stats.kernels, stats.temp_bytes) == (1, 0)


def test_a_roll_by_a_run_time_amount():
    check(lambda x, shift: jnp.roll(x, shift, 1) + x, X, np.int32(-77))


def test_a_kernel_whose_only_reader_folds_away_is_dropped():
    def never_chosen(x):
        unused = jnp.tanh(jnp.exp(x))
        unused = jnp.sin(unused + unused[:, ::-1])
        never = lax.broadcasted_iota(np.int32, x.shape, 0) > len(x)
        return lax.select(never, unused + unused[::-1], x) + 1

    assert check(never_chosen, X, rewrites=False).kernels == 1


def test_the_gradient_of_a_difference_of_rows_stores_nothing():
    gradient = jax.grad(lambda x: ((rows := jnp.diff(x, axis=0)) * (rows + 1)).sum())
    assert check(gradient, normal(400, 700)).temp_bytes == 0


def test_a_pad_that_is_read_in_rows_of_another_length_is_stored():
    stats = check(lambda x: jnp.pad(x, [(0, 0), (1, 0)]).reshape(-1, 50)[1:], normal(50, 101))
    assert stats.temp_bytes >= 50 * 102 * 4


def test_a_value_for_each_column_does_not_cost_a_gather_its_rows():
    picks = np.random.default_rng(0).integers(-700, 700, 500, np.int32)
    assert check(lambda x, at: x[:, at], normal(900, 700), picks).kernels == 2
