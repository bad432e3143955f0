import pytest

from support.loops import fori, nodes_of, read, total, until, write
from support.rewriting import arg, assert_rewrites, assert_unchanged, region_of
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F32, I8, I32
from tensorweld.rewrites import optimize_graph

FISSION = "greedy_while_loop_batch_fission"
X, OUT, ROW, AT = arg("f32[12,3]"), arg("f32[12,3]"), arg("f32[1,3]"), arg("i32[12]")


def over(trips, body, init=OUT, captures=(X,), **options):
    return fori(trips, body, [init], captures, **options).results[1]


def loop_free(results):
    return not nodes_of(results, ops.While)


def test_a_copy_loop_is_a_copy():
    copy = over(12, lambda i, out, x: write(out, read(x, i), i))
    assert_rewrites("while_is_copy_simplify", copy, to=X)


def test_a_loop_that_computes_is_no_copy():
    assert_unchanged("while_is_copy_simplify", over(12, lambda i, o, x: write(o, -read(x, i), i)))


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_map_over_rows_or_columns_is_one_op(axis, backwards):
    def body(i, out, x):
        return write(out, ops.Abs(read(x, i, axis=axis)), i, axis)

    trips = X.shape[axis]
    options = {"start": trips - 1, "step": -1} if backwards else {}
    assert_rewrites(FISSION, over(trips, body, **options), to=ops.Abs(X))


@pytest.mark.parametrize(
    ("source", "size", "target"),
    [
        (lambda i: i * 3 + 1, 2, lambda i: i * 2),
        (lambda i: 9 - i * 3, 3, lambda i: i * 3),
        (lambda i: i, 2, lambda i: i * 3 + 1),
        (lambda i: i * 5 - 2, 1, lambda i: 3 - i),
        (lambda i: i * i, 1, lambda i: ops.Rem(i * 5, ops.scalar(12, I32))),
    ],
)
def test_strided_overlapping_and_clamped_blocks(source, size, target):
    loop = over(4, lambda i, out, x: write(out, -read(x, source(i), size), target(i)))
    assert loop_free(assert_rewrites(FISSION, loop))


def test_a_narrow_index_wraps_as_it_did():
    loop = over(12, lambda i, out, x: write(out, -read(x, i * 50), i), dtype=I8)
    assert loop_free(assert_rewrites(FISSION, loop))


@pytest.mark.parametrize("offset", [0, 1])
def test_a_trip_may_read_its_own_row_or_one_that_is_yet_to_be_written(offset):
    loop = over(11, lambda i, out: write(out, -read(out, i + offset), i), captures=())
    assert loop_free(assert_rewrites(FISSION, loop))


@pytest.mark.parametrize(
    "body",
    [
        lambda i, out, x: write(out, read(out, i) + read(x, i), i + 1),
        lambda i, out, x: write(write(out, read(x, i), i + 1), -read(x, i, 2), i),
        lambda i, out, x: write(out, read(x, i), i) * 2,
    ],
)
def test_trips_that_depend_on_each_other_stay(body):
    assert_unchanged(FISSION, over(10, body), numerics="fast", native=True)


def test_writes_that_may_collide_are_batched_only_where_the_last_is_sure_to_win():
    def body(i, out, x, at):
        return write(out, -read(x, i), ops.reshape(read(at, i), ()))

    assert_unchanged(FISSION, over(12, body, captures=[X, AT]))
    assert loop_free(assert_rewrites(FISSION, over(12, body, captures=[X, AT]), native=True))
    assert_unchanged(FISSION, over(12, lambda i, out, x: write(out, -read(x, i), i + 1)))


def test_a_histogram_is_a_scatter():
    def body(i, out, x, at):
        at = ops.reshape(read(at, i), ())
        return write(out, read(out, at) - read(x, i), at)

    loop = over(12, body, captures=[X, AT])
    assert_unchanged(FISSION, loop, numerics="strict")
    assert loop_free(assert_rewrites(FISSION, loop, numerics="default"))


def accumulating(combine, init=ROW, table=X):
    return over(5, lambda i, running, x: combine(running, read(x, i * 2 + 1)), init, [table])


@pytest.mark.parametrize("combine", [ops.Add, ops.Sub, ops.Mul, ops.Max, ops.Min])
def test_an_accumulation_is_a_reduction(combine):
    loop = accumulating(combine)
    results = assert_rewrites("while_elementwise_reduction_to_reduce", loop, numerics="default")
    assert loop_free(results)


@pytest.mark.parametrize(
    ("loop", "numerics"),
    [
        (accumulating(ops.Add), "strict"),
        (accumulating(lambda running, term: term - running), "fast"),
        (accumulating(lambda running, term: running + term + running), "fast"),
        (accumulating(ops.Add, arg("bf16[1,3]"), arg("bf16[12,3]")), "default"),
        (over(1000, lambda i, time: time + 0.1, ROW, ()), "default"),
    ],
)
def test_accumulations_that_may_not_be_reordered_stay(loop, numerics):
    assert_unchanged("while_elementwise_reduction_to_reduce", loop, numerics=numerics)


def test_a_running_sum_stays_a_loop():
    def body(i, running, out, x):
        return [running + read(x, i), write(out, running + read(x, i), i)]

    assert_unchanged(FISSION, fori(12, body, [ROW, OUT], [X]).results[1:], numerics="fast")


