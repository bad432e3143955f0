"""A session that is run as a decoder's loop runs it: each present comes back as a past."""

import numpy as np
import onnx
import pytest
from tensorweld.onnx.kv_padding import find_kv_padding

import tensorweld as tw
from support.contrib import oracle
from support.decoders import CACHE_HEADS, POSITIONS, SIZE, write_export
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


@pytest.mark.parametrize("seen", ["attention_mask", "past_key_values.0.key", "present.1.value"])
def test_nothing_is_padded_if_another_node_sees_its_length(path, seen):
    graph = onnx.load(path, load_external_data=False).graph
    assert find_kv_padding(graph)
    graph.node.append(onnx.helper.make_node("Size", [seen], ["size"]))
    assert find_kv_padding(graph) is None
