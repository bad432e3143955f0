"""Repeated layers and calls are compiled once, and give what the flat program does."""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.native import check, graph_of, load, normal
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower, place, simplify
from tensorweld.compiler.specialize import specialize
from tensorweld.fusion import inlining, tile_and_fuse
from tensorweld.fusion.outlining import outline
from tensorweld.fusion.repeats import Item, find_repeats
from tensorweld.ir import ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.location import Location, located
from tensorweld.ir.module import Graph
from tensorweld.ir.opt_bisect import program_after
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.remarks import collecting_remarks
from tensorweld.ir.types import F32, I32, I64, TensorType
from tensorweld.rewrites.matcher import Matcher
from tensorweld.runtime.abi import Prepacked
from tensorweld.runtime.host import host_machine
from tensorweld.schedule import tasks, tiling

EAGER = replace(
    host_machine(), thresholds=Thresholds(outlined_ops=8, function_ops=4, boundary_share=1)
)
FLAT = replace(host_machine(), thresholds=Thresholds(outlined_ops=1 << 30))
X = normal(12, 16)


def weights(count, *shapes):
    rng = np.random.default_rng(count)
    return [rng.normal(0, 0.3, shape).astype("f") for shape in shapes * count]


def residual(x, *ws):
    for up, down, gain in zip(ws[::3], ws[1::3], ws[2::3]):
        x = x + jax.nn.gelu((jax.nn.standardize(x) * gain) @ up) @ down
    return x


def residual_weights(count):
    return weights(count, (16, 32), (32, 16), (16,))


def training_step(x, *ws):
    loss, gradients = jax.value_and_grad(lambda ws: (residual(x, *ws) ** 2).mean())(ws)
    return loss, *(w - 0.1 * g for w, g in zip(ws, gradients))


def calls_in(graph, machine=EAGER):
    """How often each function is called."""
    nodes = simplify(graph, Options(), cpu=machine).nodes
    return sorted(Counter(x.body for x in nodes if isinstance(x, ops.Invoke)).values())


def points(graph, machine):
    kernels = place(graph, Options(), machine).main.steps
    return sum(stage.typical(stage.all_axes) for kernel in kernels for stage in kernel.stages)


def test_sixteen_layers_cost_the_passes_no_more_than_four():
    passes = {
        "inlined": (inlining.Inliner, "_reason_to_store"),
        "fused": (tile_and_fuse._Pair, "fuse"),
        "tiled": (tiling, "_tile"),
        "lowered": (tasks, "_loop_nest"),
    }

    def visits(layers):
        graph, counts = graph_of(training_step, X, *residual_weights(layers)), Counter()
        matched = Matcher.match

        def match(self, node, *rest):
            counts["rewritten"] += bool(node.operands) and type(node).__name__ != "Result"
            return matched(self, node, *rest)

        def counting(name, function):
            return lambda *arguments: counts.update([name]) or function(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            for name, (owner, attribute) in passes.items():
                patch.setattr(owner, attribute, counting(name, getattr(owner, attribute)))
            patch.setattr(Matcher, "match", match)
            lower(graph, Options(), EAGER)
        return counts

    few, many = visits(4), visits(16)
    assert set(few) == {"rewritten", *passes}
    assert all(many[name] <= 1.25 * few[name] for name in few), (few, many)


def test_a_training_step_has_a_function_for_each_sweep():
    arrays = X, *residual_weights(5)
    assert len(calls_in(graph_of(training_step, *arrays))) >= 2
    assert check(training_step, *arrays, machine=EAGER, rtol=1e-4).copies == 0


def test_the_usual_thresholds_outline_a_model_and_leave_a_short_one():
    def calls(layers):
        ws = weights(layers, (64, 256), (256, 64), (64,))
        return calls_in(graph_of(residual, normal(32, 64), *ws), host_machine())

    assert calls(2) == []
    assert calls(16)[0] >= 15


def test_each_call_gets_its_own_constants_and_they_are_prepacked():
    """Those of up to 1 KiB are otherwise folded into the code."""
    ws, x = [w / 4 for w in weights(5, (128, 96), (96, 128), (128,))], normal(64, 128)
    graph = specialize(graph_of(residual, x, *ws), dict(enumerate(ws, 1)))
    assert calls_in(graph)[0] >= 4
    actual = load(graph, rewrites=True, machine=EAGER)(x, *ws)
    np.testing.assert_allclose(actual, graph.main.evaluate(x, *ws), atol=2e-4)
    outlined, flat = (lower(graph, Options(), machine) for machine in (EAGER, FLAT))
    prepacked = [sum(isinstance(x, Prepacked) for x in each.data) for each in (outlined, flat)]
    assert prepacked[0] == prepacked[1] >= 10


def test_a_function_that_is_called_between_other_work():
    @jax.jit
    def field(y, a, b, c):
        for w in a, b, c:
            y = jnp.tanh(jax.nn.standardize(y) @ w)
        return y

    def runge_kutta(y, *ws):
        slopes = []
        for stage in range(4):
            slopes.append(field(y + sum(k / (stage + n + 2) for n, k in enumerate(slopes)), *ws))
        return y + sum(slopes)

    arrays = X, *weights(1, (16, 24), (24, 32), (32, 16))
    assert calls_in(graph_of(runge_kutta, *arrays))[0] >= 3
    check(runge_kutta, *arrays, machine=EAGER)


def test_donated_caches_are_still_updated_in_place():
    def decode(x, at, *state):
        caches = []
        for cache, w in zip(state[:5], state[5:]):
            caches.append(lax.dynamic_update_slice(cache, x @ w, (at, at * 0)))
            x = jax.nn.softmax(x @ caches[-1].T) @ caches[-1]
        return x, *caches

    arrays = X[:1], np.int32(3), *weights(5, (40, 16)), *weights(5, (16, 16))
    assert calls_in(graph_of(decode, *arrays))[0] >= 4
    assert check(decode, *arrays, machine=EAGER, donate=range(2, 7)).copies == 0
    assert check(decode, *arrays, machine=EAGER).copies == 5


def mlp(x, *ws):
    for w in ws:
        x = jnp.tanh(x @ w + 1)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, *ws: mlp(x, *ws)[:2],
        lambda x, *ws: mlp(jnp.broadcast_to(x[0], x.shape), *ws),
        lambda x, *ws: x @ ws[0] @ ws[1] @ ws[2] @ ws[3] @ ws[4] @ x[0],
    ],
    ids=["a slice goes up", "a broadcast goes down", "a chain is reassociated"],
)
def test_no_boundary_stops_a_rule_that_saves_work(function):
    graph = graph_of(function, normal(64, 16), *weights(12, (16, 16)))
    assert points(graph, EAGER) <= points(graph, FLAT)


