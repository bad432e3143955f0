"""Make a SmolLM2 checkpoint into GGUF files by llama.cpp's own recipes, Q8_0 and Q4_0.

    python benchmarks/make_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct out/135M

That writes out/135M-Q8_0.gguf and out/135M-Q4_0.gguf. The second keeps the head in Q8_0 for these
models, whose rows do not suit its usual Q6_K.

It needs gguf, llama-cpp-python, huggingface_hub, safetensors and ml_dtypes.
"""

import argparse
import ctypes
import json
import sys
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import llama_cpp
import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open


def add_settings(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, tokenizer):
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])


def add_tensors(writer, config, checkpoint):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name in checkpoint.offset_keys():
        tensor = checkpoint.get_tensor(name).astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns adjacent channels
            tensor = (
                tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hub_id")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(args.hub_id, allow_patterns=files))
    config, tokenizer = (json.loads((folder / name).read_text()) for name in files[:2])
    with tempfile.TemporaryDirectory() as scratch, safe_open(folder / files[2], "np") as checkpoint:
        floats = Path(scratch, "f32.gguf")
        writer = gguf.GGUFWriter(floats, "llama", use_temp_file=True)
        add_settings(writer, config)
        add_tokenizer(writer, tokenizer)
        add_tensors(writer, config, checkpoint)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        options, failures = llama_cpp.llama_model_quantize_default_params(), 0
        for recipe in "Q8_0", "Q4_0":
            options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}"), 1
            output = f"{args.output}-{recipe}.gguf".encode()
            failures += llama_cpp.llama_model_quantize(bytes(floats), output, ctypes.byref(options))
        return failures


if __name__ == "__main__":
    sys.exit(main())
