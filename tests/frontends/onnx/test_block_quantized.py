import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from support.contrib import Draft, integers, normal
from tensorweld.ir import ops


def n_bits(draft, x, rows=20, bits=4, block=32, zeros=None, flat=False, bias=False, **extra):
    depth, dtype = x.shape[-1], x.dtype
    blocks = -(-depth // block)
    scales = normal(rows, blocks, dtype=dtype)
    zeros = {
        None: None,
        "packed": integers(0, 256, rows, -(-blocks * bits // 8)),
        "float": normal(rows, blocks, seed=1, dtype=dtype) + 2 ** (bits - 1),
    }[zeros]
    if flat:
        scales, zeros = scales.ravel(), zeros.ravel()
    operands = [draft.input(x), integers(0, 256, rows, blocks, block * bits // 8), scales, zeros]
    operands += [extra.pop("groups", None), normal(rows, dtype=dtype) if bias else None]
    return draft.node(
        "ms.MatMulNBits", *operands, K=depth, N=rows, bits=bits, block_size=block, **extra
    )


@pytest.mark.parametrize(
    ("shape", "options", "target"),
    [
        *(((2, 3, 300), {"block": block}, "reference") for block in (16, 32, 64, 128, 256)),
        *(((3, 96), {"bits": bits, "zeros": "packed"}, "reference") for bits in (2, 4, 8)),
        *(((1, 64), {"bits": bits}, "reference") for bits in (2, 8)),
        ((64,), {"zeros": "float", "flat": True}, "reference"),
        ((1, 1, 150), {"zeros": "packed", "flat": True, "bias": True, "rows": 37}, "cpu"),
        ((5, 150), {"zeros": "packed", "accuracy_level": 4, "bias": True}, "cpu"),
        ((1, 256), {"accuracy_level": 4, "rows": 600}, "cpu"),
        ((2, 80), {"groups": np.random.default_rng(0).permutation(80).astype("i4") // 32}, "cpu"),
    ],
)
def test_matmul_n_bits(shape, options, target):
    draft = Draft()
    draft.assert_agrees(n_bits(draft, normal(*shape), **options), target)


def test_matmul_n_bits_on_halves():
    draft = Draft()
    y = n_bits(draft, normal(3, 128, dtype=np.float16), zeros="packed", bias=True)
    draft.assert_agrees(y, tolerance=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(64, np.int32)}, "g_idx"),
        ({"weight_prepacked": 1}, "weight_prepacked=1"),
        ({"bits": 1}, "bits is 1"),
    ],
)
def test_what_would_be_ignored_is_refused(options, message):
    draft = Draft()
    with pytest.raises(tw.UnsupportedError, match=message):
        draft.ours(n_bits(draft, normal(1, 64), **options))


def dequantized(draft, dtype, shape, axis, block, has_zeros):
    info = ml_dtypes.iinfo(dtype)
    table = [] if axis is None else [shape[axis]]
    if block:
        table = [-(-n // block) if at == axis % 2 else n for at, n in enumerate(shape)]
    codes, zeros = (integers(info.min, info.max + 1, *s, dtype=dtype) for s in (shape, table))
    operands = codes, np.asarray(normal(*table)), np.asarray(zeros) if has_zeros else None
    return draft.node("DequantizeLinear", *operands, axis=axis or 0, block_size=block)


def products(draft, y):
    nodes = tw.parse(draft.model(y).SerializeToString()).graph().main.nodes
    return [type(node) for node in nodes if isinstance(node, ops.Dot | ops.QuantizedDot)]


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "block", "has_zeros", "target"),
    [
        (ml_dtypes.int4, (256, 530), 0, 32, False, "cpu"),
        (ml_dtypes.int4, (75, 7), -2, 16, True, "reference"),
        (ml_dtypes.uint4, (100, 9), 0, 48, True, "reference"),
        (ml_dtypes.uint4, (100, 9), 0, 100, True, "reference"),
        (ml_dtypes.int4, (33, 9), 1, 0, False, "reference"),
        (np.int8, (70, 19), 1, 0, True, "cpu"),
        (np.uint8, (70, 19), None, 0, True, "reference"),
        (np.int8, (64, 5), 0, 32, False, "reference"),
    ],
)
def test_dequantized_weights_stay_integers(dtype, shape, axis, block, has_zeros, target):
    draft = Draft()
    x = draft.input(normal(2, 3, shape[0]))
    y = draft.node("MatMul", x, dequantized(draft, dtype, shape, axis, block, has_zeros))
    assert products(draft, y) == [ops.QuantizedDot]
    draft.assert_agrees(y, target)


@pytest.mark.parametrize("form", ["Gemm", "Transpose"])
@pytest.mark.parametrize(("axis", "block"), [(1, 32), (0, 0)])
def test_transposed_weights_stay_integers(form, axis, block):
    draft = Draft()
    x = draft.input(normal(3, 64))
    weights = dequantized(draft, ml_dtypes.int4, (10, 64), axis, block, True)
    if form == "Gemm":
        y = draft.node("Gemm", x, weights, normal(10), transB=1, alpha=0.5)
    else:
        y = draft.node("MatMul", x, draft.node("Transpose", weights))
    assert products(draft, y) == [ops.QuantizedDot]
    draft.assert_agrees(y)


@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 16), (0, 2)])
def test_scales_that_change_within_a_word_give_a_plain_product(axis, block):
    draft = Draft()
    weights = dequantized(draft, np.int8, (32, 32), axis, block, True)
    y = draft.node("MatMul", draft.input(normal(3, 32)), weights)
    assert products(draft, y) == [ops.Dot]
    draft.assert_agrees(y)


@pytest.mark.parametrize(
    ("dtype", "bits", "axes", "has_zeros", "target"),
    [
        (np.uint8, 4, (0, 1), False, "cpu"),
        (np.uint8, 4, (0, 1), True, "reference"),
        (np.uint8, 2, (0, 1), True, "reference"),
        (np.uint8, 8, (0, -1), False, "reference"),
        (ml_dtypes.int4, 4, (0, 1), False, "reference"),
        (ml_dtypes.uint4, 4, (0, 1), False, "reference"),
        (ml_dtypes.int4, 4, (1, 0), True, "cpu"),
        (ml_dtypes.uint4, 4, (1, 1), True, "reference"),
    ],
)
def test_gather_block_quantized(dtype, bits, axes, has_zeros, target):
    draft, info = Draft(), ml_dtypes.iinfo(dtype)
    each = 8 // bits if dtype is np.uint8 else 1
    table = (40, 3) if axes[1] else (3, 48)
    codes = integers(info.min, info.max + 1, 40, 48 // each, dtype=dtype)
    zeros = integers(info.min, info.max + 1, table[0], -(-table[1] // each), dtype=dtype)
    indices = draft.input(np.array([[0, 39, -1], [-40, 17, 3]]))
    operands = codes, indices, normal(*table), zeros if has_zeros else None
    options = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    draft.assert_agrees(draft.node("ms.GatherBlockQuantized", *operands, **options), target)
