"""Transposed and padded convolutions multiply no zeros."""

import math
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax

from support import native
from support.native import normal
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.ops import ConvDims, Convolution, WindowAxis
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.types import F32, I32
from tensorweld.ir.walk import topological
from tensorweld.rewrites import optimize_graph
from tensorweld.rewrites.contractions import convolutions
from tensorweld.rewrites.contractions.convolutions import (
    skip_convolution_padding,
    split_convolution_by_phase,
)
from tensorweld.rewrites.costs import work


def random_convolution(rng, most_base_dilation):
    """Of any layout and grouping, with a result that is not empty."""
    while True:
        rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3]))
        feature_groups, batch_groups = (groups, 1) if rng.random() < 0.7 else (1, groups)
        bounds = (1, 11 - 2 * rank), (1, 4), (-2, 9), (-2, 9), (1, most_base_dilation + 1), (1, 4)
        window = [WindowAxis(*(int(rng.integers(*x)) for x in bounds)) for _ in range(rank)]
        dims = ConvDims(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)))
        image = 2 * batch_groups, 3 * feature_groups, *rng.integers(3, 7, rank).tolist()
        kernel = groups * int(rng.choice([1, 2, 8])), 3, *(w.size for w in window)
        x, w = (
            arg(f"f32{[shape[roles.index(axis)] for axis in range(rank + 2)]}")
            for shape, roles in ((image, dims.lhs), (kernel, dims.rhs))
        )
        op = Convolution(x, w, dims, tuple(window), F32, feature_groups, batch_groups)
        if 0 < work(op) < 100_000:
            return op, {w: rng.integers(-4, 5, w.shape)}


def convolutions_in(values):
    return [node for node in topological(values) if isinstance(node, Convolution)]


@pytest.mark.parametrize("seed", range(24))
def test_any_dilated_convolution_is_split_by_phase(seed):
    op, finite = random_convolution(np.random.default_rng(seed), 4)
    if all(w.base_dilation == 1 for w in op.window):
        assert_unchanged(split_convolution_by_phase, op, native=True)
        return
    with mock.patch.object(convolutions, "_WORTH_A_KERNEL", seed % 2 << 30):
        split = assert_rewrites(split_convolution_by_phase, op, native=True, inputs=finite)
    assert all(w.base_dilation == 1 for part in convolutions_in(split) for w in part.window)


@pytest.mark.parametrize("seed", range(12))
def test_any_convolution_loses_the_taps_that_meet_only_padding(seed):
    op, finite = random_convolution(np.random.default_rng(seed), 1)
    first = op.window[0]._replace(low=op.window[0].size * op.window[0].dilation + 3, high=9)
    op = op.replace(window=(first, *op.window[1:]))
    with mock.patch.multiple(convolutions, _WORTH_A_KERNEL=0, _LEAST_REUSE=0):
        split = assert_rewrites(skip_convolution_padding, op, native=True, inputs=finite)
    assert work(*convolutions_in(split)) < work(op)


def test_text_strict_numerics_and_thin_padding_keep_their_convolution():
    x, w, dims = arg("f32[8,64,56]"), arg("f32[64,64,3]"), ConvDims(*[(0, 1, 2)] * 3)
    transposed = Convolution(x, w, dims, (WindowAxis(3, 1, 1, 1, base_dilation=2),), F32)
    assert_unchanged(split_convolution_by_phase, transposed)
    assert_unchanged(split_convolution_by_phase, transposed, numerics="strict", native=True)
    padded = Convolution(x, w, dims, (WindowAxis(3, 1, 1, 1),), F32)
    assert_unchanged(skip_convolution_padding, padded, native=True)


def products(function, *shapes):
    graph = native.graph_of(function, *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))
    nodes = optimize_graph(graph, native=True).main.nodes
    return work(*(node for node in nodes if isinstance(node, Convolution | ops.Dot)))


@pytest.mark.parametrize(("size", "stride"), [(16, 16), (3, 2), (4, 2), (1, 2), (7, 4)])
def test_each_gradient_takes_as_many_products_as_the_convolution(size, stride):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME")

    def gradients(x, kernel, cotangent):
        return jax.vjp(convolve, x, kernel)[1](cotangent)

    x, kernel, y = (64, 64, 8 * stride, 8 * stride), (128, 64, size, size), (64, 128, 8, 8)
    assert products(gradients, x, kernel, y) <= 2 * math.prod(y) * 64 * size**2


def test_a_full_convolution_skips_most_of_its_padding():
    assert products(jax.numpy.convolve, (8000,), (8000,)) < 1.3 * 8000**2


def test_gradients_of_strided_and_transposed_convolutions_are_right():
    def loss(x, down, up):
        y = lax.conv_general_dilated(x, down, (2, 3), "SAME", None, (1, 2), None, 2)
        y = lax.conv_transpose(y, up, (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW"))
        return (y * y).sum()

    arrays = normal(2, 4, 9, 10), normal(16, 2, 3, 2), normal(3, 16, 4, 3)
    native.check(jax.grad(loss, (0, 1, 2)), *arrays, checked=True)


@pytest.mark.parametrize("monoid", [ops.Add, ops.Max])
def test_a_large_window_is_reduced_one_axis_at_a_time(monoid):
    def pooled(size, init=None):
        window = ops.WindowAxis(size, low=2, high=1), ops.WindowAxis(1), ops.WindowAxis(size, 2, 1)
        start = neutral_element(monoid, I32) if init is None else ops.scalar(init, I32)
        return ops.ReduceWindow(
            ops.combiner(monoid, I32), (arg("i32[20,2,23]"),), (start,), window
        ).results

    assert_rewrites("separate_window", pooled(9), native=True)
    assert_unchanged("separate_window", pooled(9))
    assert_unchanged("separate_window", pooled(9, init=1), native=True)
    assert_unchanged("separate_window", pooled(3), native=True)
