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
from tensorweld.ir import ops
from tensorweld.llm import checkpoint
from tensorweld.llm.architecture import read_architecture
from tensorweld.llm.engine import Phase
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
    folder = write_checkpoint(tmp_path, shards, **changes)
    logits = tw.llm.load(folder, weights="original", target="reference").logits(IDS)
    np.testing.assert_allclose(logits, oracle_logits(IDS, "float", **changes), atol=1e-4)


def test_weights_have_8_bits_unless_others_are_asked_for(tmp_path):
    folder, expected = write_checkpoint(tmp_path), oracle_logits(IDS[:16], "float")
    errors, bits = {}, {}
    for weights in None, "int4":
        model = tw.llm.load(folder, weights=weights, target="reference")
        errors[weights] = divergence(model.logits(IDS[:16]), expected)
        bits[weights] = [
            model._engine.decoder.arrays[f"{x}.words"].shape[2] for x in ("0.o", "head")
        ]
    assert bits == {None: [8, 8], "int4": [4, 8]}
    assert errors[None] < 0.002 < errors["int4"] < divergence(oracle_logits(IDS[:16]), expected)
    with pytest.raises(tw.ArgumentError, match=r"weights must be one of.*not 'int2'"):
        tw.llm.load(folder, weights="int2")


def test_a_model_past_the_memory_is_told_of_int4(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "memory_bytes", lambda: 10**6)
    with pytest.raises(tw.LimitError, match=r'int8 weights take .*: use weights="int4"'):
        tw.llm.load(write_checkpoint(tmp_path))


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_head_in_the_file_is_used_though_the_config_ties_it(is_copy, tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    if is_copy:
        tensors = tensors_for(CONFIG)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        save_file(tensors, tmp_path / "model.safetensors")
    model = tw.llm.load(tmp_path, target="reference")
    expected = oracle_logits(IDS[:9], "float", tie_word_embeddings=is_copy)
    assert divergence(model.logits(IDS[:9]), expected) < 0.005
    assert ("embedding" in model._engine.decoder.arrays) != is_copy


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


def test_cached_code_holds_no_weights(model):
    """Or a real model's would be too large for the cache, and each load would compile it."""
    nodes = model._engine.graph(Phase.DECODE).main.nodes
    assert {
        x.name for x in nodes if isinstance(x, ops.Weight)
    } == model._engine.decoder.arrays.keys()


def restored(rows, bits):
    words, scales = quantize(rows, bits)
    codes = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & 2**bits - 1
    steps = scales.astype(np.float32).repeat(32, 1)
    return (codes.reshape(steps.shape) - 2.0 ** (bits - 1)) * steps, np.abs(steps)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_to_the_nearest_code(bits):
    rows = normal(5, 70) * np.float32([[1], [1e-20], [1], [1e20], [1]])
    rows[0, :32] = 0
    found, steps = restored(rows, bits)
    is_clipped = np.abs(rows) > steps[:, :70] * (2 ** (bits - 1) - 1)
    assert (np.abs(found[:, :70] - rows) <= steps[:, :70] * np.where(is_clipped, 2, 0.5001)).all()
    assert not found[:, 70:].any() and not found[0, :32].any()


def test_scales_give_less_error_than_the_peaks_would():
    rows = normal(300, 32)
    peaks = np.take_along_axis(rows, np.abs(rows).argmax(1)[:, None], 1) / -8
    nearest = np.clip(np.round(rows / peaks), -8, 7) * peaks
    importance = np.square(rows) + 0.1 * np.square(8 * peaks)
    found, plain = (
        (importance * np.square(x - rows)).sum() for x in (restored(rows, 4)[0], nearest)
    )
    assert found < 0.92 * plain


def rotary(folder, **scaling):
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"head_dim": 16, "rope_scaling": scaling or None})
    )
    rope = read_architecture(folder).rope
    return rope.frequencies * 10000 ** (np.arange(8) / 8), rope.amplitude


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


@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_rope_scaling_extends_the_context(kind, tmp_path):
    scaling = {"rope_type": kind, "factor": 4.0}
    write_checkpoint(tmp_path, max_position_embeddings=20, rope_scaling=scaling)
    assert tw.llm.load(tmp_path, target="reference").context == 80
    with pytest.raises(tw.ArgumentError, match="past the 80 positions"):
        tw.llm.load(tmp_path, context=81)


def test_dynamic_scaling_raises_the_base_past_the_trained_length(tmp_path):
    def load(name, **changes):
        folder = write_checkpoint(tmp_path / name, num_hidden_layers=1, **changes)
        return tw.llm.load(folder, weights="original", target="reference")

    model = load("a", max_position_embeddings=20, rope_scaling={"type": "dynamic", "factor": 4})
    for length, growth in (20, 1), (40, 5):
        expected = load(f"{length}", rope_theta=1e4 * growth ** (64 / 62)).logits(IDS[:length])
        np.testing.assert_allclose(model.logits(IDS[:length]), expected, atol=1e-4)
    runs = [model.generate(IDS[:length], 1, stop_at_eos=False) for length in (15, 16, 41, 42)]
    assert [list(run) and run.reused_tokens for run in runs] == [14, 15, 0, 0]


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
