"""Perplexity, and KL divergence from a checkpoint's original weights, for each way to round them.

    python benchmarks/decode_quality.py MODEL [--gguf FILE ...] [--llama-python PYTHON]

The texts are a short story and a page of Python's manual. llama.cpp is given the same token ids.
"""

import argparse
import pydoc_data.topics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import recording
import tensorweld as tw
from decode_accuracy import PROSE

_TOKENS = 384
_LLAMA = """
import sys, llama_cpp, numpy as np
model = llama_cpp.Llama(sys.argv[1], logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
rows = []
for ids in np.load(sys.argv[2]).values():
    model.reset()
    model.eval(ids.tolist())
    rows.append(model.scores[: len(ids)].copy())
np.savez(sys.argv[2], *rows)
"""


def llama_logits(python, gguf, texts):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "exchange.npz"), *texts)
        subprocess.run([python, "-c", _LLAMA, gguf, path], check=True)
        return list(np.load(path).values())


def log_probabilities(logits):
    x = np.concatenate([rows[:-1] for rows in logits])
    x -= x.max(1, keepdims=True)
    return x - np.log(np.exp(x).sum(1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--gguf", nargs="+", default=[], help="named as make_gguf.py names them")
    parser.add_argument("--llama-python", default=sys.executable, help="one that has llama_cpp")
    parser.add_argument("--threads", type=int)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    original = tw.llm.load(args.model, args.threads, weights="original")
    manual = " ".join(pydoc_data.topics.topics["objects"].split())
    texts = [original.encode(text, chat=False)[:_TOKENS] for text in (PROSE, manual)]
    following = np.concatenate([ids[1:] for ids in texts])
    exact = log_probabilities(map(original.logits, texts))

    def record(name, found):
        rows[name] = row = {
            "perplexity": float(np.exp(-found[np.arange(len(found)), following].mean())),
            "kl": float((np.exp(exact) * (exact - found)).sum(1).mean()),
            "top_1": float((found.argmax(1) == exact.argmax(1)).mean()),
        }
        print(
            f"{name:10}{row['perplexity']:12.2f}{row['kl']:10.4f}{row['top_1']:12.1%}", flush=True
        )

    print(f"{'':10}{'perplexity':>12}{'KL':>10}{'same token':>12}")
    record("original", exact)
    for weights in "int8", "int4":
        model = tw.llm.load(args.model, args.threads, weights=weights)
        record(weights, log_probabilities(map(model.logits, texts)))
    for gguf in args.gguf:
        logits = llama_logits(args.llama_python, gguf, texts)
        record(Path(gguf).stem.rpartition("-")[2], log_probabilities(logits))
    recording.save(args.json, {}, rows)


if __name__ == "__main__":
    main()
