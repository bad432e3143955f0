"""Greedy decoding of an int4 model beside ONNX Runtime and llama.cpp, taking turns in one run.

    python benchmarks/decode.py EXPORT [--pruned EXPORT] [--gguf FILE] [--llama-python PYTHON]

Make the exports with make_int4_onnx.py and the GGUF file with make_gguf.py. Build llama-cpp-python
for this machine, with CMAKE_ARGS=-DGGML_NATIVE=ON and pip's --no-binary.

ONNX Runtime also runs the export that computes only the last position's logits, and llama.cpp runs
with and without flash attention. Each ratio is to the best peer for that figure. Rates are medians.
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
_SETTLING_SECONDS = 0.3
"""Thread pools spin for a while after their last job, which would slow the next engine."""


def engines(args):
    """By label: the interpreter, the engine and its model."""
    found = {
        "tensorweld": (sys.executable, "tensorweld", args.checkpoint or args.export),
        "ONNX Runtime": (sys.executable, "onnxruntime", args.export),
    }
    if args.pruned:
        found["ONNX Runtime, pruned"] = sys.executable, "onnxruntime", args.pruned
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
        for _ in range(args.repeats):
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
    model, prompt = args.checkpoint or args.export, "Write a story about a lighthouse."
    command = [sys.executable, "-m", "tensorweld", "generate", model, prompt, "-n", "1"]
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
    least = min(row["peak_mib"] for label, row in rows.items() if label.startswith("ONNX"))
    ratios = f"{prefill:10.2f}x{decode:10.2f}x{ours['peak_mib'] / least:10.2f}x"
    print(f"{'to the best peer':24}{ratios} (memory: to ONNX Runtime)", flush=True)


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
    parser.add_argument("export")
    parser.add_argument("--pruned", help="the export with prune_lm_head=true")
    parser.add_argument("--gguf")
    parser.add_argument("--llama-python", default=sys.executable, help="one that has llama_cpp")
    parser.add_argument("--checkpoint", help="run tensorweld on this, and not on the export")
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 2000])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-first-token", action="store_true")
    recording.add_option(parser)
    args = parser.parse_args()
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