def test_only_the_last_layer_is_inlined_for_a_slice_that_stops_there():
    def first_row(x, *ws):
        for w in ws:
            x = jnp.tanh(x @ w) - x.mean(0)
        return x[:1]

    graph = graph_of(first_row, X, *weights(8, (16, 16)))
    assert calls_in(graph)[0] >= 6
    assert points(graph, EAGER) <= points(graph, FLAT)


def test_layers_that_must_choose_a_layout_together_stay_flat():
    def convolutions(x, *ws):
        for w in ws:
            x = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME") + 1) * 2
        return x

    assert not calls_in(graph_of(convolutions, normal(1, 16, 8, 8), *weights(8, (16, 16, 3, 3))))
    assert not calls_in(graph_of(mlp, normal(64, 3), *weights(12, (3, 3))))


def test_a_deep_lattice_of_scalars_is_searched_in_linear_time():
    x = y = ops.scalar(0.5, F32)
    for _ in range(200):
        x, y = ops.Sin(x + y), x * y
    main = Region((), (x,))
    assert outline(main, EAGER).evaluate() == main.evaluate()


def masked_layers(count):
    """Rows past a computed length are never needed."""
    x, length = params = parameters([TensorType((64, 16), F32), TensorType((), I32)])
    rows = ops.Clamp(ops.scalar(1, I64), ops.convert(length, I64) * 2 + 1, ops.scalar(64, I64))
    for number, w in enumerate(weights(count, (16, 16))):
        with located(Location(name=f"layer {number}")):
            y = ops.Tanh(ops.Dot(x, ops.constant(w), ops.DotDims((1,), (0,)), F32))
            total = ops.reduce(ops.Add, ops.Prefix(y, 0, rows, ops.scalar(0, F32)), (0,))
            x = y - ops.broadcast(total, y.shape, (1,)) * 0.01
    return Graph(Region(params, (ops.Prefix(x, 0, rows, ops.Undefined(TensorType((), F32))),)))


def test_dynamic_bounds_reach_every_layer():
    graph, arrays = masked_layers(6), (normal(64, 16), np.array(4, np.int32))
    assert calls_in(graph)[0] >= 4
    assert points(graph, EAGER) == points(graph, FLAT)
    (actual,) = load(graph, rewrites=True, machine=EAGER)(*arrays)
    np.testing.assert_allclose(actual[:9], graph.main.evaluate(*arrays)[0][:9], atol=1e-5)


def test_a_report_names_each_layer_and_has_the_same_kernels():
    graph = masked_layers(6)
    with collecting_remarks():
        reported = place(graph, Options(), EAGER).main.steps
    names = {stage.location.name for kernel in reported for stage in kernel.stages}
    assert names >= {f"layer {number}" for number in range(6)}
    assert len(reported) == len(place(graph, Options(), EAGER).main.steps)


@pytest.mark.parametrize("stage", ["inlined", "fused", "tiled"])
def test_every_dump_can_be_interpreted(stage):
    arrays = X, *residual_weights(3)
    graph = graph_of(residual, *arrays)
    assert calls_in(graph)
    program = program_after(stage, lambda: place(graph, Options(), EAGER))
    np.testing.assert_allclose(interpret(program, arrays), graph.main.evaluate(*arrays), atol=1e-4)


@pytest.mark.parametrize(
    ("text", "cheap", "expected"),
    [
        ("xabcabcabcabcy", "abcxy", [["abc"] * 4]),
        ("xabcabcabcabcy", "c", [["cab"] * 3]),
        ("abcdXabcdYZabcd", "aXY", [["abcd"] * 3]),
        ("ababababab-cdecdecde", "abcde-", [["cde"] * 3, ["abab"] * 2]),
        ("abcabcabc", "", []),
        ("abcdefgh", "abcdefgh", []),
    ],
)
def test_repeats_are_cut_where_it_is_cheap(text, cheap, expected):
    items = [Item(ord(x), 1, 1, 0 if x in cheap else 1000) for x in text]
    found = find_repeats(items, 3, 3)
    assert [[text[x.start : x.stop] for x in repeat] for repeat in found] == expected
