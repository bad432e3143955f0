"""Logits on 300 tokens of prose against those of ONNX Runtime in single precision.

    python benchmarks/decode_accuracy.py REFERENCE_EXPORT MODEL ...

The reference is an export at accuracy level 0. A QDQ export has a float embedding, and so is its
own reference, with ONNX Runtime's rewrites off. Each model is given the tokens one by one, and
then in chunks. Float products must keep every logit within 1e-3. Those that round activations
must keep the mean KL divergence at most 0.005, and the likeliest token 94% of the time.
"""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx

import recording
import tensorweld as tw
from tensorweld.llm.engine import Span

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must precede the import of onnxruntime

_TOKENS = 300
PROSE = """\
The ferry left the harbour a little after six, when the town was still asleep and the gulls had \
the fish market to themselves. Marta stood at the rail with a paper cup of coffee and watched the \
houses shrink until only the church tower could be told from the hills. She had made the crossing \
every week for eleven years, carrying letters, medicine and spare parts to an island of two \
hundred people, and she knew the water the way other people know the stairs of their own home.

That morning the captain was worried about the weather. The forecast promised a calm day, but the \
barometer had been falling since midnight, and a long, slow swell was rolling in from the west. \
He asked the engineer to check the pumps, and told the passengers to keep their children inside. \
Most of them paid no attention. A teacher was marking essays, two farmers were arguing about the \
price of hay, and an old man had fallen asleep with a box of chickens on his knees.

The storm arrived at half past seven. First the light turned yellow, then the wind rose so quickly \
that the flag tore from its pole. For almost an hour nobody spoke. When the island finally came \
into view, the whole village was waiting on the pier with ropes and blankets. Marta handed over \
the bag of letters, which was perfectly dry, and asked whether anyone had a kettle on. It was the \
only time, she said afterwards, that the post had ever been early, and she hoped that it would \
never be early again."""


@functools.cache
def reference_logits(folder, ids):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(folder / "model.onnx", options)
    feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    for past in (port for port in session.get_inputs() if port.name not in feed):
        feed[past.name] = np.zeros((1, past.shape[1], 0, size), np.float32)
    return session.run(["logits"], feed)[0][0]


def nodes_of(model):
    path = Path(model, "model.onnx")
    return onnx.load(path, load_external_data=False).graph.node if path.exists() else []


def compare(logits, expected):
    ours, theirs = (
        x - np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True) for x in (logits, expected)
    )
    divergence = (np.exp(theirs) * (theirs - ours)).sum(1)
    agreement = (logits.argmax(1) == expected.argmax(1)).mean()
    return agreement, divergence.mean(), divergence.max(), np.abs(logits - expected).max()


def check(name, reference, threads, target, rows):
    model, nodes = tw.llm.load(name, threads, target=target), nodes_of(name)
    ids = tuple(model.encode(PROSE, chat=False)[:_TOKENS])
    levels = (a.i for node in nodes for a in node.attribute if a.name == "accuracy_level")
    rounds = not nodes or 4 in levels
    is_qdq = any(node.op_type == "DequantizeLinear" for node in nodes)
    expected = reference_logits(Path(name) if is_qdq else reference, ids)
    pages = range(-(-len(ids) // model._engine.limits.page_tokens))
    spans = (Span([token], at, pages, 1) for at, token in enumerate(ids))
    stepped = np.array([model._engine.run([span])[0][0].copy() for span in spans])
    for way, logits in (("one by one", stepped), ("in chunks", model.logits(ids))):
        agreement, mean, worst, error = compare(logits, expected)
        passes = mean <= 0.005 and agreement >= 0.94 if rounds else error <= 1e-3
        figures = f"{agreement:8.1%}{mean:10.2g}{worst:10.2g}{error:13.2g}"
        kind, status = "int8" if rounds else "float", "ok" if passes else "FAILS"
        print(f"{Path(name).name:24}{kind:7}{way:11}{figures}  {status}", flush=True)
        row = {"top_1": float(agreement), "mean_kl": float(mean), "logit_error": float(error)}
        rows.setdefault(Path(name).name, row)
        yield passes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("models", nargs="+", help="exports or checkpoints")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--target", default="cpu")
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    print(f"{'':42}{'top-1':>8}{'mean KL':>10}{'worst KL':>10}{'logit error':>13}")
    settings = args.reference, args.threads, args.target, rows
    passed = [x for name in args.models for x in check(name, *settings)]
    recording.save(args.json, recording.installed("onnxruntime"), rows)
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
