import pytest

from support.loops import branch, fori, nodes_of, until
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.region import parameters
from tensorweld.ir.types import ORDER

X, Y, ROW, N = arg("f32[20,30]"), arg("f32[20,30]"), arg("f32[30]"), arg("i32[]")
SPREAD = ops.Broadcast(ROW, X.shape, (1,))


def body_of(results):
    return nodes_of(results, ops.While)[0].body


@pytest.mark.parametrize("free", [SPREAD, ops.Iota(X.type, 1), ops.splat(2, X.type)])
def test_what_is_free_to_make_is_made_inside(free):
    loop = fori(3, lambda i, x, y: x + y, [X], [free])
    results = assert_rewrites("sink_literals_and_broadcasts", loop)
    assert nodes_of(body_of(results).results, type(free))
    case = branch(N, [X, free], ops.Add, lambda x, y: x)
    (sunk,) = nodes_of(assert_rewrites("sink_literals_and_broadcasts", case), ops.Case)
    assert free not in sunk.captures


def test_a_shared_broadcast_is_repeated_only_in_native_code():
    both = [fori(3, lambda i, x, y: x + y, [X], [SPREAD]), -SPREAD]
    assert_unchanged("sink_literals_and_broadcasts", both)
    assert_rewrites("sink_literals_and_broadcasts", both, native=True)


@pytest.mark.parametrize("native", [False, True])
def test_invariant_work_leaves_and_its_broadcast_stays(native):
    def body(i, x, row):
        return x * ops.Broadcast(ops.Exp(row) + row, x.shape, (1,))

    loop = until(N, body, [X], [ROW])
    results = assert_rewrites("hoist_invariants", loop, inputs={N: 2}, native=native)
    assert ops.Exp(ROW) + ROW in nodes_of(results, ops.While)[0].captures
    assert nodes_of(body_of(results).results, ops.Broadcast)


def test_work_leaves_an_inner_loop_only_as_far_as_it_is_invariant():
    def outer(i, x, y):
        return fori(2, lambda j, z, x, y: z + ops.Abs(x) * -y, [x], [x, y]).results[1]

    results = assert_rewrites("hoist_invariants", fori(2, outer, [X], [Y]))
    assert nodes_of(results, ops.While)[0].captures == (-Y,)


def test_what_is_cheaper_to_make_than_to_load_stays():
    def body(i, x, row):
        return x + ops.Broadcast(row, x.shape, (1,)) * ops.Iota(x.type, 0)

    assert_unchanged("hoist_invariants", fori(3, body, [X], [ROW]))


def test_a_large_result_of_small_operands_stays():
    def body(i, a, b):
        square = ops.Dot(b, b, ops.DotDims((), ()), b.dtype)
        return ops.Dot(square, a, ops.DotDims((1,), (0,)), a.dtype)

    assert_unchanged("hoist_invariants", fori(3, body, [arg("f32[4000]")], [arg("f32[4000]")]))


def test_hoisting_stops_at_the_budget():
    def body(i, x, y):
        for scale in range(2, 12):
            x = x * ops.Exp(y * scale)
        return x

    x, y = arg("f32[262144]"), arg("f32[262144]")
    results = assert_rewrites("hoist_invariants", fori(1, body, [x], [y]))
    assert len(set(nodes_of(results, ops.While)[0].captures) - {y}) == 5


def test_effects_and_endless_loops_stay():
    def printing(i, order, y):
        return ops.CustomCall("print", (y, order), (ORDER,)).results

    def searching(i, k, n):
        return k * ops.While.of([n], [], lambda n: n.ne(1), lambda n: [n * n]).results[0]

    assert_unchanged("hoist_invariants", fori(3, printing, parameters([ORDER]), [Y]))
    assert_unchanged("hoist_invariants", until(N, searching, [N], [arg("i32[]")]))


@pytest.mark.parametrize("limit", [0, 3])
def test_what_only_the_last_trip_needs_is_computed_after_the_loop(limit):
    loop = until(N, lambda i, h, out, y: [h * y, ops.Abs(h * y) - y], [X, Y], [Y])
    results = assert_rewrites("while_sink_last_value", loop, inputs={N: limit}, native=True)
    assert not nodes_of(body_of(results).results, ops.Abs)


def test_what_needs_a_value_from_before_the_last_trip_stays():
    assert_unchanged("while_sink_last_value", fori(3, lambda i, h, out: [-h, ops.Abs(h)], [X, Y]))
