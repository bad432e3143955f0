"""One engine for decode.py, in a process of its own. Each line on standard input starts a run.

    decode_worker.py ENGINE MODEL THREADS PROMPT_LENGTH NEW_TOKENS

Prefill covers the prompt and the first new token. Decode covers the others, argmax included.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import ort_decode

WEIGHTS = "original", "int8", "int4"


def tensorweld_engine(model, threads, length, weights=None):
    import tensorweld as tw

    loaded = tw.llm.load(model, threads, weights=weights, prefix_cache=0)
    generate = partial(loaded.generate, stop_at_eos=False, speculate=False)
    return generate, f"tensorweld {tw.__version__}"


def onnxruntime_engine(model, threads, length):
    config = json.loads(Path(model, "genai_config.json").read_text())["model"]
    generate, _, version = ort_decode.binding_engine(Path(model), config, threads, length)
    return generate, version


def llama_engine(model, threads, length, flash_attention):
    import llama_cpp

    features = llama_cpp.llama_print_system_info().decode()
    if "AVX2 = 1" not in features and "NEON = 1" not in features:
        sys.exit(f"llama.cpp is not built for this processor, so it is no bar: {features}")
    llama = llama_cpp.Llama(
        model,
        n_ctx=length,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        no_perf=True,
        verbose=False,
    )

    def generate(ids, count):
        llama.reset()
        for _ in range(count):
            llama.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            yield ids[0]

    return generate, f"llama-cpp-python {llama_cpp.__version__}, {features}"


ENGINES = {
    "tensorweld": tensorweld_engine,
    **{f"tensorweld-{x}": partial(tensorweld_engine, weights=x) for x in WEIGHTS},
    "onnxruntime": onnxruntime_engine,
    "llama.cpp": partial(llama_engine, flash_attention=False),
    "llama.cpp-flash": partial(llama_engine, flash_attention=True),
}


def main():
    engine, model = sys.argv[1:3]
    threads, length, count = map(int, sys.argv[3:])
    prompt = [ort_decode.PROMPT[at % len(ort_decode.PROMPT)] for at in range(length)]
    generate, version = ENGINES[engine](model, threads, length + count)
    list(generate(prompt[:64], min(count, 8)))
    print(json.dumps({"version": version}), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        stream = generate(prompt, count)
        tokens = [next(stream)]
        first = time.perf_counter()
        tokens.extend(stream)
        record = {
            "prefill": length / (first - began),
            "decode": (count - 1) / (time.perf_counter() - first),
            "peak_mib": ort_decode.peak_rss_mib(),
            "tokens": tokens,
        }
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
