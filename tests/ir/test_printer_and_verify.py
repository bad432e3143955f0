import pytest

from support.well_formed import InvalidGraphError, verify
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Forward, Result
from tensorweld.ir.printer import format_graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I32, ORDER, TensorType

VECTOR = TensorType((3,), F32)


def graph_of(types, body):
    return Graph(Region.of(parameters(types), body))


def effect(name, order):
    return ops.CustomCall(name, (order,), (ORDER,)).results[0]


def test_a_graph_prints_one_op_a_line_with_its_regions_indented():
    def main(x):
        loop = ops.While.of([ops.scalar(0, I32)], [], lambda i: i < 2, lambda i: [-i])
        return ops.Reverse(x, (0,)), loop.results[0]

    assert format_graph(graph_of([VECTOR], main)).splitlines() == [
        "main(%0: f32[3]):",
        "  %1: f32[3] = Reverse(%0, axes=(0,))",
        "  %2: i32[] = Splat(0)",
        "  %3: i32[] = While([%2])",
        "    cond(%4: i32[]):",
        "      %5: i32[] = Splat(2)",
        "      %6: i1[] = Compare(%4, %5, direction='LT')",
        "      return %6",
        "    body(%7: i32[]):",
        "      %8: i32[] = Neg(%7)",
        "      return %8",
        "  return %1, %3#0",
    ]


def test_a_chain_of_effects_is_valid():
    verify(graph_of([VECTOR, ORDER], lambda x, order: (x, effect("b", effect("a", order)))))


def leaking(x):
    return ops.While.of([x], [], lambda y: ops.scalar(0, I32) > 0, lambda y: [x + y]).results


def forked(order):
    return ops.AfterAll((effect("a", order), effect("b", order)), ORDER)


@pytest.mark.parametrize(
    ("types", "body", "message"),
    [
        ([VECTOR], leaking, "not a parameter of the region"),
        ([VECTOR], lambda x: Result(Forward((x,)), 0), "never dissolved"),
        ([ORDER], forked, "no order between them"),
        ([ORDER], lambda order: ops.AfterAll((), ORDER), "without taking one"),
        ([VECTOR, ORDER], lambda x, order: x, "just when it takes one"),
        ([ORDER, VECTOR], lambda order, x: (x, order), "only the last parameter"),
    ],
)
def test_a_malformed_graph_is_caught(types, body, message):
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph_of(types, body))
