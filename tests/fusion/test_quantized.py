import numpy as np
import pytest

from support import native
from support.quantized import Matrix, graph_on


def rounded(x, block):
    """Each block of a row as 255 even steps, which is what accuracy level 4 means."""
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    peaks = np.abs(padded).max(2, keepdims=True)
    return (np.rint(padded * (127 / peaks)) * (peaks / 127)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "length", "block", "bits", "zeros"),
    [
        (1, 96, 256, 32, 4, None),
        (13, 70, 200, 32, 4, np.uint8),
        (5, 33, 160, 16, 4, np.float32),
        (2, 48, 384, 128, 4, None),
        (9, 40, 224, 32, 8, np.uint8),
        (3, 64, 192, 32, 2, None),
        (1, 1, 20, 32, 4, None),
    ],
)
def test_a_product_has_the_value_of_its_floats(rows, columns, length, block, bits, zeros, rounds):
    matrix, x = Matrix(columns, length, block, bits, zeros), native.normal(rows, length)
    graph = graph_on(lambda x: matrix.times(x, rounds), x)
    expected = (rounded(x, block) if rounds else x) @ matrix.floats.T
    np.testing.assert_allclose(graph.main.evaluate(x)[0], expected, atol=2e-6)
    np.testing.assert_allclose(native.run(graph, [x], rewrites=True)[0], expected, atol=2e-6)
