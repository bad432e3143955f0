import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support import decoders
from support.contrib import Draft, integers, normal
from support.decoders import (
    CONFIG,
    VOCABULARY,
    decoded_logits,
    divergence,
    oracle_logits,
    write_export,
)
from tensorweld.compiler import cache
from tensorweld.llm import engine, padding
from tensorweld.llm.export import Export
from tensorweld.runtime import cache_keys

IDS = integers(0, VOCABULARY, 90, dtype=int).tolist()
OUTSIDE_LAYERS = 4  # kernels: the mask's sum, the embedding, the last norm and the logits
PROMPT = 75  # a whole chunk, and one that is padded


@pytest.mark.parametrize("sizes", [(64, 128, 4, 2, 16), (96, 256, 3, 1, 32), (128, 352, 2, 2, 64)])
def test_a_small_layer_takes_no_more_kernels(sizes, tmp_path, monkeypatch):
    for name, size in zip(("HIDDEN", "INNER", "HEADS", "CACHE_HEADS", "SIZE"), sizes, strict=True):
        monkeypatch.setattr(decoders, name, size)
    path = write_export(tmp_path, "level4") / "model.onnx"
    pasts = [normal(1, sizes[3], 7, sizes[4], seed=n) for n in range(4)]
    inputs = [np.array([[9]]), np.ones((1, 8), np.int64), *pasts]
    module = tw.load(path)
    shapes = {name: x.shape for name, x in zip(module.program.param_names, inputs, strict=True)}
    executable = tw.compile(tw.Module(module.program.specialized(shapes, {})[0]))
    expected = tw.compile(module, "reference")(*inputs)[0]
    for each in executable, tw.compile(module):
        assert divergence(each(*inputs)[0][0], expected[0]) < 1e-4
    assert executable.stats.kernels <= 7 * CONFIG["num_hidden_layers"] + OUTSIDE_LAYERS


@pytest.mark.parametrize("form", ["level0", "level4", "packed", "qdq"])
def test_an_export_agrees_with_onnx_runtime(form, tmp_path):
    model = tw.llm.load(write_export(tmp_path, form))
    assert model.stats.kernels <= 7 * CONFIG["num_hidden_layers"] + OUTSIDE_LAYERS
    logits = decoded_logits(model, IDS, PROMPT)
    expected = oracle_logits(IDS, "qdq" if form == "qdq" else "level0")[PROMPT - 1 :]
    if form in ("level0", "qdq"):
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    else:
        assert 0 < divergence(logits, expected) < 0.005


def test_an_export_may_have_fewer_positions_than_a_chunk(tmp_path):
    folder = write_export(tmp_path, "level0", max_position_embeddings=32)
    logits = tw.llm.load(folder, target="reference").logits(IDS[:32])
    np.testing.assert_allclose(logits, oracle_logits(IDS[:32]), atol=1e-4)


@pytest.mark.parametrize("form", ["pruned", "appending"])
def test_other_forms_give_the_same_logits(form, tmp_path):
    model, expected = (
        tw.llm.load(write_export(tmp_path, form), target="reference"),
        oracle_logits(IDS),
    )
    np.testing.assert_allclose(
        decoded_logits(model, IDS, PROMPT), expected[PROMPT - 1 :], atol=1e-4
    )
    np.testing.assert_allclose(model.logits(IDS[:9]), expected[:9], atol=1e-4)
    assert model.context == 160  # the rows of its rotary tables


def test_an_export_reuses_the_whole_chunks_of_an_earlier_prompt(tmp_path):
    folder = write_export(tmp_path, "level4", num_hidden_layers=1)
    model, prompts = tw.llm.load(folder, target="reference"), [IDS[:70], IDS[:80], IDS[1:9]]
    runs = [model.generate(prompt, 3, stop_at_eos=False) for prompt in prompts]
    alone = list(map(list, runs))
    assert [run.reused_tokens for run in runs] == [0, 64, 0]
    assert model.generate_many(prompts, 3, stop_at_eos=False) == alone
    with pytest.raises(tw.ArgumentError, match="cannot be made int8"):
        tw.llm.load(folder, weights="int8")


def test_a_second_process_builds_no_graph(tmp_path):
    script = (
        "import sys, tensorweld as tw;"
        "print(list(tw.llm.load(sys.argv[1]).generate(range(9), 4)));"
        "print([x for x in ('jax', 'torch', 'tensorweld.rewrites') if x in sys.modules])"
    )

    def run():
        command = [sys.executable, "-c", script, folder]
        paths = {"PYTHONPATH": tw.__path__[0].removesuffix("tensorweld")}
        output = subprocess.check_output(command, env=os.environ | paths, text=True)
        return output.splitlines()

    folder = write_export(tmp_path, "level4", num_hidden_layers=1)
    (tokens, cold), (again, warm) = run(), run()
    assert (cold, warm, again) == ("['tensorweld.rewrites']", "[]", tokens)


