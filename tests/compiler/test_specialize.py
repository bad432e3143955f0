import numpy as np
import pytest

from support.rewriting import arg, region_of
from tensorweld.compiler.auto_guards import choose_guards
from tensorweld.compiler.specialize import specialize
from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, TensorType

N = 1 << 15
ROW = f"f32[{N}]"


def masked(x, bound):
    return ops.where(ops.broadcast(bound, x.shape) > ops.Iota(TensorType(x.shape, I32), 0), x, 0)


def guards(*results):
    chosen = choose_guards(Graph(region_of(results)))
    return *chosen.params, *chosen.outcomes.results


def either(index, x, y):
    params = parameters([x.type, y.type])
    return ops.Case(index, (x, y), tuple(Region(params, (p,)) for p in params)).results[0]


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
    n, flag, index, x = arg("i32"), arg("i1"), arg("i32"), arg(ROW)
    chosen = ops.where(ops.broadcast(flag, (N,)), ops.Exp(masked(x, n * 2 - 1)), 1)
    assert guards(either(index, chosen, x)) == (0, 1, 2)


def test_a_computed_condition_is_the_guard_and_its_other_uses_stay():
    step, x = arg("i32"), arg(ROW)
    due = ops.Rem(step, ops.scalar(4, I32)).eq(0)
    graph = Graph(region_of([either(ops.convert(due, I32), x, ops.Exp(x)), step + 1]))
    chosen = choose_guards(graph)
    assert (chosen.params, chosen.outcomes.results) == ((), (due,))
    outcomes = chosen.evaluate(lambda at: np.int32(8))
    y, after = chosen.with_outcomes(graph, outcomes).main.evaluate(np.int32(5), np.zeros(N, "f"))
    assert (outcomes, y[0], after) == ([True], 1, 6)


def test_nothing_is_a_guard_that_removes_no_real_work():
    n, index, x, short = arg("i32"), arg("i32"), arg(ROW), arg("f32[7]")
    shared = ops.Exp(x)
    assert guards(either(index, shared, -shared)) == ()
    assert guards(masked(short, n)) == ()
    assert guards(masked(x, n), ops.Exp(ops.Exp(arg(f"f32[{N + 1}]")))) == ()


def test_offsets_thresholds_on_data_and_trip_counts_are_not_guards():
    start, threshold, trips, x = arg("i32"), arg("i32"), arg("i32"), arg(f"i32[{N}]")
    wrapped = ops.where(start < 0, start + 8, start)
    loop = ops.While.of([ops.scalar(0, I32)], [trips], lambda i, n: i < n, lambda i, n: [i + 1])
    above = x > ops.broadcast(threshold, (N,))
    assert guards(ops.DynamicSlice(x, (wrapped,), (2,)), above, *loop.results) == ()


def test_a_bound_is_followed_into_a_loop_only_while_it_does_not_change():
    fixed, counter, x = arg("i32"), arg("i32"), arg(ROW)
    loop = ops.While.of(
        [fixed, counter, x],
        [],
        lambda n, i, x: i < 4,
        lambda n, i, x: (n, i + 1, masked(masked(x, n), i)),
    )
    assert guards(loop.results[2]) == (0,)
