"""Products of 8-bit matrices are exact with each kind of instruction."""

import numpy as np
import pytest

from support import native
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I8, I32, U8, TensorType

WITHOUT_VNNI = ("avx512vnni", "avxvnni")


def extremes_and_noise(dtype, shape):
    """The first lines hold the ends of the range, where a sum in 16 bits would saturate."""
    low, high = dtype.limits
    x = np.random.default_rng(0).integers(low, high, shape, dtype.numpy, endpoint=True)
    x[0], x[1] = low, high
    return x


@pytest.mark.parametrize("missing", [(), WITHOUT_VNNI])
@pytest.mark.parametrize(("left", "right"), [(U8, I8), (I8, I8), (U8, U8), (I8, U8)])
def test_a_product_of_bytes_is_exact(left, right, missing):
    a, b = extremes_and_noise(left, (11, 101)), extremes_and_noise(right, (37, 101))
    params = parameters([TensorType(a.shape, left), TensorType(b.shape, right)])
    graph = Graph(Region(params, (ops.Dot(*params, ops.DotDims((1,), (1,)), I32),)))
    (product,) = native.run(graph, [a, b], machine=native.narrower_machine(*missing), checked=True)
    np.testing.assert_array_equal(product, a.astype(np.int32) @ b.astype(np.int32).T, strict=True)
