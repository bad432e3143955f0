import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorweld as tw
from support.contrib import integers, normal
from support.decoders import (
    CONFIG,
    VOCABULARY,
    divergence,
    oracle_logits,
    tensors_for,
    write_checkpoint,
)
from tensorweld.llm.architecture import read_architecture
from tensorweld.llm.quantizing import quantize

IDS = integers(0, VOCABULARY, 70, dtype=int).tolist()


@pytest.mark.parametrize(
    ("shards", "changes"),
    [
        (1, {}),
        (3, {"model_type": "mistral", "sliding_window": 5, "tie_word_embeddings": False}),
        (1, {"model_type": "qwen2"}),
        (1, {"model_type": "qwen3"}),
    ],
)
def test_a_checkpoint_is_its_export(shards, changes, tmp_path):
    model = tw.llm.load(write_checkpoint(tmp_path, shards, **changes), target="reference")
    assert divergence(model.logits(IDS), oracle_logits(IDS, **changes)) < 0.005


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_head_in_the_file_is_used_though_the_config_ties_it(is_copy, tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    if is_copy:
        tensors = tensors_for(CONFIG)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        save_file(tensors, tmp_path / "model.safetensors")
    model = tw.llm.load(tmp_path, target="reference")
    expected = oracle_logits(IDS[:9], tie_word_embeddings=is_copy)
    assert divergence(model.logits(IDS[:9]), expected) < 0.005
    assert ("embedding" in model._engine._decoder._arrays) != is_copy


def test_weights_are_quantized_once(tmp_path):
    def stages():
        seen = set()
        tw.llm.load(tmp_path, target="reference", progress=lambda stage, *_: seen.add(stage))
        return seen

    write_checkpoint(tmp_path)
    assert "Quantizing" in stages()
    assert "Quantizing" not in stages()
    write_checkpoint(tmp_path)
    assert "Quantizing" in stages()


def test_rounding_is_to_the_nearest_code_and_keeps_each_peak():
    rows = normal(5, 70)
    rows[0, :32] = 0
    words, scales = quantize(rows)
    codes = words[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    restored = ((codes.reshape(5, 3, 32) - 8.0) * scales[..., None]).reshape(5, -1)
    steps = np.abs(scales).repeat(32, 1)[:, :70]
    is_clipped = codes.reshape(5, -1)[:, :70] == 15
    assert (np.abs(restored[:, :70] - rows) <= steps * np.where(is_clipped, 1, 0.5001)).all()
    np.testing.assert_array_equal(np.abs(restored).max(1), np.abs(rows).max(1))
    assert not restored[:, 70:].any()


def rotary(folder, **scaling):
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"head_dim": 16, "rope_scaling": scaling or None})
    )
    model = read_architecture(folder)
    return model.frequencies * 10000 ** (np.arange(8) / 8), model.amplitude


def test_rope_scaling(tmp_path):
    np.testing.assert_allclose(rotary(tmp_path)[0], 1, rtol=1e-6)
    np.testing.assert_allclose(rotary(tmp_path, type="linear", factor=4)[0], 0.25, rtol=1e-6)
    shared = {"factor": 8, "original_max_position_embeddings": 128}
    banded, _ = rotary(
        tmp_path, rope_type="llama3", low_freq_factor=1, high_freq_factor=4, **shared
    )
    np.testing.assert_allclose(banded, [1, 1, 0.42751, *[0.125] * 5], rtol=1e-4)
    ramped, amplitude = rotary(tmp_path, rope_type="yarn", **shared)
    np.testing.assert_allclose(ramped, [1, 0.70833, 0.41667, *[0.125] * 5], rtol=1e-4)
    assert amplitude == pytest.approx(1.20794, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"model_type": "gpt2"},
            tw.UnsupportedError,
            "unknown architecture 'gpt2'.*llama, mistral",
        ),
        ({"architectures": ["LlamaModel"]}, tw.UnsupportedError, "LlamaModel"),
        ({"rope_scaling": {"type": "longrope"}}, tw.UnsupportedError, "rope scaling 'longrope'"),
        ({"rope_scaling": "linear"}, tw.UnsupportedError, "one set of parameters"),
        ({"rope_parameters": {"full_attention": {}}}, tw.UnsupportedError, "for all layers"),
        ({"rope_theta": 1}, tw.ParseError, "rope_theta must be above 1"),
        ({"head_dim": 1e300}, tw.ParseError, "head_dim must be a whole number"),
        ({"hidden_act": "gelu"}, tw.UnsupportedError, "hidden_act is 'gelu'"),
        ({"quantization_config": {}}, tw.UnsupportedError, "quantized already"),
        ({"hidden_size": "64"}, tw.ParseError, "hidden_size must be a positive number"),
        ({"num_key_value_heads": 3}, tw.ParseError, "do not fit 3 key-value heads"),
        ({"intermediate_size": 80}, tw.ParseError, r"gate_proj.weight is \(512, 256\), but config"),
        ({"num_hidden_layers": 3}, tw.ParseError, "lacks the tensor model.layers.2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, error, message, tmp_path):
    (write_checkpoint(tmp_path) / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(error, match=message):
        tw.llm.load(tmp_path)


def with_a_nan(path):
    tensors = {name: x.astype(np.float32) for name, x in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.unlink(), "holds no model"),
        (lambda path: path.with_name("config.json").write_text("{"), "not valid JSON"),
        (with_a_nan, "up_proj.weight holds an infinity or a NaN"),
    ],
)
def test_damaged_files_are_named(damage, message, tmp_path):
    damage(write_checkpoint(tmp_path) / "model.safetensors")
    with pytest.raises(tw.Error, match=message):
        tw.llm.load(tmp_path)


def test_a_missing_folder_is_no_hub_name(tmp_path):
    with pytest.raises(tw.ArgumentError, match="there is no folder"):
        tw.llm.load(str(tmp_path / "absent"))
