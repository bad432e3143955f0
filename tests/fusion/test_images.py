"""Images between convolutions: channels last, and written inside their halos."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.ir import ops
from tensorweld.ir.loops import Prefetch
from tensorweld.ir.machine import Machine
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import F32, TensorType
from tensorweld.schedule.tasks import to_tasks

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(4)


MACHINE = Machine("skylake-avx512", frozenset({"avx512f", "avx2", "fma"}), "x86_64-linux-gnu")


def kernels_of(graph):
    steps = pipeline.place(graph, Options(), MACHINE).main.steps
    return [step for step in steps if isinstance(step, Kernel)]


def stages_of(graph):
    return [stage for kernel in kernels_of(graph) for stage in kernel.stages]


def prefetches(kernel):
    statements = list(to_tasks(kernel, MACHINE).body)
    for statement in statements:
        statements += getattr(getattr(statement, "callee", statement), "body", [])
    return any(isinstance(statement, Prefetch) for statement in statements)


def convolve(x, kernel, padding=((1, 1), (1, 1)), stride=1):
    return lax.conv_with_general_padding(x, kernel, (stride, stride), padding, None, None)


def residual(x, first, kernel):
    y = jnp.maximum(convolve(x, first), 0)
    return (convolve(jnp.maximum(convolve(y, kernel), 0), kernel) + y).sum((2, 3))


def two_paddings(x, first, kernel):
    y = convolve(x, first)
    return convolve(y, kernel), convolve(y, kernel, ((2, 0), (0, 3)), stride=2)


def returned_and_joined(x, first, kernel):
    y = convolve(x, first)
    joined = jnp.concatenate([y[:, 5:], convolve(y, kernel)[:, :5]], 1)
    return y, convolve(joined, kernel, ((0, 2), (3, 1))).reshape(2, -1)


def cropped(x, first, kernel):
    return convolve(convolve(x, first), kernel, ((-1, 2), (1, -2)))


ARRAYS = normal(2, 3, 7, 7), normal(24, 3, 3, 3), normal(24, 24, 3, 3)


@pytest.mark.parametrize("function", [residual, two_paddings, returned_and_joined, cropped])
def test_chains_of_convolutions_are_right(function):
    native.check(function, *ARRAYS, rtol=1e-4, checked=True, machine=native.small_machine())


def test_a_convolution_writes_its_channels_into_the_next_ones_padding():
    products = [stage for stage in stages_of(native.graph_of(residual, *ARRAYS)) if stage.operands]
    (write,) = products[0].writes
    assert write.tensor in {load.tensor for load in products[1].loads}
    margins = write.offset.lo, write.tensor.size - 1 - write.offset.hi
    assert margins[0] == margins[1] > 0


def test_a_depthwise_convolution_copies_no_patches():
    def separable(x, first, kernel):
        y = lax.conv_general_dilated(
            convolve(x, first), kernel, (1, 1), "SAME", None, None, None, 32
        )
        return y.max((2, 3))

    arrays = normal(1, 3, 20, 20), normal(32, 3, 3, 3), normal(32, 1, 3, 3)
    native.check(separable, *arrays)
    stages = stages_of(native.graph_of(separable, *arrays))
    assert max(write.tensor.size for stage in stages for write in stage.writes) == 32 * 22 * 22


def layers(rows):
    (x,) = params = parameters([TensorType((rows, 512), F32)])
    for name in "ab":
        x = ops.Tanh(ops.Dot(x, ops.weight(name, normal(512, 512)), ops.DotDims((1,), (0,)), F32))
    return Graph(Region(params, (x,)))


@pytest.mark.parametrize(("rows", "kernels"), [(16, 2), (1024, 2), (8192, 1)])
def test_layers_fuse_only_if_there_are_enough_rows_to_pay_for_the_weights(rows, kernels):
    found = kernels_of(layers(rows))
    assert len(found) == kernels
    assert all(map(prefetches, found))


@pytest.mark.parametrize(("terms", "is_fetched"), [(32, False), (1024, True)])
def test_a_panel_is_fetched_ahead_only_if_it_outgrows_the_first_cache(terms, is_fetched):
    x, w = params = parameters([TensorType((256, terms), F32), TensorType((terms, 512), F32)])
    graph = Graph(Region(params, (ops.Dot(x, w, ops.DotDims((1,), (0,)), F32),)))
    assert any(map(prefetches, kernels_of(graph))) == is_fetched
