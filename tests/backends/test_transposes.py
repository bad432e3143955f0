"""Interleaved loads and stores, for each size of element and of register."""

import re
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

from support.native import check, graph_of, narrower_machine, normal
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.ir.machine import Machine
from tensorweld.runtime.llvm import assembly

HASWELL = Machine("haswell", frozenset({"avx2", "fma", "f16c"}), "x86_64-unknown-linux-gnu")
MACHINES = {"host": None, "16 bytes": narrower_machine("avx2", "avx512f")}


def movements(x):
    narrow = [x[:, :n] for n in (2, 4, 8, 16)]
    packed = [x.reshape(-1, n).T for n in (2, 3, 4, 8, 16)]
    stacked = [x.reshape(n, -1).T for n in (2, 3, 4, 8, 16)]
    turned = [jnp.rot90(x, k) for k in (1, 3)]
    return x.T, x[::-1, ::-1].T, *turned, *packed, *stacked, *(part.T for part in narrow)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_every_element_lands_in_its_place(dtype, machine):
    x = np.random.default_rng(0).integers(0, 250, (75, 80)).astype(dtype)
    for at in range(0, 18, 6):
        part = slice(at, at + 6)
        check(lambda x, part=part: movements(x)[part], x, rtol=0, machine=MACHINES[machine])


def opcodes(function, *arrays):
    text = assembly(lower(graph_of(function, *arrays), Options(), HASWELL).llvm, HASWELL)
    return Counter(re.findall(r"^\t(v\w+)", text, re.MULTILINE))


@pytest.mark.parametrize(
    "function",
    [jnp.transpose, jnp.rot90, lambda x: (x * x.T).sum(), lambda x: jnp.pad(x.T.ravel(), 8)],
    ids=["transpose", "rotation", "in a sum", "flattened"],
)
def test_a_transpose_takes_whole_registers(function):
    counts = opcodes(function, normal(64, 64))
    assert counts["vshufps"] + counts["vunpcklps"] >= 8 and not counts["vinsertps"]
    check(function, normal(64, 64))
    check(function, normal(301, 301))


def test_no_shuffle_crosses_segments():
    assert not opcodes(jnp.transpose, normal(64, 64)).keys() & {"vpermpd", "vperm2f128"}
