"""A session that is run as a decoder's loop runs it: each present comes back as a past."""

import itertools

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import normal, oracle
from support.decoders import CACHE_HEADS, POSITIONS, SIZE, write_export
from support.onnx_text import assert_agrees, count_compiles, model
from tensorweld.compiler import cache


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"), "level0") / "model.onnx"


def steps(session, copies):
    names = [port.name for port in session.get_inputs()]
    pasts, total = [np.zeros((1, CACHE_HEADS, 0, SIZE), np.float32)] * (len(names) - 2), 0
    for ids in ([5, 6, 7], [8], [9], [10], [11]):
        total += len(ids)
        given = [np.array([ids]), np.ones((1, total), np.int64), *pasts]
        _, *pasts = results = session.run(None, dict(zip(names, given)))
        pasts = [x.copy() for x in pasts] if copies else pasts
        yield results


@pytest.mark.parametrize("copies", [False, True])
def test_a_growing_past_is_compiled_once(path, copies, monkeypatch):
    compiled, compile_graph = [], cache.compile_graph
    monkeypatch.setattr(cache, "compile_graph", lambda *x: compiled.append(x) or compile_graph(*x))
    ours = list(steps(tw.onnx.InferenceSession(path), copies))
    for results, expected in zip(ours, steps(oracle(str(path)), copies), strict=True):
        for actual, wanted in zip(results, expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, atol=1e-4)
    assert len(compiled) == 2, "the prompt, and the steps"


def test_a_position_past_the_rotary_tables_is_an_error(path):
    session = tw.onnx.InferenceSession(path, target="reference")

    def step(total):
        past = np.zeros((1, CACHE_HEADS, total - 1, SIZE), np.float32)
        feed = {port.name: past for port in session.get_inputs()}
        session.run(None, feed | {"input_ids": [[5]], "attention_mask": np.ones((1, total), int)})

    step(POSITIONS)
    with pytest.raises(tw.ArgumentError, match=f"rotary table .* but is {POSITIONS}"):
        step(POSITIONS + 1)


def test_a_present_that_comes_back_is_read_where_it_is(path, monkeypatch):
    from tensorweld.frontends import terms

    shared, padded = [], terms.padded

    def spy(x, *rest):
        whole = padded(x, *rest)
        shared.extend([np.shares_memory(x, whole)] * (x.ndim == 4))
        return whole

    monkeypatch.setitem(terms.FUNCTIONS, "padded", spy)
    *_, first = itertools.islice(run := steps(tw.onnx.InferenceSession(path), False), 2)
    kept = [x.copy() for x in first]
    shared.clear()
    list(run)
    assert shared and all(shared)
    for now, then in zip(first, kept, strict=True):
        np.testing.assert_array_equal(now, then)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_strided_argument_is_read_at_every_size(target):
    proto = model("(float[n,3] x) => (y) { s = NonZero(x)  y = Squeeze(s) }")
    wide = np.round(normal(128, 6))
    assert_agrees(proto, *({"x": wide[: 2 * n : 2, ::2]} for n in (1, 5, 64)), target=target)


def test_a_batch_of_any_size_shares_its_code(path, monkeypatch):
    graphs = count_compiles(monkeypatch)
    ours, theirs = tw.compile(tw.load(path), checked=True), oracle(str(path))
    names = [port.name for port in theirs.get_inputs()]
    for batch, past in (2, 3), (5, 9), (3, 2):
        pasts = [normal(batch, CACHE_HEADS, past, SIZE, seed=n) for n in range(len(names) - 2)]
        given = [np.arange(batch)[:, None], np.ones((batch, past + 1), np.int64), *pasts]
        for pair in zip(ours(*given), theirs.run(None, dict(zip(names, given))), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4, strict=True)
    assert len(graphs) == 1
