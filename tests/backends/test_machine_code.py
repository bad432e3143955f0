import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.native import check, graph_of, normal
from support.quantized import Matrix, graph_on
from tensorweld.backends.cpu import builder
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.ir.machine import Machine
from tensorweld.runtime.llvm import assembly
from tensorweld.runtime.program import LoadedProgram

X86 = "x86_64-unknown-linux-gnu"
PROCESSORS = {
    r"vfmadd\w+ps.*%zmm": Machine("skylake-avx512", frozenset({"avx512f", "avx2", "fma"}), X86),
    r"vfmadd\w+ps.*%ymm": Machine("haswell", frozenset({"avx2", "fma"}), X86),
    r"\smulps.*%xmm": Machine("x86-64-v2", frozenset({"sse4.2", "ssse3"}), X86),
    r"fmla\s+v\d+\.4s": Machine("neoverse-n1", frozenset({"neon"}), "aarch64-unknown-linux-gnu"),
}
PROGRAMS = {
    "product": (lambda a, b: a @ b, normal(100, 64), normal(64, 112)),
    "softmax": (jax.nn.softmax, normal(50, 300)),
    "maths": (lambda x: jnp.tanh(jnp.log(x)) + jax.scipy.special.erf(x), normal(1000)),
}


def code_for(cpu, function, *arrays):
    return assembly(lower(graph_of(function, *arrays), Options(), cpu).llvm, cpu)


@pytest.mark.parametrize("instruction", PROCESSORS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_code_uses_whole_vectors_and_no_maths_library(name, instruction):
    code = code_for(PROCESSORS[instruction], *PROGRAMS[name])
    assert re.search(instruction, code)
    assert not re.search(r"\b(exp|log|tanh|erf|fma)f?\b", code)


def test_an_odd_width_is_not_taken_apart_lane_by_lane():
    cpu = PROCESSORS[r"vfmadd\w+ps.*%zmm"]
    assert "vinsertps" not in code_for(cpu, lambda a, b: a @ b, normal(64, 64), normal(64, 48))


def test_a_scalar_carry_stays_in_a_register_past_polls_and_calls():
    def smooth(x):
        return jax.lax.scan(lambda c, y: (c * 0.75 + y, c), (x * x).max(), x)

    code = code_for(PROCESSORS[r"vfmadd\w+ps.*%ymm"], smooth, normal(5000))
    (trip,) = (x for x in re.split(r"\n\.LBB", code) if re.search(r"vfmadd\w+ss", x))
    assert "%rsp" not in re.split(r"\n\s+j(?:le|ne|mp)", trip)[0]
    check(smooth, normal(5000), rtol=1e-4)


def test_equal_kernels_are_compiled_once():
    def layers(count):
        def function(x, weights):
            for _ in range(count):
                x = jnp.tanh(x @ weights).T
            return x

        return lower(graph_of(function, normal(48, 48), normal(48, 48)), Options()).llvm

    assert layers(18).count("define ") == layers(6).count("define ")


BYTE_PRODUCTS = {
    r"vpdpbusd.*%zmm": Machine("znver4", frozenset({"avx512f", "avx512vl", "avx512vnni"}), X86),
    r"vpdpbusd.*%ymm": Machine("alderlake", frozenset({"avx2", "fma", "avxvnni"}), X86),
    r"vpmaddubsw.*%ymm": Machine("haswell", frozenset({"avx2", "fma", "ssse3"}), X86),
    r"sdot\s+v\d+\.4s": Machine("neoverse-n1", frozenset({"dotprod"}), "aarch64-unknown-linux-gnu"),
}


@pytest.mark.parametrize("instruction", BYTE_PRODUCTS)
def test_rounded_products_use_the_processors_own_instruction(instruction):
    cpu, graph = BYTE_PRODUCTS[instruction], graph_on(Matrix(64, 256).times, normal(1, 256))
    assert re.search(instruction, assembly(lower(graph, Options(), cpu).llvm, cpu))


def test_a_large_module_is_compiled_in_partitions(monkeypatch):
    def program(x):
        looped = jax.lax.fori_loop(0, 9, lambda _, y: jnp.sin(y[::-1] * 1e6), x[:2])
        return looped, jnp.sort(x), jnp.fft.fft(x).real, jax.nn.softmax(x)

    graph = graph_of(program, x := normal(3000))
    monkeypatch.setattr(builder, "PARTITION_CHARACTERS", 10**9)
    whole = lower(graph, Options())
    monkeypatch.setattr(builder, "PARTITION_CHARACTERS", 1)
    parted = lower(graph, Options())
    assert len(whole.partitions) == 1 and len(parted.partitions) > 8
    for ours, theirs in zip(LoadedProgram(parted)(x), LoadedProgram(whole)(x), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("length", [5, 7, 12, 15])
def test_avx_512_gets_no_plain_load_of_an_odd_width(length):
    """LLVM may abort on one. The same text runs rightly on this processor too."""

    def slices(x, start):
        y = jnp.tanh(x[::-1])
        return jax.lax.dynamic_slice(y, [start], [length]) * 2, y[1:][:length] + x[:length]

    def sort(x, _):
        return jnp.sort(x[:length])

    cpu = Machine("skylake-avx512", frozenset({"avx512f", "avx512bw", "avx2", "fma"}), X86)
    for function in slices, sort:
        arrays = normal(16), np.int32(1)
        check(function, *arrays, rewrites=False, machine=cpu)
        code = lower(graph_of(function, *arrays), Options(patterns=()), cpu).llvm
        assert {*re.findall(r"load <(\d+) x", code)} <= {"2", "3", "4", "8", "16"}
        assert re.search(r"\{%k\d\} \{z\}", assembly(code, cpu))
