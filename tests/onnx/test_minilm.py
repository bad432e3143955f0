"""A real sentence encoder from the Hugging Face hub, against ONNX Runtime."""

import os

import huggingface_hub
import numpy as np
import pytest

import tensorweld as tw
from given_codes import error_on_given_codes
from support.saving import c_caller, with_only_numpy
from support.toolchains import need_program

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")

# "The quick brown fox jumps over the lazy dog." and, padded, "It runs into the forest."
WORDS = np.array(
    [
        [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102],
        [101, 2009, 3216, 2046, 1996, 3224, 1012, 102, 0, 0, 0, 0],
    ],
    np.int64,
)
FEED = {"input_ids": WORDS, "attention_mask": np.sign(WORDS), "token_type_ids": WORDS * 0}


def download(name):
    try:
        return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


def encode(engine, name):
    return engine.InferenceSession(download(name)).run(None, FEED)[0]


def test_the_float_model_agrees():
    np.testing.assert_allclose(encode(tw.onnx, "model"), encode(onnxruntime, "model"), atol=1e-4)


def test_the_quantized_model_agrees_to_within_its_quantization_error():
    """One element that rounds the other way changes all later roundings, in any runtime."""
    ours, theirs = (encode(engine, "model_quantized") for engine in (tw.onnx, onnxruntime))
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(encode(onnxruntime, "model") - theirs)


def test_each_quantized_layer_agrees_on_the_same_codes():
    assert error_on_given_codes(download("model_quantized"), FEED) < 1e-4


def test_it_is_saved_with_open_sizes_and_run_with_only_numpy_and_from_c(tmp_path):
    need_program("ld", "binutils")
    shapes = {"batch_size": (2, 8), "sequence_length": (2, 128)}
    tw.onnx.InferenceSession(download("model")).save(tmp_path / "saved", shapes=shapes)
    np.savez(tmp_path / "feed.npz", **FEED)
    script = """import numpy as np, tensorweld as tw
np.save('out.npy', tw.onnx.InferenceSession('saved').run(None, dict(np.load('feed.npz')))[0])"""
    with_only_numpy(script, tmp_path)
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npy"), encode(onnxruntime, "model"), atol=1e-4
    )
    larger = {name: np.tile(x, (3, 7))[:5] for name, x in FEED.items()}
    expected = onnxruntime.InferenceSession(download("model")).run(None, larger)[0]
    output = c_caller(tmp_path / "saved", tmp_path)(*larger.values()).stdout
    np.testing.assert_allclose(np.frombuffer(output, np.float32), expected.ravel(), atol=1e-4)
