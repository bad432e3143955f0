"""One plan serves every contraction, on every processor."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from support.native import check, graph_of, normal
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower, place
from tensorweld.compiler.specialize import specialize
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptBisect, bisecting
from tensorweld.ir.steps import Kernel, Loop
from tensorweld.runtime.llvm import assembly
from tensorweld.schedule.plan import plan_stage

X86 = "x86_64-unknown-linux-gnu"
AVX2 = frozenset({"avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512vl", "avx512bw"}
ZEN3 = Machine("znver3", AVX2, X86, l2_bytes=512 << 10)
ICE_LAKE = Machine("icelake-server", AVX512, X86, l1_bytes=48 << 10, l1_ways=12)
NEOVERSE = Machine("neoverse-n1", frozenset({"neon"}), "aarch64-unknown-linux-gnu")


def shaped(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def kernels_of(graph, machine=ZEN3):
    return [x for x in place(graph, Options(), machine).main.steps if isinstance(x, Kernel)]


@pytest.mark.parametrize("machine", [ZEN3, ICE_LAKE, NEOVERSE], ids=lambda x: x.name)
def test_the_innermost_loop_only_loads_and_multiplies(machine):
    graph = graph_of(jnp.matmul, *shaped((300, 700), (700, 256)))
    code = assembly(lower(graph, Options(), machine).llvm, machine)
    loop = max(re.split(r"\n\.LBB\w+:|\n\s+(?:j\w+|b\.\w+)\s", code), key=lambda x: x.count("fm"))
    accumulators = set(re.findall(r"vfmadd.*, (%\w+)\n|fmla\s+(v\d+)", loop))
    assert len(accumulators) >= 5 * machine.vector_registers // 8
    assert not re.search(r"%rsp|\[sp", loop)


def test_layers_of_different_sizes_share_their_microkernels():
    def layers(x, *weights):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x

    def multiply_adds(*sizes):
        arrays = shaped((48, sizes[0]), *itertools.pairwise(sizes))
        code = lower(graph_of(layers, *arrays), Options(), ZEN3).llvm
        return sum("fmuladd" in x and "call void @" not in x for x in code.split("\ndefine "))

    assert multiply_adds(400, 336, 432, 304, 464) == multiply_adds(400, 336, 432)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_weights_stay_narrow(dtype):
    x, w = normal(9, 200).astype(dtype), normal(200, 96).astype(dtype)
    graph = specialize(graph_of(jnp.matmul, x, w), {1: w})
    loads = (x for kernel in kernels_of(graph) for y in kernel.stages for x in y.operand_loads)
    assert {load.tensor.nbytes for load in loads if load.tensor.is_constant} == {w.nbytes}
    (result,) = native.run(graph, [x, w])
    exact = x.astype(np.float64) @ w.astype(np.float64)
    np.testing.assert_allclose(result.astype(np.float64), exact, jnp.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("machine", [ZEN3, ICE_LAKE], ids=lambda x: x.name)
def test_a_large_kernel_has_several_tasks_for_each_of_64_threads(machine):
    for function, *shapes in (
        (jnp.matmul, (2048, 2048), (2048, 2048)),
        (lambda x, w, v: jnp.tanh(x @ w) @ v, (1500, 1024), (1024, 4096), (4096, 1024)),
        (jnp.sin, (1 << 24,)),
        (jax.nn.softmax, (4096, 4096)),
    ):
        for kernel in kernels_of(graph_of(function, *shaped(*shapes)), machine):
            if not kernel.stages[-1].is_packing:
                assert np.prod([*kernel.tile_counts.values()]) >= 3 * 64


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,kn->nm", "mk,nk->mn"])
def test_blocks_of_a_sum_are_exact_within_bounds_on_any_threads(subscripts):
    sizes = {"m": 29, "k": 53, "n": 37}
    a, b = (np.round(4 * normal(*map(sizes.get, x))) for x in subscripts[:5].split(","))
    graph = graph_of(lambda a, b: jnp.einsum(subscripts, a, b) + 1, a, b)
    for options in {"checked": True, "threads": 1}, {"threads": 3}:
        (result,) = native.run(graph, [a, b], machine=native.small_machine(), **options)
        np.testing.assert_array_equal(result, np.einsum(subscripts, a, b) + 1)


def test_a_long_sum_is_split_whatever_its_length():
    a, b = np.round(4 * normal(9, 211)), np.round(4 * normal(211, 35))
    graph, machine = graph_of(lambda a, b: jnp.abs(a @ b), a, b), native.small_machine()
    kernel = kernels_of(graph, machine)[0]
    assert any(x.reduce_axes and x.plan and x.plan.part for x in kernel.stages)
    assert any(kernel.fused_axes[at][-1].extent == 211 for at in kernel.tile_counts)
    (result,) = native.run(graph, [a, b], machine=machine, checked=True)
    np.testing.assert_array_equal(result, abs(a @ b))


def test_few_results_are_summed_in_several_chains():
    def sums(v, x):
        return v @ x, x.sum(0) + 5

    v, x = np.round(4 * normal(1003)), np.round(4 * normal(1003, 8))
    graph = graph_of(sums, v, x)
    stages = [x for kernel in kernels_of(graph) for x in kernel.stages if x.reduction_size > 999]
    assert [plan_stage(stage, ZEN3).chains for stage in stages] == [8, 8]
    for result, expected in zip(native.run(graph, [v, x]), sums(v, x), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("rows", "passes"), [(1001, 1), (100, 2)])
def test_a_tall_matrix_and_its_transpose_are_read_in_one_pass(rows, passes):
    def normal_product(a, x):
        return a.T @ jnp.tanh(a @ x)

    arrays = normal(rows, 150_000 // rows) / 16, normal(150_000 // rows)
    graph = graph_of(normal_product, *arrays)
    readers = [x for x in kernels_of(graph) if any(t.size == arrays[0].size for t in x.uses)]
    assert len(readers) == passes
    native.check(normal_product, *arrays, machine=native.small_machine())


def test_a_slice_that_each_trip_moves_is_not_packed_for_one_row():
    def layers(weights, h):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, weights)[0]

    with bisecting(OptBisect()) as seen:
        check(layers, normal(20, 200, 200) / 20, normal(200))
    (packed,) = (program for name, program in seen.snapshots if name == "packed")
    (loop,) = (step for step in packed.main.steps if isinstance(step, Loop))
    stages = [x for step in loop.body.steps if isinstance(step, Kernel) for x in step.stages]
    assert any(x.plan for x in stages) and not any(x.is_packing for x in stages)
