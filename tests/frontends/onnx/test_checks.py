"""Bad indices, divisors, lengths and positions fail the call, and name the node and the value."""

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support import toolchains
from support.contrib import Draft, integers, normal, oracle, rotary_tables
from support.onnx_text import assert_agrees, model
from support.xla import run_on_xla
from tensorweld.cli import main

TABLE = np.float32([10, 20, 30])
LOOKUP = "(int64[2] i) => (y) { [lookup] y = Gather(w, i) }"


def longs(*numbers):
    return np.array(numbers, np.int64)


def session(text, target="cpu", **initializers):
    return tw.onnx.InferenceSession(model(text, **initializers), target=target)


@pytest.mark.parametrize("target", ["cpu", "reference", "opencl"])
def test_the_first_bad_index_is_named_and_the_session_stays_usable(target):
    if target == "opencl":
        toolchains.need_opencl()
    lookup = session(LOOKUP, target, w=TABLE)
    for indices, bad in ((2, 3), 3), ((-4, 7), -4), ((0, -(2**63)), -(2**63)), ((2**32, 0), 2**32):
        wanted = rf"node 'lookup' \(Gather\): an index must be from -3 to 2, but is {bad}$"
        with pytest.raises(tw.ArgumentError, match=wanted):
            lookup.run(None, {"i": longs(*indices)})
        assert lookup.run(None, {"i": longs(-3, 2)})[0].tolist() == [10, 30]
    assert lookup.stats.host_calls == 0


def _cases():
    x, cos, sin = normal(3, 4), *rotary_tables(6, 4)
    heads, past = normal(1, 1, 16), normal(1, 2, 5, 8)
    grouped = {"num_heads": 2, "kv_num_heads": 2, "outputs": 3}
    total = np.array(5, np.int32)

    def case(op, before, good, bad, after=(), dtype=np.int64, **attributes):
        given = np.array(good, dtype), np.array(bad, dtype)
        return pytest.param(op, before, *given, after, attributes, id=f"{op}{bad}")

    yield case("GatherElements", [x], [[2], [0]], [[2], [77]])
    yield case("GatherND", [x], [[2, -4]], [[2, 77]])
    yield case("ScatterElements", [x], [[2]], [[77]], [normal(1, 1)])
    yield case("ScatterND", [x], [[2]], [[77]], [normal(1, 4)], reduction="add")
    yield case("Gather", [normal(200)], [100], [-201], dtype=np.int32)
    yield case("Div", [longs(7, 8)], [2, 3], [2, 0])
    yield case("Mod", [np.uint8([7, 8])], [2, 3], [2, 0], dtype=np.uint8)
    yield case("ReverseSequence", [x], [3, 1, 0, 2], [3, 1, 0, 77])
    yield case(
        "MaxUnpool", [normal(1, 1, 2)], [[[0, 3]]], [[[0, 77]]], kernel_shape=[2], strides=[2]
    )
    yield case("RoiAlign", [normal(2, 1, 4, 4), np.float32([[0, 0, 2, 2]])], [1], [77])
    rnn = [normal(3, 1, 2), normal(1, 4, 2), normal(1, 4, 4), None]
    yield case("RNN", rnn, [2], [77], dtype=np.int32, hidden_size=4)
    yield case("RotaryEmbedding", [normal(1, 2, 1, 8), cos, sin], [[5]], [[77]])
    yield case("ms.RotaryEmbedding", [normal(1, 2, 1, 8)], [5], [-77], [cos, sin])
    yield case(
        "ms.MultiHeadAttention", [heads] * 3 + [None], [1], [77], dtype=np.int32, num_heads=2
    )
    for bad in 77, -77:
        before = [heads, heads, heads, past, past]
        yield case("ms.GroupQueryAttention", before, [4], [bad], [total], np.int32, **grouped)
    before = [heads, heads, heads, past, past, np.int32([4]), total, *rotary_tables(6, 8)]
    rotating = {**grouped, "num_heads": 1, "kv_num_heads": 1, "do_rotary": 1}
    before[3:5] = [normal(1, 1, 5, 16)] * 2
    yield case("ms.GroupQueryAttention", before, [[4]], [[77]], **rotating)
    codes, scales = integers(0, 256, 4, 16), normal(4, 1)
    yield case("ms.GatherBlockQuantized", [codes], [3, -4], [3, 77], [scales], block_size=32)


