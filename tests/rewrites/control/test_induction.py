import pytest

from support.loops import fori, nodes_of, read, until, write
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.types import I8, I32, I64

X, Y, N = arg("f32[8]"), arg("f32[8]"), arg("i32[]")


def test_a_counter_ends_at_its_start_plus_its_steps_and_wraps_at_its_own_width():
    start, step = arg("i8[2]"), arg("i8[2]")
    loop = fori(300, lambda i, j, step: j - step, [start], [step], start=3, step=2)
    assert not nodes_of(assert_rewrites("while_op_induction_replacement", loop), ops.While)


@pytest.mark.parametrize("limit", [-5, 0, 1, 200])
def test_closed_forms_hold_for_a_run_time_limit(limit):
    loop = until(N, lambda i, wide, narrow: [wide + 7, narrow + 3], [arg("i64[]"), arg("i8[]")])
    results = assert_rewrites("while_op_induction_replacement", loop, inputs={N: limit})
    assert not nodes_of(results, ops.While)


def test_floats_and_steps_that_vary_have_no_closed_form():
    loop = fori(9, lambda i, x, j: [x + 0.1, j + i], [X, N])
    assert_unchanged("while_op_induction_replacement", loop.results[1:])


@pytest.mark.parametrize("limit", [0, 2])
def test_a_settled_carry_keeps_its_first_value_only_if_the_loop_never_runs(limit):
    loop = until(N, lambda i, x, y: y * y, [X], [Y])
    results = assert_rewrites("while_licm", loop.results[1], inputs={N: limit})
    assert not nodes_of(results, ops.While)


def test_a_settled_carry_of_a_counted_loop_is_its_value():
    assert_rewrites("while_licm", fori(9, lambda i, x, y: -y, [X], [Y]).results[1], to=-Y)


def test_a_call_that_might_fail_is_not_made_for_a_loop_that_may_not_run():
    loop = until(N, lambda i, x, y: ops.CustomCall("f", (y,), (y.type,)).results, [X], [Y])
    assert_unchanged("while_licm", loop.results[1])


def second_counter(start, step):
    def body(i, j, x):
        return [j + step, write(x, -read(x, i), j)]

    return fori(4, body, [start, X]).results[2]


def test_a_counter_in_step_with_the_tested_one_is_an_offset_from_it():
    results = assert_rewrites("while_counters_in_step", second_counter(ops.scalar(2, I32), 1))
    assert len(nodes_of(results, ops.While)[0].inits) == 2


def test_counters_of_another_pace_or_width_stay():
    assert_unchanged("while_counters_in_step", second_counter(ops.scalar(2, I32), 2))
    assert_unchanged("while_counters_in_step", second_counter(ops.scalar(2, I64), 1))


def indexed_by(index, **options):
    return fori(8, lambda i, x: x * ops.broadcast(read(x, index(i)), [8]), [X], **options)


@pytest.mark.parametrize(
    "index",
    [
        lambda i: ops.Select(i < 0, i + 8, i),
        lambda i: ops.Rem(i, ops.scalar(8, I32)),
        lambda i: ops.Clamp(ops.scalar(0, I32), i, ops.scalar(7, I32)),
        lambda i: ops.Convert(ops.Convert(i + 1, I64) - 1, I32),
        lambda i: ops.Reshape(read(ops.constant(list(range(3, 11))), i), ()) - 3,
    ],
)
def test_index_arithmetic_that_changes_nothing_goes(index):
    (loop,) = nodes_of(
        assert_rewrites("remove_no_ops_from_while_loop", indexed_by(index)), ops.While
    )
    (start,) = nodes_of(loop.body.results, ops.DynamicSlice)[0].starts
    assert loop.body.params[0] in (start, *start.operands)


@pytest.mark.parametrize(
    "loop",
    [
        indexed_by(lambda i: ops.Rem(i, ops.scalar(7, I32))),
        indexed_by(lambda i: ops.Select(i < 0, i + 8, i), start=-1),
        indexed_by(lambda i: ops.Max(i * 20, ops.scalar(0, I8)), dtype=I8),
    ],
)
def test_index_arithmetic_that_matters_on_one_trip_stays(loop):
    assert_unchanged("remove_no_ops_from_while_loop", loop)


def test_the_test_is_not_folded_by_the_range_inside_the_body():
    def body(i, x):
        return ops.Select(ops.broadcast(i < 8, [8]), x + 1, x)

    assert_rewrites("remove_no_ops_from_while_loop", fori(8, body, [X]))
