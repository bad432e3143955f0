"""Results are dropped only once all their readers are known."""

import pytest

from support.loops import fori
from support.rewriting import arg, assert_rewrites
from tensorweld.ir import ops
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I32

X, Y, AT = arg("i32[6]"), arg("i32[6]"), arg("i32[6]")
PARAMS = A, B, C, D = scalar_parameters([I32] * 4)
SUMS, ZERO = Region(PARAMS, (A + C, B ^ D)), ops.scalar(0, I32)
LOOP = fori(3, lambda i, x, y: (x * x, y * y), [X, Y])

ON_A_PAIR = {
    "split_variadic_scatter_op": lambda x: ops.Scatter(
        SUMS, (x, Y), AT, (Y, AT), ops.IndexingDims((), (0,), (0,), 1)
    ),
    "reduce_unused_results": lambda x: ops.Reduce(SUMS, (x, Y), (ZERO, ZERO), (0,)),
    "sort_simplify": lambda x: ops.Sort(Region(PARAMS, (A < B,)), (x, Y), 0),
    "while_deadresult": lambda x: LOOP.with_operands([LOOP.inits[0], x, Y]),
}


@pytest.mark.parametrize("rule", ON_A_PAIR)
def test_an_op_that_becomes_another_keeps_the_result_that_it_brings_a_reader_for(rule):
    first, twin = ON_A_PAIR[rule](X), ON_A_PAIR[rule](X + 0)
    assert_rewrites(["add_simplify", rule], [first.results[-2], twin.results[-1]])
