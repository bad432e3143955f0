"""The patterns of neural networks are one kernel each, at any size and behind any views."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import patterns
from support.native import check, graph_of, load, normal, small_machine
from support.patterns import attention, attention_arguments
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.ir.steps import Kernel


def kernels_of(function, *arrays, rewrites=True, machine=None):
    options = Options(patterns=None if rewrites else ())
    placed = place(graph_of(function, *arrays), options, machine)
    return [step for step in placed.main.all_steps() if isinstance(step, Kernel)]


def row_patterns(*shape):
    x, gain = normal(*shape), normal(shape[-1])
    return [
        (patterns.softmax, x),
        (patterns.layer_norm, x, gain, -gain),
        (patterns.rms_norm, x, gain),
    ]


def products(rows, depth, columns):
    x, weights = normal(rows, depth), normal(columns, depth) / np.float32(depth**0.5)
    return [
        (patterns.swiglu, x, weights.T.copy()),
        (lambda x, w, **view: patterns.swiglu(x, w.T, **view), x, weights),
        (patterns.epilogue, x, weights, normal(2 * rows, columns // 2)),
    ]


@pytest.mark.parametrize("shape", [(1, 7), (1, 768), (1, 50257), (4, 8), (3, 1000), (8, 16, 33)])
def test_softmax_and_norms(shape):
    for function, *arrays in row_patterns(*shape):
        assert check(function, *arrays).kernels == 1


def test_a_very_long_row_is_shared_among_threads():
    kernels = kernels_of(patterns.softmax, jax.ShapeDtypeStruct((1, 1 << 22), np.float32))
    assert sum(kernel.is_threaded for kernel in kernels) == 3


def test_small_steps_with_nothing_in_common_are_not_counted_as_one():
    assert len(kernels_of(lambda x, y: (x @ y) @ (y @ x), normal(24, 24), normal(24, 24))) == 2


@pytest.mark.parametrize("sizes", [(1, 8, 16), (1, 576, 3072), (4, 8, 16), (33, 70, 202)])
def test_swiglu_and_epilogues(sizes):
    for function, *arrays in products(*sizes):
        assert check(function, *arrays, threads=2).kernels == 1


ATTENTION_SIZES = [  # batch, heads, heads of K and V, queries, keys, depth
    (1, 1, 1, 8, 8, 8),
    (2, 4, 2, 16, 16, 8),
    (1, 1, 1, 1, 128, 64),
    (1, 9, 3, 1, 512, 64),
    (1, 4, 4, 1, 2048, 64),
    (2, 6, 3, 100, 203, 40),
    (1, 1, 1, 512, 512, 64),
]


@pytest.mark.parametrize("layout, mask", [("bhqd", "causal"), ("bqhd", "length")])
@pytest.mark.parametrize("sizes", ATTENTION_SIZES)
def test_attention(sizes, layout, mask):
    function = functools.partial(attention, layout=layout, mask=mask)
    stats = check(function, *attention_arguments(*sizes, layout), threads=2)
    assert (stats.kernels, stats.copies) == (1, 0)


def test_attention_as_jax_writes_it():
    function = functools.partial(jax.nn.dot_product_attention, is_causal=True, scale=0.1)
    assert check(function, *attention_arguments(2, 4, 2, 96, 96, 32, "bqhd")[:3]).kernels == 1


@pytest.mark.parametrize("heads", [1, 8])
def test_attention_memory_grows_linearly(heads):
    def temporaries(tokens):
        arrays = attention_arguments(1, heads, heads, tokens, tokens, 64)
        stats = load(graph_of(attention, *arrays), rewrites=True, threads=2).stats
        assert stats.kernels == 1
        return stats.temp_bytes

    assert temporaries(8192) <= min(8 * temporaries(1024), 8192 * 8192 * 4 // 16)


def test_a_costly_mask_is_made_by_tiles_and_leaves_the_heads_apart():
    def windowed(q, k, v):
        rows, columns = jnp.arange(1024)[:, None], jnp.arange(1024)
        mask = (columns <= rows) & (columns > rows - 64)
        return patterns.softmax(jnp.where(mask, q @ k.swapaxes(-1, -2), -1e30)) @ v

    (kernel,) = kernels_of(windowed, *attention_arguments(2, 8, 8, 1024, 1024, 64)[:3])
    assert sorted(kernel.tile_counts.values())[:2] == [2, 8]


@pytest.mark.parametrize("threads", [1, 3])
def test_operands_kept_in_scratch_are_remade_for_each_head_and_thread(threads):
    def biased(q, k, v, slopes, order):
        bias = jnp.exp(slopes[:, None, None] * jnp.arange(23, dtype=np.float32))
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k[:, :, order % 23]) + bias
        return patterns.softmax(scores) @ v

    arrays = *attention_arguments(3, 5, 5, 67, 23, 20)[:3], normal(5) / 9, np.arange(23) * 5
    kernel = kernels_of(biased, *arrays, machine=small_machine())[-1]
    assert kernel.is_threaded and len(kernel.tiled_axes_of(0)) < len(kernel.tile_counts)
    check(biased, *arrays, threads=threads, machine=small_machine())


def cancelling_views(generator):
    """A function that passes an array through a few views and then undoes them, or leaves it."""

    def there_and_back(x):
        axis, shape = generator.randrange(x.ndim), x.shape
        order = generator.sample(range(x.ndim), x.ndim)
        return generator.choice(
            [
                (jnp.expand_dims(x, axis), lambda y: y.squeeze(axis)),
                (x.transpose(order), lambda y: y.transpose(np.argsort(order))),
                (x.reshape(-1), lambda y: y.reshape(shape)),
                (x.reshape(shape[::-1]), lambda y: y.reshape(shape)),
                (jnp.flip(x, axis), lambda y: jnp.flip(y, axis)),
                (jnp.broadcast_to(x, (3, *shape)), lambda y: y[1]),
            ]
        )

    def view(x):
        undoing = []
        for _ in range(generator.randrange(4)):
            x, undo = there_and_back(x)
            undoing.append(undo)
        return functools.reduce(lambda y, undo: undo(y), reversed(undoing), x)

    return view


@pytest.mark.parametrize("seed", range(6))
def test_views_that_cancel_leave_the_kernel_count_as_it_was(seed):
    generator = random.Random(seed)
    rows = generator.choice([1, 6, 200])
    layout = generator.choice(["bhqd", "bqhd"])
    heads = attention_arguments(2, 4, 2, rows, 200, 32, layout)
    cases = [*row_patterns(rows, 96), *products(rows, 48, 128)]
    for function, *arrays in [*cases, (functools.partial(attention, layout=layout), *heads)]:
        viewed = functools.partial(function, view=cancelling_views(generator))
        assert len(kernels_of(viewed, *arrays)) == 1
    assert check(viewed, *arrays).kernels == 1


@pytest.mark.parametrize("start", [-5, 0, 37, 64, 1000])
def test_slices_of_a_product_with_run_time_bounds(start):
    def gated(x, packed, start):
        product = x @ packed
        return jax.nn.silu(lax.dynamic_slice_in_dim(product, start, 64, 1)) * product[:, 64:]

    assert check(gated, normal(3, 40), normal(40, 128), np.int32(start)).kernels == 1


def test_equal_names_and_equal_slices_do_not_collide():
    def twice(x, first, second):
        with jax.named_scope("mlp"):
            gate = x @ first
        with jax.named_scope("mlp"):
            up = x @ second
        return jax.nn.silu(gate[:, :32]) * gate[:, 32:], jax.nn.silu(up[:, :32]) * up[:, :32]

    check(twice, normal(5, 24), normal(24, 64), normal(24, 64)[::-1].copy())


def test_views_of_a_group_with_several_results():
    def extremes(x):
        positions = lax.broadcasted_iota(np.int32, x.shape, 2)
        high, total = lax.reduce(
            (x, positions),
            (np.float32(-np.inf), np.int32(0)),
            lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]),
            (2,),
        )
        return jnp.exp(high.squeeze(1)) + total.reshape(-1), high.reshape(4, -1), -total.T

    check(extremes, normal(200, 1, 70))
