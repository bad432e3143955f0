import numpy as np
import pytest

from support.rewriting import arg, region_of
from tensorweld.compiler.specialize import choose_guards, specialize
from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, TensorType

LANES = ops.Iota(TensorType((8,), I32), 0)


def masked(x, bound):
    return ops.where(ops.broadcast(bound, (8,)) > LANES, x, 0)


def guards(*results):
    return choose_guards(Graph(region_of(results)))


def test_a_specialized_parameter_is_no_longer_read():
    n, x = arg("i32"), arg("f32[8]")
    graph, data = Graph(region_of(masked(x, n))), np.ones(8, np.float32)
    assert specialize(graph, {0: 3}).main.evaluate(np.int32(7), data)[0].sum() == 3


def test_a_later_write_to_the_array_does_not_change_the_program():
    data = np.arange(3, dtype=np.float32)
    graph = specialize(Graph(region_of(-arg("f32[3]"))), {0: data})
    data[:] = 9
    assert graph.main.evaluate(data)[0].tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({1: 0}, "there are 1"),
        ({-1: 0}, "there are 1"),
        ({0: [1, 2]}, r"shape \(2,\)"),
        ({0: 1.5}, "does not hold"),
        ({0: 2**31}, "does not hold"),
        ({0: "4"}, "on '4'"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(values, message):
    with pytest.raises(ArgumentError, match=message):
        specialize(Graph(region_of(-arg("i32"))), values)


def test_mask_bounds_flags_and_branch_indices_are_guards():
    n, flag, index, x = arg("i32"), arg("i1"), arg("i32"), arg("f32[8]")
    params = parameters([x.type])
    branches = Region(params, params), Region.of(params, ops.Neg)
    chosen = ops.where(ops.broadcast(flag, (8,)), masked(x, n * n - 1), 1)
    assert guards(*ops.Case(index, (chosen,), branches).results) == (0, 1, 2)


def test_offsets_thresholds_on_data_and_trip_counts_are_not_guards():
    start, threshold, trips, x = arg("i32"), arg("i32"), arg("i32"), arg("i32[8]")
    wrapped = ops.where(start < 0, start + 8, start)
    loop = ops.While.of([ops.scalar(0, I32)], [trips], lambda i, n: i < n, lambda i, n: [i + 1])
    above = x > ops.broadcast(threshold, (8,))
    assert guards(ops.DynamicSlice(x, (wrapped,), (2,)), above, *loop.results) == ()


def test_a_bound_is_followed_into_a_loop_only_while_it_does_not_change():
    fixed, counter, x = arg("i32"), arg("i32"), arg("f32[8]")
    loop = ops.While.of(
        [fixed, counter, x],
        [],
        lambda n, i, x: i < 4,
        lambda n, i, x: (n, i + 1, masked(masked(x, n), i)),
    )
    assert guards(loop.results[2]) == (0,)
