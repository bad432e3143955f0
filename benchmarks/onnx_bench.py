"""Times ONNX models on tensorweld and ONNX Runtime, and checks that the two agree.

    python benchmarks/onnx_bench.py [--models FOLDER] [--only WORD] [--threads 2] [--json OUT]

MiniLM comes from the Hugging Face hub, and `export_models.py` writes the others. The two engines
take turns, with a pause in which the other's workers stop spinning. A time is the median over the
rounds of each round's median. The exit status is 1 if any result disagrees; a quantized
model is judged as given_codes.py says.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import recording
import tensorweld as tw
from given_codes import error_on_given_codes, relative_error

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXT_SHAPES = (1, 16), (1, 128), (1, 512), (8, 32), (8, 128), (32, 64)
IMAGE = 3, 224, 224
EXPORTED = {  # the shape of one input, and the batches
    "resnet18": (IMAGE, (1, 8)),
    "resnet50": (IMAGE, (1, 8)),
    "vit": (IMAGE, (1,)),
    "whisper": ((80, 3000), (1,)),
}
TOLERANCE = 1e-4
ROUND_SECONDS = 0.15
PAUSE_SECONDS = 0.06


def tokens(batch, length):
    """Random words, with each row after the first padded a little more."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None] % max(length // 2, 1)
    return {
        "input_ids": ids * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }


def cases(folder):
    """Each case's name, a function that finds its model, its inputs and whether it is quantized."""
    for name, file in (("minilm", "model"), ("minilm-int8", "model_quantized")):
        find = functools.partial(hf_hub_download, MINILM, f"onnx/{file}.onnx")
        for batch, length in TEXT_SHAPES:
            yield f"{name} {batch}x{length}", find, tokens(batch, length), file != "model"
    for name, (shape, batches) in EXPORTED.items() if folder else ():
        for batch in batches:
            x = np.random.default_rng(0).standard_normal((batch, *shape), np.float32)
            yield f"{name} {batch}", (folder / f"{name}.onnx").__str__, {"x": x}, False


@functools.lru_cache(maxsize=1)
def sessions(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return tw.onnx.InferenceSession(path, threads=threads), peer


def one_round(session, feeds):
    time.sleep(PAUSE_SECONDS)
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=Path, help="the folder that export_models.py filled")
    parser.add_argument("--only", action="append", help="run the cases whose names start so")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    recording.add_option(parser)
    arguments = parser.parse_args()
    print("| Model and batch | tensorweld ms | ONNX Runtime ms | Speedup | Error | First call s |")
    print("|---|---|---|---|---|---|")
    agree, rows, errors = True, {}, {}
    for name, find, feeds, is_quantized in cases(arguments.models):
        if not name.startswith(tuple(arguments.only or [""])):
            continue
        both = sessions(find(), arguments.threads)
        start = time.perf_counter()
        found = both[0].run(None, feeds)[0]
        first_call = time.perf_counter() - start
        wanted = both[1].run(None, feeds)[0]
        error = end_to_end = relative_error(found, wanted)
        if is_quantized:
            error = error_on_given_codes(find(), feeds)
        agree &= bool(error <= TOLERANCE)
        rounds = [[one_round(session, feeds) for session in both] for _ in range(arguments.rounds)]
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds))
        status = f"{error:.1e}" + ("" if error <= TOLERANCE else " WRONG")
        status += f" (end to end {end_to_end:.1e})" * is_quantized
        figures = f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x | {status} | {first_call:.1f}"
        print(f"| {name} | {figures} |", flush=True)
        rows[name] = {"onnxruntime_ms": theirs, "tensorweld_ms": ours, "speedup": theirs / ours}
        own = {"given_codes": error, "int8": end_to_end} if is_quantized else {"float": error}
        errors |= {kind: max(float(x), errors.get(kind, 0)) for kind, x in own.items()}
    recording.save(arguments.json, recording.installed("onnxruntime"), rows, **errors)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
