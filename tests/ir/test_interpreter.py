"""The kernel interpreter against the graph's, and the illegal kernels that it must reject."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import native, programs
from support.native import graph_of, normal
from support.programs_decoder import decoder_layer
from support.programs_numerical import numerical_chain
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.diagnose.faults.cases import Case
from tensorweld.diagnose.faults.comparison import Tolerance
from tensorweld.errors import CheckError
from tensorweld.ir.index import ZERO, clip, new_axis
from tensorweld.ir.interpreter import interpret, stages
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import program_after
from tensorweld.ir.scalars import Load, Tensor, to_index
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import F32, I32

STAGES = "inlined", "fused", "tiled"


def kernels_after(stage, graph, options):
    lowering = functools.partial(place, graph, options, native.small_machine())
    with native.short_chains():
        return program_after(stage, lowering)


def assert_right_after_each_stage(graph, inputs, numerics=Numerics.DEFAULT):
    case = Case(graph, inputs, Options(numerics), "cpu", 1, Tolerance(), numerics)
    for level in Case.inlined, Case.fused, Case.tiled:
        with (
            native.short_chains(),
            mock.patch.object(pipeline, "host_machine", native.small_machine),
        ):
            results = level(case, None)
        found = case.oracle.compare({f"result{n}": x for n, x in enumerate(results)})
        assert all(comparison.ok for comparison in found), (level.__name__, found)


@pytest.mark.parametrize("seed", range(40))
def test_generated_programs_agree_with_the_graph(seed, monkeypatch):
    monkeypatch.setattr(stages, "CHUNK_POINTS", 1 << 16 if seed % 2 else 50)
    program = programs.generate(seed, max_extent=20, kinds=programs.ALL_KINDS)
    numerics = Numerics.DEFAULT if seed % 5 else Numerics.STRICT
    options = Options(numerics, patterns=None if seed % 3 else ())
    for stage in STAGES:
        results = interpret(kernels_after(stage, program.graph, options), program.inputs)
        program.check([x.reshape(y.array.shape) for x, y in zip(results, program.expected)])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("generate", [decoder_layer, numerical_chain])
def test_quantized_products_caches_and_calls_agree_with_the_graph(generate, seed):
    assert_right_after_each_stage(*generate(seed))


@pytest.mark.parametrize("numerics", [Numerics.DEFAULT, Numerics.STRICT])
def test_scans_and_scatters_keep_their_order_across_chunks(numerics, monkeypatch):
    def function(x, at):
        return (
            jnp.cumsum(x, 0),
            jax.lax.cummax(x, 1, reverse=True),
            x[0].at[at].add(x[:, 0]),
            x[0].at[at].set(x[:, 1]),
            x[0].at[at].apply(lambda y: y * 2 + 1),
            jax.lax.switch(at[0] + 9, [jnp.sin, jnp.sort], x),
        )

    monkeypatch.setattr(stages, "CHUNK_POINTS", 8)
    inputs = normal(37, 6), np.arange(37, dtype=np.int32) ** 2 % 7
    assert_right_after_each_stage(graph_of(function, *inputs), inputs, numerics)


def reversing(**kernel):
    """Doubles a vector and reverses that, in one kernel as if the two shared their axis."""
    x, middle, y = (Tensor((8,), F32) for _ in range(3))
    i = new_axis(8)
    writes = Write(middle, i, Load(x, i) * 2), Write(y, i, Load(middle, 7 - i))
    scratch = {middle: kernel.pop("scratch")} if "scratch" in kernel else {}
    fused = Kernel(tuple(Stage((i,), (w,)) for w in writes), ((i, i),), scratch=scratch, **kernel)
    return Program((x,), Block((fused,), (y,)))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ({"tile": (4,), "scratch": 4}, "outside the tile"),
        ({"tile": (4,)}, "one task writes and another reads"),
        ({"tile": (8,), "scratch": 7}, "out of bounds"),
        ({"scratch": 8}, "outside the tile"),
    ],
)
def test_an_illegal_fusion_is_rejected(kernel, words):
    x = normal(8)
    np.testing.assert_array_equal(interpret(reversing(tile=(8,)), [x])[0], x[::-1] * 2)
    with pytest.raises(CheckError, match=words):
        interpret(reversing(**kernel), [x])


def test_points_past_a_dynamic_bound_are_not_computed():
    x, last, y, i = Tensor((4,), F32), Tensor((), I32), Tensor((4,), F32), new_axis(4)
    live = clip(to_index(Load(last, ZERO)), -1, 3) - i
    stage = Stage((i,), (Write(y, i, Load(x, i)),), bounds=(live,))
    program = Program((x, last), Block((Kernel((stage,)),), (y,)))
    (result,) = interpret(program, [np.float32([1, 2, 3, 4]), np.int32(1)])
    np.testing.assert_array_equal(result, [1, 2, np.nan, np.nan])
