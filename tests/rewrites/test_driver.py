import warnings

import pytest

from support.rewriting import arg, assert_evaluate_alike, region_of
from tensorweld.ir import ops
from tensorweld.ir.location import Location, located
from tensorweld.ir.node import Result
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import I32
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report, RewriteWarning
from tensorweld.rewrites.rule import Rule


def local_rule(*op_types, **options):
    return lambda function: Rule(function.__name__, op_types, function, **options)


def run(expression, *rules, numerics=Numerics.STRICT, trace=False):
    before, report = region_of(expression), Report(trace)
    after = rewrite(before, rules, numerics, report=report)
    return after, report


def count(region, op):
    return sum(isinstance(node, op) for node in region.all_nodes())


@local_rule(ops.Neg)
def cancel(op):
    return op.x.x if isinstance(op.x, ops.Neg) else None


@local_rule(ops.Elementwise)
def sink_reverse(op, context):
    match op:
        case ops.Abs(ops.Reverse(x, axes) as view) | ops.Neg(ops.Reverse(x, axes) as view):
            if context.used_once(view):
                return ops.Reverse(op.with_operands([x]), axes)


@local_rule(ops.Slice)
def merge_slices(op):
    if isinstance(op.x, ops.Slice):
        start = op.x.starts[0]
        return ops.slice_axis(op.x.x, 0, start + op.starts[0], start + op.limits[0])


@local_rule(ops.Slice)
def compute_only_the_box(op, context):
    if not isinstance(op.x, ops.Elementwise):
        return None
    users = context.users(op.x)
    if not users or not all(isinstance(user, ops.Slice) for user in users):
        return None
    low, high = min(user.starts[0] for user in users), max(user.limits[0] for user in users)
    if high - low < op.x.size:
        box = op.x.with_operands(ops.slice_axis(x, 0, low, high) for x in op.x.operands)
        return ops.slice_axis(box, 0, op.starts[0] - low, op.limits[0] - low)


@local_rule(ops.Barrier)
def drop_unused(op, context):
    used = sorted(user.index for user in context.users(op))
    if len(used) < len(op.xs):
        kept = dict(zip(used, ops.Barrier(tuple(op.xs[index] for index in used)).results))
        return [kept.get(index, ops.splat(0, x.type)) for index, x in enumerate(op.xs)]


def test_a_chain_that_a_view_sinks_through_is_rewritten_to_its_end():
    x = arg("f32[5]")
    y = ops.Reverse(x, (0,))
    for _ in range(1500):
        x, y = ops.Abs(-x), ops.Abs(-y)
    after, report = run(y, sink_reverse)
    assert after.results == (ops.Reverse(x, (0,)),)
    assert report.counts == {"sink_reverse": 3000}


def test_a_shared_value_is_not_used_once_until_its_other_user_dies():
    x = arg("f32[5]")
    view = ops.Reverse(x, (0,))
    assert not run([ops.Abs(view), view + view], sink_reverse)[1].counts
    assert not run([ops.Abs(view), view], sink_reverse)[1].counts

    @local_rule(ops.Max)
    def first(op):
        return op.x

    after, _ = run(ops.Max(ops.Abs(view), view + view), sink_reverse, first)
    assert after.results == (ops.Reverse(ops.Abs(x), (0,)),)


def test_a_demand_climbs_a_long_chain_of_diamonds():
    y = arg("i32[9]")
    for _ in range(1000):
        y = y + y * y
    after, _ = run(ops.slice_axis(y, 0, 2, 4), compute_only_the_box)
    assert count(after, ops.Slice) == 1
    assert {node.shape for node in after.nodes if isinstance(node, ops.Elementwise)} == {(2,)}


def test_overlapping_readers_share_one_box():
    y = arg("i32[400]")
    for _ in range(150):
        y = ops.slice_axis(y, 0, 0, y.size - 1) * ops.slice_axis(y, 0, 1, y.size)
    y = ops.slice_axis(y, 0, 5, 8)
    after, _ = run(y, compute_only_the_box, merge_slices)
    assert count(after, ops.Mul) == 150
    assert max(node.size for node in after.nodes if isinstance(node, ops.Mul)) == 3 + 149
    assert_evaluate_alike(region_of(y), after)


def test_ops_that_become_one_keep_the_results_that_either_needs():
    x, y, z = arg("f32[2]"), arg("f32[3]"), arg("f32[4]")
    results = Result(ops.Barrier((x, y, z)), 0), Result(ops.Barrier((x, ops.Neg(-y), z)), 1)
    after, _ = run(results, cancel, drop_unused)
    assert after.results == ops.Barrier((x, y)).results


def test_more_benefit_goes_first_even_when_it_needs_the_users():
    def asking(op, context):
        return ops.Abs(op.x) if context.users(op) else None

    def plain(op):
        return ops.Floor(op.x)

    x = arg("f32[2]")
    for benefit, winner in (2, ops.Abs), (0, ops.Floor):
        rules = (
            Rule("plain", (ops.Neg,), plain),
            Rule("asking", (ops.Neg,), asking, benefit=benefit),
        )
        assert run(ops.Ceil(-x), *rules)[0].results == (ops.Ceil(winner(x)),)