def test_another_process_compiles_the_decoding_of_a_deep_model(tmp_path, monkeypatch):
    built, graph = [], engine.Engine.graph
    monkeypatch.setattr(engine, "_CACHES_WORTH_A_PROCESS", 2)
    monkeypatch.setattr(engine.Engine, "graph", lambda *xs: built.append(xs[1]) or graph(*xs))
    monkeypatch.setattr(cache, "cache_key", cache_keys.cache_key)  # as in that process
    model = tw.llm.load(write_export(tmp_path, "level0", num_hidden_layers=1), threads=2)
    assert built == [engine.Phase.PREFILL]
    expected = oracle_logits(IDS, num_hidden_layers=1)[PROMPT - 1 :]
    np.testing.assert_allclose(decoded_logits(model, IDS, PROMPT), expected, atol=1e-4)


def test_rewritten_weights_are_another_model(tmp_path):
    def source():
        return tw.llm.load(tmp_path, target="reference")._engine.decoder.source

    data = write_export(tmp_path, "level4", num_hidden_layers=1) / "model.onnx.data"
    before = source()
    assert source() == before
    data.write_bytes(data.read_bytes()[::-1])
    assert source() != before


def test_genai_config_names_the_file_the_end_and_the_context(tmp_path):
    (write_export(tmp_path, "level0") / "model.onnx").rename(tmp_path / "decoder.onnx")
    (tmp_path / "other.onnx").touch()
    with pytest.raises(tw.ArgumentError, match=r"decoder\.onnx, other\.onnx: name one"):
        tw.llm.load(tmp_path)
    first = int(oracle_logits(IDS[:2])[-1].argmax())
    settings = {
        "decoder": {"filename": "decoder.onnx"},
        "eos_token_id": [first],
        "context_length": 20,
    }
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}))
    model = tw.llm.load(tmp_path, target="reference")
    run = model.generate(IDS[:2])
    assert (list(run), run.stop_reason, model.context) == ([], "eos", 20)
    assert list(model.generate(IDS[:2], 1, stop_at_eos=False)) == [first]


def test_a_model_that_is_no_decoder_is_named(tmp_path):
    draft = Draft()
    onnx.save(draft.model(draft.node("Relu", draft.input(normal(3)))), tmp_path / "model.onnx")
    with pytest.raises(tw.UnsupportedError, match=r"unknown architecture.*no input 'input_ids'"):
        tw.llm.load(tmp_path)


def test_grouped_attention_needs_no_trial_unless_a_length_gets_past_it(tmp_path, monkeypatch):
    path = write_export(tmp_path, "level0", num_hidden_layers=1) / "model.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(padding, "PaddingCheck", None)
        assert tw.llm.load(path, target="reference").context == 160
    proto = onnx.load(path, load_external_data=False)
    proto.graph.node[-1].output[0] = "unscaled"
    node = onnx.helper.make_node
    proto.graph.node.extend(
        [
            node("Size", ["attention_mask"], ["length"]),
            node("Cast", ["length"], ["scale"], to=1),
            node("Mul", ["unscaled", "scale"], ["logits"]),
        ]
    )
    onnx.save(proto, path)
    with pytest.raises(tw.UnsupportedError, match="results change when its cache is padded"):
        tw.llm.load(path, target="reference")


def test_a_generation_stops_when_its_weights_are_overwritten(tmp_path):
    folder = write_export(tmp_path, "level0", num_hidden_layers=1)
    run = tw.llm.load(folder, target="reference").generate(IDS[:2])
    next(run)
    (folder / "model.onnx.data").write_bytes(b"")
    with pytest.raises(tw.ArgumentError, match="has been overwritten"):
        next(run)


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_trial_goes_as_deep_as_layers_differ(is_masked, tmp_path, monkeypatch):
    path = write_export(tmp_path, "appending", num_hidden_layers=5) / "model.onnx"
    counts, telling = [], padding._results_to_compare
    monkeypatch.setattr(
        padding, "_results_to_compare", lambda *xs: counts.append(telling(*xs)) or counts[-1]
    )
    if is_masked:
        assert (Export(path, {})._padding(128), counts) == ("left", [6, 6])
        return
    proto = onnx.load(path, load_external_data=False)
    last = [node for node in proto.graph.node if node.op_type == "MultiHeadAttention"][-1]
    last.input[4] = ""
    onnx.save(proto, path)
    with pytest.raises(tw.UnsupportedError, match="results change when its cache is padded"):
        tw.llm.load(path, target="reference")
