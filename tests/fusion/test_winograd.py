"""3x3 convolutions as batched products: close for floats, and exact for bytes."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support import native
from support.contrib import oracle
from support.native import normal
from support.onnx_text import model
from support.quantized import graph_on, weight
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.fusion import winograd
from tensorweld.ir import costs, ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.scalars import first_load
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import F32, I32

AVX2 = Machine("haswell", frozenset({"ssse3", "avx2", "fma"}), "x86_64-unknown-linux-gnu")
ROLES = ops.ConvDims(*[(0, 1, 2, 3)] * 3)
PADDED = (ops.WindowAxis(3, 1, 1, 1),) * 2


@pytest.fixture
def always():
    with mock.patch.multiple(costs, WINOGRAD_GAIN=100, WINOGRAD_WEIGHT=0):
        yield


def tiles_in(graph, numerics, machine=AVX2):
    """The points of each transform that is multiplied."""
    nodes = winograd.by_winograd(graph.main, numerics, machine).nodes
    return [node.shape[0] for node in nodes if isinstance(node, ops.Dot)]


def test_only_fast_numerics_trade_rounding_for_a_quarter_of_the_products():
    kernel = weight(normal(64, 64, 3, 3))
    graph = graph_on(
        lambda x: ops.Convolution(x, kernel, ROLES, PADDED, F32), normal(1, 64, 32, 32)
    )
    assert tiles_in(graph, Numerics.DEFAULT) == []
    steps = place(graph, Options(Numerics.FAST), AVX2).main.steps
    stages = [stage for step in steps if isinstance(step, Kernel) for stage in step.stages]
    assert sum(stage.points for stage in stages if stage.operands) == 32 * 32 * 64 * 64 * 9 // 4
    assert not any(load.tensor.name for stage in stages for load in stage.loads)


def test_a_network_of_floats_is_close(always):
    def network(x, first, second):
        y = jnp.maximum(lax.conv_general_dilated(x, first, (1, 1), ((2, 0), (1, 1))), 0)
        layout = "NCHW", "HWIO", "NHWC"
        z = lax.conv_general_dilated(y, second, (1, 1), ((0, -1), (9, 1)), None, None, layout)
        return y, z

    arrays = normal(2, 3, 7, 5), normal(17, 3, 3, 3), normal(3, 3, 17, 4)
    assert len(tiles_in(native.graph_of(network, *arrays), Numerics.FAST)) == 2
    native.check(network, *arrays, numerics="fast", rewrites=False, checked=True)


@pytest.mark.parametrize(
    ("left", "right", "channels", "points"),
    [("u1", "i1", 114, 36), ("u1", "i1", 115, 24), ("u1", "u1", 230, 16), ("i1", "i1", 3, 36)],
)
def test_bytes_are_exact_up_to_the_largest_result(left, right, channels, points, always):
    def extremes(dtype, *shape):
        """The first of each is all the largest value."""
        ends = sorted((np.iinfo(dtype).min, np.iinfo(dtype).max), key=abs)
        x = np.random.default_rng(shape).choice(ends, shape).astype(dtype)
        x[0] = ends[1]
        return x

    def convolve(x, kernel):
        padded = ops.pad(x, (0, 0, 1, 1), (0, 0, 1, 1), 99)
        return ops.Convolution(padded, kernel, ROLES, (ops.WindowAxis(3),) * 2, I32)

    arrays = extremes(left, 2, channels, 7, 8), extremes(right, 8, channels, 3, 3)
    graph = graph_on(convolve, *arrays)
    assert tiles_in(graph, Numerics.STRICT) == [points]
    assert tiles_in(graph, Numerics.STRICT, Machine()) == []
    np.testing.assert_array_equal(native.run(graph, arrays), graph.main.evaluate(*arrays))


def test_what_lies_past_a_dynamic_count_stays_out_of_the_tiles(always):
    proto = model(
        "(float[1, 4, h, 6] x) => (float[1, 8, n, 4] y) { y = Conv(x, w) }", w=normal(8, 4, 3, 3)
    )
    ours, theirs = (
        tw.compile(tw.parse(proto), checked=True, numerics="fast"),
        oracle(proto.SerializeToString()),
    )
    for height in 5, 7:
        x = normal(1, 4, height, 6)
        np.testing.assert_allclose(ours(x), theirs.run(None, {"x": x}), atol=1e-4)


def test_the_transformed_kernel_of_bytes_is_prepacked_into_words():
    kernel = weight(np.resize(np.arange(-99, 99, dtype="i1"), (128, 128, 3, 3)))
    graph = graph_on(
        lambda x: ops.Convolution(x, kernel, ROLES, PADDED, I32), np.zeros((1, 128, 14, 14), "u1")
    )
    steps = place(graph, Options(), AVX2).main.steps
    stages = [stage for step in steps if isinstance(step, Kernel) for stage in step.stages]
    operands = [x for stage in stages for pair in stage.operands for x in pair]
    assert operands
    assert all(map(first_load, operands))


def test_the_input_transform_of_few_channels_is_divided_among_threads_by_rows():
    kernel = weight(np.resize(np.arange(-99, 99, dtype="i1"), (64, 64, 3, 3)))
    graph = graph_on(
        lambda x: ops.Convolution(x + x, kernel, ROLES, PADDED, I32),
        np.zeros((1, 64, 56, 56), "u1"),
    )
    steps = place(graph, Options(), AVX2).main.steps
    (transform,) = (x for x in steps if any(len(stage.writes) == 36 for stage in x.stages))
    assert transform.fused_axes[0][0].extent == 14