def test_a_sum_of_products_is_one_product():
    def body(i, running, x):
        return running + ops.Dot(read(x, i * 2, 2), read(x, i * 2, 2), ops.DotDims((0,), (0,)), F32)

    (result,) = assert_rewrites(
        FISSION, over(6, body, ops.full([3, 3], 0, F32)), numerics="default"
    )
    assert isinstance(result, ops.Dot)


def test_independent_carries_leave_a_recurrence_behind():
    def body(i, h, out, last, x):
        return [h * h - read(x, i), write(out, -read(x, i), i), ops.Abs(read(x, i))]

    results = assert_rewrites(FISSION, fori(12, body, [ROW, OUT, ROW], [X]).results[1:])
    assert results[1] is -X
    assert len(nodes_of(results, ops.While)[0].inits) == 2


def test_nested_loops_become_one_op():
    def element(j, out, x, i):
        return ops.DynamicUpdateSlice(out, -ops.DynamicSlice(x, (i, j), (1, 1)), (i, j))

    loop = over(12, lambda i, out, x: over(3, element, out, [x, i]))
    assert_rewrites(FISSION, loop, to=-X)


@pytest.mark.parametrize("native", [False, True])
def test_a_batch_that_would_dwarf_the_operands_is_refused(native):
    def body(i, out, x):
        pairs = ops.Exp(x - ops.broadcast(read(x, i), x.shape))
        return write(out, ops.reshape(total(pairs), [1]), i)

    loop = over(5000, body, arg("f32[5000]"), [arg("f32[5000]")])
    assert_unchanged(FISSION, loop, native=native)


def test_a_run_time_trip_count_is_not_batched():
    loop = until(arg("i32[]"), lambda i, out, x: write(out, -read(x, i), i), [OUT], [X])
    assert_unchanged(FISSION, loop)


def recurrence(per_step, rows, width, **options):
    def body(i, h, x, w):
        return ops.Max(-h, per_step(ops.reshape(read(x, i), (rows, width)), w))

    x, w = arg(f"f32[80,{rows},{width}]"), arg(f"f32[{width},{width}]")
    return over(40, body, arg(f"f32[{rows},{width}]"), [x, w], **options)


def product(x, w):
    return ops.Dot(x, w, ops.DotDims((1,), (0,)), F32)


def cosine(x, w):
    return ops.Cos(x * 3)


@pytest.mark.parametrize("options", [{}, {"start": 79, "step": -2}])
@pytest.mark.parametrize(("per_step", "width"), [(product, 16), (cosine, 1)])
def test_narrow_work_on_a_scans_inputs_is_done_ahead(per_step, width, options):
    loop = recurrence(per_step, 1, width, **options)
    results = assert_rewrites("while_batch_ahead", loop, native=True)
    assert not nodes_of(nodes_of(results, ops.While)[0].body.results, ops.Dot | ops.Cos)


@pytest.mark.parametrize("per_step", [product, cosine])
def test_wide_work_and_text_are_left_in_the_loop(per_step):
    assert_unchanged("while_batch_ahead", recurrence(per_step, 16, 16), native=True)
    assert_unchanged("while_batch_ahead", recurrence(per_step, 1, 1))


def filtering(term, feedback=False, **options):
    """A state, and a second recurrence on a function of it."""

    def body(i, state, level, x):
        level = level * 0.5 + term(state)
        return state * 0.5 + read(x, i) + (level if feedback else 0), level

    first = arg("f32[1,1]")
    return fori(40, body, [first, -first], [arg("f32[80,1]")], **options).results


@pytest.mark.parametrize("options", [{}, {"start": 79, "step": -2}])
def test_a_recurrence_runs_before_the_functions_of_it(options):
    results = assert_rewrites("while_distribute", filtering(ops.Cos, **options), native=True)
    first, second = nodes_of(results, ops.While)
    assert nodes_of(second.body.results, ops.Cos) and not nodes_of(first.body.results, ops.Cos)


def test_cheap_functions_and_those_that_feed_back_stay_with_the_recurrence():
    assert_unchanged("while_distribute", filtering(ops.Abs), native=True)
    assert_unchanged("while_distribute", filtering(ops.Cos, feedback=True), native=True)
    assert_unchanged("while_distribute", filtering(ops.Cos))


@pytest.mark.parametrize("swap", [False, True])
def test_a_conditional_sum_is_a_masked_reduction(swap):
    def combine(running, term):
        return ops.Select(term > 0, *[running - term, running][:: -1 if swap else 1])

    assert loop_free(assert_rewrites(FISSION, accumulating(combine), numerics="default"))


def test_a_value_handed_to_the_next_trip_is_a_shifted_batch():
    def body(i, previous, out, x):
        return [-read(x, 11 - i), write(out, read(x, 11 - i) * previous, 11 - i)]

    assert loop_free(assert_rewrites(FISSION, fori(12, body, [ROW, OUT], [X]).results[1:]))


def test_a_long_recurrence_is_distributed_too():
    def body(i, state, level):
        return state * (1 - state) * 3.5, level + ops.Cos(state)

    loop = fori(100_000, body, [arg("f32[]"), arg("f32[]")])
    graph = optimize_graph(Graph(region_of(loop.results)), Numerics.DEFAULT, native=True)
    (left,) = nodes_of(graph.main.results, ops.While)
    assert not nodes_of(left.body.results, ops.Cos)
