import numpy as np
import pytest

from support import native
from support.quantized import Matrix, graph_on, weight
from tensorweld.frontends.layers.norms import rms_norm
from tensorweld.ir import ops
from tensorweld.ir.types import F32, U8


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


def feed_forward(x, packed):
    gate_and_up, down = Matrix(2 * 1024, 256), Matrix(256, 1024, seed=1)
    normalized = rms_norm(x, ops.constant(native.normal(256)), 1e-5)
    if packed:
        both = gate_and_up.times(normalized)
        gate, up = ops.slice_axis(both, 1, 0, 1024), ops.slice_axis(both, 1, 1024, 2048)
    else:
        gate, up = (Matrix(1024, 256, seed=seed).times(normalized) for seed in (2, 3))
    return x + down.times(gate * ops.Logistic(gate) * up)


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize("packed", [False, True])
def test_a_gated_layer_is_its_norm_and_two_products(rows, packed):
    x = native.normal(rows, 256)
    graph = graph_on(lambda x: feed_forward(x, packed), x)
    program = native.load(graph, rewrites=True)
    # One code that rounds the other way moves a result by about this much.
    np.testing.assert_allclose(program(x)[0], graph.main.evaluate(x)[0], atol=2e-4)
    assert program.stats.kernels == 3
    assert program.stats.temp_bytes < 256 * 1024 // 2, "weights are unpacked in registers"


def test_halves_may_meet_anywhere_in_a_panel():
    matrix, x = Matrix(2 * 77, 96), native.normal(3, 96)

    def gated(x):
        both = matrix.times(x, rounds=False)
        return ops.slice_axis(both, 1, 0, 77) * ops.slice_axis(both, 1, 77, 154)

    program = native.load(graph_on(gated, x), rewrites=True)
    both = x @ matrix.floats.T
    np.testing.assert_allclose(program(x)[0], both[:, :77] * both[:, 77:], atol=2e-6)


@pytest.mark.parametrize(
    "lacking",
    [("avx512vnni",), ("avx512f", "avxvnni"), ("avx512f",), ("avx512f", "avx2", "avxvnni")],
)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_every_kind_of_byte_product_is_exact_at_its_extremes(lacking, bits):
    words = weight(np.full((48, 4, bits), 2**32 - 1, np.uint32))
    scales, zeros = ops.full((48, 4), 1, F32), ops.full((48, 4), 0, U8)
    x = np.full((2, 128), 127, np.float32) * np.float32([[1], [-1]])
    graph = graph_on(lambda x: ops.QuantizedDot(x, words, scales, zeros, bits, True), x)
    (y,) = native.run(graph, [x], machine=native.narrower_machine(*lacking))
    np.testing.assert_allclose(y, np.repeat(x.sum(1, keepdims=True), 48, 1) * (2**bits - 1), 1e-6)


def test_a_block_of_zeros_gives_zero_and_a_nan_is_kept():
    matrix, x = Matrix(32, 64), np.zeros((2, 64), np.float32)
    x[1, 40] = np.nan
    (y,) = native.run(graph_on(matrix.times, x), [x])
    assert not y[0].any()
    assert np.isnan(y[1]).all()


def test_one_token_and_many_read_the_same_repacked_weights():
    matrix = Matrix(512, 256)
    one, many = (native.load(graph_on(matrix.times, native.normal(n, 256))) for n in (1, 24))
    assert list(map(id, one._linked)) == list(map(id, many._linked)) != []


def test_bounded_pairs_do_not_saturate_16_bits():
    words = weight(np.full((48, 4, 8), 2**32 - 1, np.uint32))
    scales, zeros = ops.full((48, 4), 1, F32), ops.full((48, 4), 0, U8)
    x = np.float32([[1, 1], [-1, -1], [1, 0], [-3, 1]])
    x = np.tile(x, 64)
    graph = graph_on(lambda x: ops.QuantizedDot(x, words, scales, zeros, 8, True, True), x)
    (y,) = native.run(graph, [x], machine=native.narrower_machine("avx512f", "avxvnni"))
    sums = np.float32([128 * 2, -128 * 2, 127, (42 - 127) * 3]) / 127
    np.testing.assert_allclose(y, np.repeat(sums[:, None], 48, 1) * 64 * 255, 1e-6)
