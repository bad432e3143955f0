"""Greedy decoding of a checkpoint beside llama.cpp and ONNX Runtime, taking turns in one run.

    python benchmarks/decode.py MODEL --weights int8 [--gguf FILE] [--export FOLDER ...]

Make the GGUF files with make_gguf.py and the exports with make_int4_onnx.py. Build llama-cpp-python
for this machine, with CMAKE_ARGS=-DGGML_NATIVE=ON and pip's --no-binary.

llama.cpp runs with and without flash attention. Each ratio is to the best peer for that figure.
Rates are medians, with no speculation and no cached prefix.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recording

_WORKER = Path(__file__).with_name("decode_worker.py")
_LONG_PROMPT = 512
"""A run with a longer one takes seconds, and is not repeated."""
_SETTLING_SECONDS = 0.3
"""Thread pools spin for a while after their last job, which would slow the next engine."""


def engines(args):
    """By label: the interpreter, the engine and its model."""
    ours = f"tensorweld-{args.weights or ''}".rstrip("-")
    found = {"tensorweld": (sys.executable, ours, args.model)}
    for export in args.export:
        found[f"ONNX Runtime, {Path(export).name}"] = sys.executable, "onnxruntime", export
    if args.gguf:
        found["llama.cpp"] = args.llama_python, "llama.cpp", args.gguf
        found["llama.cpp, flash"] = args.llama_python, "llama.cpp-flash", args.gguf
    return found


def _reply(label, worker):
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"{label} failed")
    time.sleep(_SETTLING_SECONDS)
    return json.loads(line)


def measure(args, length):
    """Each contestant's figures for a prompt of this length."""
    with contextlib.ExitStack() as stack:
        workers, rows = {}, {}
        for label, (python, *what) in engines(args).items():
            command = [python, _WORKER, *what, *map(str, (args.threads, length, args.tokens))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[label] = stack.enter_context(subprocess.Popen(command, **pipes))
            rows[label] = _reply(label, workers[label])
        runs = {label: [] for label in workers}
        for _ in range(args.repeats if length <= _LONG_PROMPT else 1):
            for label, worker in workers.items():
                print(file=worker.stdin, flush=True)
                runs[label].append(_reply(label, worker))
    for label, records in runs.items():
        if any(record["tokens"] != records[0]["tokens"] for record in records):
            sys.exit(f"{label} gave different tokens in different runs")
        rates = {key: statistics.median(x[key] for x in records) for key in ("prefill", "decode")}
        rows[label] |= records[-1] | rates
    return rows


def first_token_seconds(args):
    """Of the whole command, from an empty cache and then again."""
    model, prompt = args.model, "Write a story about a lighthouse."
    command = [sys.executable, "-m", "tensorweld", "generate", model, prompt, "-n", "1"]
    command += ["--weights", args.weights] if args.weights else []
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        settings = {"TENSORWELD_CACHE_DIR": cache, "TENSORWELD_THREADS": str(args.threads)}
        for state in ("cold", "cached"):
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
            seconds[state] = time.perf_counter() - began
    return seconds


def show(length, rows):
    print(f"\n{f'{length} prompt tokens':24}{'prefill/s':>11}{'decode/s':>11}{'peak MiB':>11}")
    for label, row in rows.items():
        print(f"{label:24}{row['prefill']:11.1f}{row['decode']:11.1f}{row['peak_mib']:11}")
    ours, *peers = rows.values()
    prefill, decode = (ours[k] / max(peer[k] for peer in peers) for k in ("prefill", "decode"))
    print(f"{'to the best peer':24}{prefill:10.2f}x{decode:10.2f}x", flush=True)


def best_of_each(rows):
    """For each figure, the best that each engine did in any of its configurations."""
    figures = {}
    for figure, best in (("decode", max), ("prefill", max), ("peak_mib", min)):
        figures[figure] = cells = {}
        for label, row in rows.items():
            engine = label.partition(",")[0]
            cells[engine] = best(row[figure], cells.get(engine, row[figure]))
        if best is max:
            ours, *peers = cells.values()
            cells["speedup"] = ours / max(peers)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a checkpoint, or an export")
    parser.add_argument("--weights")
    parser.add_argument("--export", nargs="+", default=[], help="for ONNX Runtime")
    parser.add_argument("--gguf")
    parser.add_argument("--llama-python", default=sys.executable, help="one that has llama_cpp")
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 2000])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-first-token", action="store_true")
    recording.add_option(parser)
    args = parser.parse_args()
    if not (args.gguf or args.export):
        parser.error("there is no peer: give --gguf or --export")
    # Peak memory is that of a run from the cache, as for the peers, which compile nothing.
    warm = [
        sys.executable,
        _WORKER,
        *engines(args)["tensorweld"][1:],
        str(args.threads),
        "1",
        "1",
    ]
    subprocess.run(warm, input=b"", stdout=subprocess.DEVNULL, check=True)
    rows, seconds = {}, {}
    for length in args.prompts:
        show(length, results := measure(args, length))
        rows[length] = best_of_each(results)
    builds = dict.fromkeys(row["version"] for row in results.values())
    print("", *builds, sep="\n")
    if not args.skip_first_token:
        seconds = first_token_seconds(args)
        print(f"\nfirst token: {seconds['cold']:.1f} s cold, {seconds['cached']:.2f} s cached")
    versions = dict(build.partition(",")[0].split() for build in builds)
    recording.save(args.json, versions, rows, **seconds)


if __name__ == "__main__":
    main()
