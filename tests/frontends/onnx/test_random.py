"""Unseeded draws are fresh, and seeded ones are a reproducible stream."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support.onnx_text import model

DRAW = "() => (y) {{ y = RandomUniform<shape = [4]{}>() }}"
LOOP = """(float[1] x) => (y) {{
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[K] v) => (bool d, float[L] w) {{
        d = Identity(c)
        r = RandomUniform<shape = [1], seed = 3.0>()
        {} }}> }}"""


def draws(text, count, feed=None, target="cpu", **initializers):
    session = tw.onnx.InferenceSession(model(text, **initializers), target=target)
    return np.array([session.run(None, feed or {})[0] for _ in range(count)])


def are_distinct(*arrays):
    numbers = np.concatenate([np.ravel(x) for x in arrays])
    return np.unique(numbers).size == numbers.size


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_unseeded_draws_differ_between_calls_and_sessions(target):
    assert are_distinct(*(draws(DRAW.format(""), 3, target=target) for _ in range(2)))


def test_two_unseeded_nodes_draw_apart():
    text = "() => (y) { a = RandomNormal<shape=[4]>() b = RandomNormal<shape=[4]>() y = Sub(a, b) }"
    assert draws(text, 1).all()


def test_unseeded_draws_differ_between_processes_and_forked_children(tmp_path):
    onnx.save(model(DRAW.format("")), tmp_path / "m.onnx")
    script = f"""if 1:
        import os, tensorweld as tw
        session = tw.onnx.InferenceSession({str(tmp_path / "m.onnx")!r})
        session.run(None, {{}})
        child = os.fork()
        os.write(1, f"{{session.run(None, {{}})[0].tolist()}}\\n".encode())
        os.waitpid(child, 0) if child else os._exit(0)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in "ab"]
    assert len(set(b"".join(runs).splitlines())) == 4


def test_a_seeded_stream_advances_and_repeats_in_another_session():
    first = draws(DRAW.format(", seed = 5.0"), 3)
    assert are_distinct(first, draws(DRAW.format(", seed = 6.0"), 3))
    np.testing.assert_array_equal(draws(DRAW.format(", seed = 5.0"), 3, target="reference"), first)


def test_a_seeded_stream_advances_across_shapes():
    text = "(float[n] x) => (y) { y = RandomUniformLike<seed = 1.0>(x) }"
    session = tw.onnx.InferenceSession(model(text))
    assert are_distinct(*(session.run(None, {"x": np.zeros(n, "f")})[0] for n in (2, 3, 2)))


def test_a_loop_draws_alike_whether_it_is_unrolled():
    feed = {"x": np.zeros(1, "f")}
    growing = draws(LOOP.format("w = Concat<axis = 0>(v, r)"), 2, feed, n=np.int64(5))[:, 1:]
    assert are_distinct(growing)
    last = draws(LOOP.format("w = Identity(r)"), 2, feed, n=np.int64(5))
    np.testing.assert_array_equal(last[:, 0], growing[:, -1])


def test_a_shape_and_the_values_beside_it_come_from_one_draw():
    text = """() => (kept, all) {
        all = RandomUniform<shape = [6]>()  high = Greater(all, half)
        picked = Compress(all, high)  kept = Identity(picked) }"""
    session, sizes = tw.onnx.InferenceSession(model(text, half=np.float32(0.5))), set()
    for _ in range(30):
        kept, every = session.run(None, {})
        np.testing.assert_array_equal(kept, every[every > 0.5])
        sizes.add(kept.size)
    assert len(sizes) > 1


def test_verify_gives_both_sides_the_same_draws():
    assert tw.verify(tw.parse(model(DRAW.format("")))).ok
