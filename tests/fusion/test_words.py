"""Contractions of narrow elements use each machine's dot-product instruction, and are exact."""

import re
from unittest import mock

import numpy as np
import pytest

from support import native
from tensorweld.backends.cpu import nests
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.ir import ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BF16, F32, I8, I16, I32, U8, TensorType
from tensorweld.runtime.llvm import assembly

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = frozenset({"avx512f", "avx512vl", "avx512bw", "avx2", "fma"})
ICE_LAKE = Machine("icelake-server", AVX512 | {"avx512vnni"}, X86)
ZEN_4 = Machine("znver4", AVX512 | {"avx512vnni", "avx512bf16"}, X86)
NEOVERSE = Machine("neoverse-n1", frozenset({"dotprod"}), ARM)
MIXES = [(U8, I8), (I8, I8), (U8, U8), (I8, U8)]
NCHW = ops.ConvDims((0, 1, 2, 3), (0, 1, 2, 3), (0, 1, 2, 3))


def extremes_and_noise(dtype, shape):
    """The first lines hold the ends of the range, where a sum in 16 bits would saturate."""
    if dtype.is_float:  # small whole numbers, whose sums are exact
        return np.round(native.normal(*shape) * 4).astype(dtype.numpy)
    low, high = dtype.limits
    x = np.random.default_rng(0).integers(low, high, shape, dtype.numpy, endpoint=True)
    x[0], x[1] = low, high
    return x


def product(x, y):
    return ops.Dot(x, y, ops.DotDims((1,), (1,)), F32 if x.dtype.is_float else I32)


def batched(x, y):
    return ops.Dot(x, y, ops.DotDims((1,), (0,), (0,), (2,)), I32)


def convolution(x, y):
    window = ops.WindowAxis(3, 2, 1, 1), ops.WindowAxis(3, 1, 1, 2)
    return ops.Convolution(x, y, NCHW, window, I32, x.shape[1] // y.shape[1])


def unpadded(x, y):
    return ops.Convolution(x, y, NCHW, (ops.WindowAxis(3),) * 2, I32)


def padded_with_a_zero_point(x, y):
    return unpadded(ops.pad(x, (0, 0, 1, 1), (0, 0, 1, 1), 77), y)


CASES = {
    "product": (product, (11, 301), (37, 301)),
    "one row": (product, (2, 640), (64, 640)),
    "batched": (batched, (3, 70, 9), (70, 20, 3)),
    "three channels": (convolution, (2, 3, 9, 8), (24, 3, 3, 3)),
    "groups": (convolution, (2, 16, 7, 7), (32, 8, 3, 3)),
    "an argument": (unpadded, (2, 32, 6, 7), (16, 32, 3, 3)),
    "zero point": (padded_with_a_zero_point, (2, 34, 5, 7), (16, 34, 3, 3)),
}


def case(name, left, right, is_weight=False):
    build, *shapes = CASES[name]
    a, b = map(extremes_and_noise, (left, right), shapes)
    x, y = params = parameters([TensorType(a.shape, left), TensorType(b.shape, right)])
    return Graph(Region(params, (build(x, ops.weight("w", b) if is_weight else y),))), [a, b]


def check(graph, arrays, **options):
    (actual,) = native.run(graph, arrays, **options)
    np.testing.assert_array_equal(actual, *graph.main.evaluate(*arrays), strict=True)


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [*(("product", *mix) for mix in [*MIXES, (I16, I16)]), *zip([*CASES][1:], *zip(*2 * MIXES))],
    ids=str,
)
def test_a_contraction_is_exact_on_this_processor(name, left, right):
    check(*case(name, left, right, is_weight=right is I8), checked=left is I8)


@pytest.mark.parametrize("name", ["product", "zero point"])
def test_a_contraction_is_exact_without_vnni(name):
    check(*case(name, U8, I8), machine=native.narrower_machine("avx512vnni", "avxvnni"))


@pytest.mark.parametrize(
    ("machine", "name", "left", "right"),
    [
        *((ICE_LAKE, name, *mix) for name, mix in zip(CASES, 2 * MIXES[::-1])),
        *((NEOVERSE, name, *mix) for name, mix in zip(CASES, 2 * MIXES)),
        (ZEN_4, "product", BF16, BF16),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_the_form_for_another_processor_is_exact(machine, name, left, right):
    """Its operands are shifted, padded and packed as there, and the instruction is spelled out."""
    with mock.patch.object(nests, "has_instruction", return_value=False):
        check(*case(name, left, right), machine=machine)


@pytest.mark.parametrize(
    ("machine", "left", "right", "instruction"),
    [
        (ICE_LAKE, U8, U8, r"vpdpbusd.*%zmm"),
        (ICE_LAKE, I16, I16, r"vpdpwssd.*%zmm"),
        (Machine("alderlake", frozenset({"avx2", "avxvnni"}), X86), I8, I8, r"vpdpbusd.*%ymm"),
        (Machine("skylake-avx512", AVX512, X86), U8, I8, r"vpmaddwd.*%zmm"),
        (Machine("haswell", frozenset({"avx2", "ssse3"}), X86), U8, I8, r"vpmaddwd.*%ymm"),
        (Machine("x86-64", frozenset(), X86), U8, I8, r"\spmaddwd.*%xmm"),
        (NEOVERSE, U8, I8, r"sdot\s+v\d+\.4s"),
        (NEOVERSE, I8, U8, r"udot\s+v\d+\.4s"),
        (ZEN_4, BF16, BF16, r"vdpbf16ps.*%zmm"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_each_processor_gets_its_own_instruction(machine, left, right, instruction):
    for name in ["product", "zero point"] if (left, right) == (U8, I8) else ["product"]:
        code = assembly(lower(case(name, left, right)[0], Options(), machine).llvm, machine)
        assert len(re.findall(instruction, code)) >= 4
        assert "maddubs" not in code, "it would saturate"
