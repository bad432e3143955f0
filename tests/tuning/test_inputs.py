import jax.numpy as jnp
import numpy as np
import pytest

from support.native import graph_of, normal
from support.quantized import graph_on
from support.tuning import MadeUpClock, tune
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.fusion.blocks import to_steps
from tensorweld.ir import ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F32
from tensorweld.tuning.inputs import InputGenerator, index_limits


def samples(graph):
    program = to_steps(pipeline.simplify(graph, Options()), Numerics.DEFAULT, Machine())
    generator = InputGenerator(index_limits(step.stages[0] for step in program.main.steps))
    return [generator.sample(param) for param in program.params]


def sum_of_a_prefix():
    def total(x, count):
        return ops.reduce(ops.Add, ops.Prefix(x, 0, count, ops.scalar(0, F32)), [0])

    return graph_on(total, normal(600, 100), np.int32(0))


def test_indices_cover_the_table_that_they_index():
    graph = graph_of(lambda table, at: table[at], normal(500, 8), np.zeros(9000, np.int32))
    assert set(samples(graph)[1]) == set(range(500))


def test_a_count_is_neither_empty_nor_full():
    assert 100 < samples(sum_of_a_prefix())[1] < 500


@pytest.mark.parametrize(
    "make",
    [
        sum_of_a_prefix,
        lambda: graph_of(lambda x: jnp.log(x).sum(0), normal(300, 200)),
        lambda: graph_of(
            lambda x, at, y: x.at[at].add(y), normal(50, 64), np.zeros(900, int), normal(900, 64)
        ),
    ],
    ids=["count", "logarithms", "update in place"],
)
def test_right_candidates_pass_the_check(make):
    kernels = tune(make(), MadeUpClock()).kernels
    assert kernels[0].tried > 1
    assert not any(kernel.wrong or kernel.failed for kernel in kernels)


def test_a_kernel_that_gives_only_nan_cannot_be_checked_and_is_left_alone():
    graph = graph_of(lambda x: jnp.sqrt(-1 - x * x).sum(0), normal(300, 200))
    assert tune(graph, MadeUpClock(lambda knobs, _: 0.5 ** len(knobs))).kernels[0].tried == 0
