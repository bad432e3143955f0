"""A tiny decoder with random weights, as a checkpoint and as each kind of ONNX export."""

import json

import ml_dtypes
import numpy as np
import onnx
import tokenizers
from safetensors.numpy import save_file

from support.contrib import Draft, normal, oracle, rotary_tables
from tensorweld.llm.engine import Span

VOCABULARY, HIDDEN, INNER, HEADS, CACHE_HEADS, SIZE, POSITIONS = 600, 256, 512, 4, 2, 64, 160
END = 256
"""The tokens before it are the bytes."""
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": CACHE_HEADS,
    "head_dim": SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": POSITIONS,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}


def tensors_for(config):
    """Named as in a checkpoint, in bf16."""
    keys, kind = CACHE_HEADS * SIZE, config["model_type"]
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCABULARY, HIDDEN
    rows = {"q": HIDDEN, "k": keys, "v": keys}
    layer = {f"self_attn.{x}_proj.weight": (n, HIDDEN) for x, n in (rows | {"o": HIDDEN}).items()}
    layer |= {f"mlp.{x}_proj.weight": (INNER, HIDDEN) for x in ("gate", "up")}
    layer |= {"mlp.down_proj.weight": (HIDDEN, INNER)}
    layer |= {f"{x}_layernorm.weight": (HIDDEN,) for x in ("input", "post_attention")}
    layer |= {f"self_attn.{x}_proj.bias": (n,) for x, n in rows.items() if kind == "qwen2"}
    layer |= {f"self_attn.{x}_norm.weight": (SIZE,) for x in "qk" if kind == "qwen3"}
    for at in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{at}.{name}": shape for name, shape in layer.items()}
    return {
        name: (normal(*shape, seed=seed) * 0.07 + ("norm" in name)).astype(ml_dtypes.bfloat16)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write_tokenizer(folder):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    vocabulary |= {"<end>": END} | {f"w{n}.": n for n in range(END + 1, VOCABULARY)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    described = {
        "version": "1.0",
        "added_tokens": [{"id": END, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    tokenizers.Tokenizer.from_str(json.dumps(described)).save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, shards=1, **changes):
    config = CONFIG | changes
    tensors = tensors_for(config)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = (
        [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: names[at % shards] for at, name in enumerate(tensors)}
    for file in names:
        save_file({k: x for k, x in tensors.items() if homes[k] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    write_tokenizer(folder)
    return folder


def _nearest(matrix):
    """Bytes of two 4-bit codes, and a scale for each block of 32 that makes its peak code 0."""
    blocks = matrix.reshape(len(matrix), -1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2) / -8
    codes = np.clip(np.floor(blocks / scales + 8.5), 0, 15).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


class _Export(Draft):
    """The graph that onnxruntime-genai's builder makes. `form` is level0, level4, packed, qdq or
    pruned; appending, for attention that only concatenates; or float, for a checkpoint as it is."""

    def __init__(self, form, config):
        super().__init__()
        self.form, self.config, self.presents = form, config, []
        self.tensors = {k: x.astype(np.float32) for k, x in tensors_for(config).items()}
        positions = config["max_position_embeddings"]
        self.tables = [self.weight(x) for x in rotary_tables(positions, SIZE // 2)]
        ids = self.input(np.int64(0), "input_ids", ["batch", "tokens"])
        mask = self.input(np.int64(0), "attention_mask", ["batch", "total"])
        if form == "appending":
            self.input(np.int64(0), "position_ids", ["batch", "tokens"])
            self.mask = self.node("Cast", mask, to=onnx.TensorProto.INT32)
        else:
            last = self.node("ReduceSum", mask, np.array([1]), keepdims=0)
            last = self.node("Sub", last, np.array([1]))
            total = self.node("Gather", self.node("Shape", mask), np.array(1))
            self.lengths = [self.node("Cast", x, to=onnx.TensorProto.INT32) for x in (last, total)]
        embedding = self.tensors["model.embed_tokens.weight"]
        head = self.packed(self.tensors.get("lm_head.weight", embedding))
        stream = self.embedded(ids, embedding, head)
        gain = self.tensors["model.layers.0.input_layernorm.weight"]
        x = self.node("SimplifiedLayerNormalization", stream, gain, epsilon=1e-5)
        for at in range(layers := config["num_hidden_layers"]):
            layer = f"model.layers.{at}."
            x, stream = self.added(
                stream, self.attention(x, at), f"{layer}post_attention_layernorm"
            )
            norm = f"model.layers.{at + 1}.input_layernorm" if at + 1 < layers else "model.norm"
            x, stream = self.added(stream, self.feed_forward(x, f"{layer}mlp."), norm)
        if form == "pruned":
            x = self.node("Unsqueeze", self.node("Gather", x, np.array(-1), axis=1), np.array([1]))
        self.node("Identity", self.product(x, head), outputs=["logits"])

    def packed(self, matrix):
        if self.form == "float":
            return self.weight(np.ascontiguousarray(matrix.T)), None, matrix.shape
        data, scales = _nearest(matrix)
        if self.form == "qdq":
            codes = np.stack([data & 15, data >> 4], -1).reshape(matrix.shape).astype(np.int8) - 8
            data, scales = codes.T.astype(ml_dtypes.int4), scales.T
        return self.weight(data), self.weight(scales), matrix.shape

    def product(self, x, packed):
        data, scales, (rows, depth) = packed
        if self.form == "float":
            return self.node("MatMul", x, data)
        if self.form == "qdq":
            weights = self.node("DequantizeLinear", data, scales, axis=0, block_size=32)
            return self.node("MatMul", x, weights)
        level = {"accuracy_level": 4} if self.form in ("level4", "packed") else {}
        sizes = {"K": depth, "N": rows, "bits": 4, "block_size": 32}
        return self.node("ms.MatMulNBits", x, data, scales, **sizes, **level)

    def linear(self, x, *names):
        def stacked(part):
            return np.concatenate([self.tensors[f"{name}_proj.{part}"] for name in names])

        y = self.product(x, self.packed(stacked("weight")))
        return (
            self.node("Add", y, stacked("bias")) if f"{names[0]}_proj.bias" in self.tensors else y
        )

    def embedded(self, ids, embedding, head):
        if self.form in ("qdq", "float") or "lm_head.weight" in self.tensors:
            return self.node("Gather", embedding, ids)
        rows = self.node("Reshape", head[0], np.array([VOCABULARY, HIDDEN // 2]))
        return self.node("ms.GatherBlockQuantized", rows, ids, head[1], bits=4, block_size=32)

    def added(self, stream, x, norm):
        operands = stream, x, self.tensors[f"{norm}.weight"]
        names = [f"{norm}:0", "", "", f"{norm}:3"]
        self.node("ms.SkipSimplifiedLayerNormalization", *operands, outputs=names, epsilon=1e-5)
        return names[::3]

    def feed_forward(self, x, mlp):
        if self.form == "packed":
            both = self.linear(x, f"{mlp}gate", f"{mlp}up")
            gate, up = self.node("Split", both, np.array([INNER] * 2), axis=-1, outputs=2)
        else:
            gate, up = self.linear(x, f"{mlp}gate"), self.linear(x, f"{mlp}up")
        active = self.node("Mul", gate, self.node("Sigmoid", gate))
        return self.linear(self.node("Mul", active, up), f"{mlp}down")

    def by_head(self, x, then):
        x = self.node("Reshape", x, np.array([0, 0, -1, SIZE]))
        return self.node("Reshape", then(x), np.array([0, 0, -1]))

    def attention(self, x, at):
        layer, is_grouped = f"model.layers.{at}.self_attn.", self.form != "appending"
        shape = ["batch", CACHE_HEADS, "past", "size"] if is_grouped else [1, HEADS, "past", SIZE]
        parts = "key", "value"
        pasts = [self.input(np.float32(0), f"past_key_values.{at}.{x}", shape) for x in parts]
        outputs = [f"{layer}mixed", *(f"present.{at}.{part}" for part in parts)]
        self.presents += outputs[1:]
        if is_grouped and self.config["model_type"] != "qwen3":
            qkv = [self.linear(x, *(layer + part for part in "qkv")), None, None]
        else:
            qkv = [self.linear(x, layer + part) for part in "qkv"]
        for part, name in enumerate("qk" if self.config["model_type"] == "qwen3" else ""):
            gain = self.tensors[f"{layer}{name}_norm.weight"]
            qkv[part] = self.by_head(
                qkv[part], lambda y, gain=gain: self.node("RMSNormalization", y, gain, epsilon=1e-5)
            )
        if is_grouped:
            options = {"num_heads": HEADS, "kv_num_heads": CACHE_HEADS, "do_rotary": 1}
            options["local_window_size"] = self.config.get("sliding_window", -1)
            operands = *qkv, *pasts, *self.lengths, *self.tables
            self.node("ms.GroupQueryAttention", *operands, outputs=outputs, **options)
        else:
            qkv[:2] = (
                self.node("ms.RotaryEmbedding", y, "position_ids", *self.tables) for y in qkv[:2]
            )
            shared = np.arange(HEADS) // (HEADS // CACHE_HEADS)
            qkv[1:] = (
                self.by_head(y, lambda z: self.node("Gather", z, shared, axis=2)) for y in qkv[1:]
            )
            operands, options = (*qkv, None, self.mask, None, *pasts), {"unidirectional": 1}
            self.node(
                "ms.MultiHeadAttention", *operands, outputs=outputs, num_heads=HEADS, **options
            )
        return self.linear(outputs[0], f"{layer}o")


def write_export(folder, form, **changes):
    """With no settings beside it, so that all must be found from the graph."""
    export = _Export(form, CONFIG | changes)
    folder.mkdir(exist_ok=True)
    model = export.model(["logits", *export.presents])
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return folder


def oracle_logits(ids, form="level0", **changes):
    """ONNX Runtime's, for all the tokens at once."""
    export, ids = _Export(form, CONFIG | changes), np.array([ids])
    feed = {name: np.zeros((1, CACHE_HEADS, 0, SIZE), np.float32) for name in export.feed}
    feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return oracle(export.model("logits").SerializeToString()).run(None, feed)[0][0]


def extend(model, ids, start):
    """The logits after these tokens, in one step of a sequence whose pages are out of order."""
    limits = model._engine.limits
    pages = range(-(-model.context // limits.page_tokens))[::-1]
    return model._engine.run([Span(list(ids), start, pages, 1)])[0][0].copy()


def decoded_logits(model, ids, prompt):
    """After a prompt of so many tokens and after each further one, as generating computes them."""
    for start in range(0, prompt, 64):
        first = extend(model, ids[start : min(start + 64, prompt)], start)
    return np.array([first, *(extend(model, [x], at) for at, x in enumerate(ids[prompt:], prompt))])


def divergence(logits, expected):
    """The mean Kullback-Leibler divergence of the rows from those expected."""
    ours, theirs = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (logits, expected))
    return (np.exp(theirs) * (theirs - ours)).sum(1).mean()