def test_nested_regions_are_rewritten_and_a_settled_one_is_not_tried_again():
    tried = []

    @local_rule(ops.Floor)
    def watch(op, context):
        context.used_once(op)
        tried.append(op)

    def body(i, x):
        return i + 1, ops.Floor(ops.Neg(-x))

    loop = ops.While.of([ops.scalar(0, I32), arg("f32[9]")], [], lambda i, x: i < 2, body)
    after, _ = run(ops.slice_axis(-loop.results[1], 0, 0, 2), cancel, watch, compute_only_the_box)
    assert count(after, ops.Neg) == 1
    assert len(tried) == 1


def test_a_rule_is_tried_again_only_if_the_uses_that_it_asked_about_change():
    answers = []

    @local_rule(ops.Floor)
    def watch(op, context):
        answers.append(context.use_count(op.x))

    x = arg("f32[2]")
    run([ops.Floor(x), ops.Ceil(x)], watch)
    run(
        [ops.Floor(x), ops.Ceil(x)],
        watch,
        Rule("zero", (ops.Ceil,), lambda op: ops.splat(0, op.type)),
    )
    assert answers == [2, 2, 1]


def test_rules_that_undo_each_other_are_named():
    @local_rule(ops.Floor)
    def up(op):
        return ops.Ceil(op.x)

    @local_rule(ops.Ceil)
    def down(op):
        return ops.Floor(op.x)

    with pytest.warns(RewriteWarning, match="kept firing: down, up$"):
        _, report = run(ops.Floor(ops.Neg(-arg("f32[2]"))), up, down, cancel)
    assert report.unfinished == ("down", "up")


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("grow", [lambda op: ops.Abs(-op.x), lambda op: ops.Neg(-op)])
def test_a_rule_that_never_stops_is_stopped(grow, asks):
    @local_rule(ops.Abs)
    def endless(op, context):
        if asks:
            context.users(op)
        return grow(op)

    y = -ops.Abs(arg("i32[2]"))
    with pytest.warns(RewriteWarning, match="endless"):
        after, _ = run(y, endless)
    assert count(after, ops.Abs) == 1


def test_a_replacement_with_a_huge_tensor_is_refused():
    def copying(op, context):
        copies = ops.broadcast(op.x, (context.parameter, 1000))
        return ops.Floor(ops.reshape(ops.slice_axis(copies, 0, 0, 1), (1000,)))

    y = ops.Ceil(arg("f64[1000]"))
    assert run(y, Rule("copying", (ops.Ceil,), copying, parameter=10))[1].counts
    after, report = run(y, Rule("copying", (ops.Ceil,), copying, parameter=10**6))
    assert (after.results, report.over_budget) == ((y,), {"copying": 1})


def test_a_rewrite_that_raises_the_order_of_the_work_is_refused():
    def all_pairs(op):
        pairs = ops.Broadcast(op.x, (1000, 1000), (0,)) * ops.Broadcast(op.x, (1000, 1000), (1,))
        return ops.reduce(ops.Max, pairs, [1])

    y = ops.Ceil(arg("f32[1000]"))
    after, report = run(y, Rule("all_pairs", (ops.Ceil,), all_pairs))
    assert (after.results, report.over_budget) == ((y,), {"all_pairs": 1})


@pytest.mark.parametrize("fault", [lambda op: op.missing, lambda op: op.x < 0])
def test_a_faulty_rule_is_reported_and_skipped(fault):
    with located(Location("model.py", 7, 1)):
        y = -arg("f32[2]")
    with pytest.warns(RewriteWarning, match="rule faulty was skipped on Neg.* at model.py:7"):
        after, _ = run(y, Rule("faulty", (ops.Neg,), fault))
    assert after.results == (y,)


def test_rules_run_only_under_the_numerics_that_they_need():
    fast = Rule("fast", (ops.Sub,), lambda op: ops.splat(0, op.type), needs=Numerics.FAST)
    x = arg("f32[2]")
    assert not run(x - x, fast, numerics=Numerics.DEFAULT)[1].counts
    assert run(x - x, fast, numerics=Numerics.FAST)[1].counts


def test_bounded_tensors_are_left_alone():
    x = ops.SetDimensionSize(arg("f32[4]"), arg("i32"), 0)
    assert not run(ops.Neg(-x), cancel)[1].counts


def test_the_trace_and_the_replacement_keep_the_location():
    place = Location("model.py", 3, 5)
    with located(place):
        y = ops.Abs(ops.Reverse(arg("f32[2]"), (0,)))
    with warnings.catch_warnings(action="error"):
        after, report = run(y, sink_reverse, trace=True)
    assert after.results[0].x.location == place
    assert list(map(str, report.firings)) == [
        "sink_reverse: Abs(Reverse): f32[2] => Reverse(Abs): f32[2]  at model.py:3:5"
    ]