@pytest.mark.parametrize(("op", "before", "good", "bad", "after", "attributes"), list(_cases()))
def test_each_op_checks_its_data(op, before, good, bad, after, attributes):
    draft = Draft()
    outputs = draft.node(op, *before, draft.input(good, "data"), *after, **attributes)
    data = draft.model(outputs, 21 if op == "RoiAlign" else 23).SerializeToString()
    ours, theirs = tw.onnx.InferenceSession(data), oracle(data)
    wanted = rf"node 'y0_0' \(\S*{op.removeprefix('ms.')}\): .* {bad.flat[-1]}$"
    with pytest.raises(tw.ArgumentError, match=wanted):
        ours.run(None, {"data": bad})
    for found, expected in zip(
        ours.run(None, draft.feed), theirs.run(None, draft.feed), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_check_outlives_the_rewrites_of_what_it_guards():
    text = "(int64[2] i) => (y) { g = Gather(w, i)  y = Mul(g, zero) }"
    with pytest.raises(tw.ArgumentError, match=r"but is 9$"):
        session(text, w=longs(1, 2), zero=np.int64(0)).run(None, {"i": longs(0, 9)})


def test_one_bad_element_among_millions_is_found_by_any_thread():
    proto = model("(int32[3000000] x, int32[3000000] y) => (z) { z = Div(x, y) }")
    executable, x = tw.compile(tw.parse(proto), threads=3), np.arange(1, 3_000_001, dtype=np.int32)
    assert (executable(x, x)[0] == 1).all()
    for at in 0, 1_234_567, 2_999_999:
        with pytest.raises(tw.ArgumentError, match=r"node 'z' \(Div\): it divides an integer by 0"):
            executable(x, np.where(x == at + 1, 0, x))


CHASE = """(int64 start) => (end) {
    go = Constant<value = bool {1}>()
    [walk] end = Loop("", go, start) <body = b (int64 n, bool c, int64 at) => (bool d, int64 to) {
        [step] to = Gather(links, at)
        d = Greater(to, zero) }> }"""


def test_a_failure_ends_a_loop_that_would_not_end():
    """Clamped, the index 5 would lead to itself."""
    chase = session(CHASE, links=longs(0, 0, 1, 5), zero=np.int64(0))
    with pytest.raises(tw.ArgumentError, match=r"'walk' \(Loop\): node 'step' .* but is 5$"):
        chase.run(None, {"start": np.array(3)})
    assert chase.run(None, {"start": np.array(2)})[0] == 0


def test_a_trip_or_a_branch_that_does_not_run_does_not_fail():
    text = """(int64 n, bool c, int64 i) => (y, z) {
        y = Loop(n, "", one) <body = b (int64 t, bool p, float v) => (bool q, float u) {
            q = Identity(p)  g = Gather(w, i)  u = Add(v, g) }>
        z = If(c) <then_branch = t () => (float a) { a = Gather(w, i) },
                   else_branch = e () => (float b) { b = Identity(one) }> }"""
    feeds = [{"n": 0, "c": False, "i": 9}, {"n": 2, "c": True, "i": 1}]
    ours = assert_agrees(model(text, w=TABLE, one=np.float32(1)), *feeds)
    for change in {"n": 1}, {"c": True}:
        with pytest.raises(tw.ArgumentError, match=r"but is 9$"):
            ours.run(None, {name: np.array(x) for name, x in (feeds[0] | change).items()})


def test_a_check_on_a_counter_is_proved_and_the_loop_still_batched():
    text = """(float[64] x) => (y) {
        y = Loop(n, "") <body = b (int64 t, bool p) => (bool q, float u) {
            q = Identity(p)  g = Gather(x, t)  u = Neg(g) }> }"""
    proto = model(text, n=np.int64(64))
    assert_agrees(proto, {"x": normal(64)})
    assert "stablehlo.while" not in str(tw.optimize(tw.parse(proto)))


def test_an_index_that_decides_a_shape_fails_before_it_is_used():
    text = "(int64[2] i) => (y) { s = Gather(w, i)  y = ConstantOfShape(s) }"
    shaping = session(text, w=longs(1, 2, 3))
    with pytest.raises(tw.ArgumentError, match=r"node 's' \(Gather\).* but is 3$"):
        shaping.run(None, {"i": longs(0, 3)})
    assert shaping.run(None, {"i": longs(0, 2)})[0].shape == (1, 3)


def test_optimized_text_keeps_its_checks_and_xla_takes_it():
    better = tw.optimize(tw.optimize(tw.parse(model(LOOKUP, w=TABLE))))
    assert run_on_xla(str(better), [longs(-1, 0)])[0].tolist() == [30, 10]
    with pytest.raises(tw.ArgumentError, match=r"node 'lookup' .* but is 3$"):
        tw.compile(tw.parse(str(better)))(longs(0, 3))


@pytest.mark.parametrize("command", ["run", "verify", "bench --seconds 0", "explain"])
def test_random_inputs_of_a_command_pass_the_checks(command, tmp_path):
    text = "(int64[50] i, int64[50] d) => (y, z) { y = Gather(w, i)  z = Div(i, d) }"
    onnx.save(model(text, w=TABLE), tmp_path / "m.onnx")
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), str(tmp_path / "m.onnx")])
    assert tw.verify(tw.load(tmp_path / "m.onnx")).ok
