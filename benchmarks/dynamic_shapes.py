"""What dynamic dimensions cost MiniLM, beside code that is compiled for one exact size.

    python benchmarks/dynamic_shapes.py [--threads 2] [--seconds 1.5] [--json FILE]

One session serves every size. It takes turns with each static one, and a figure is the median of
the rounds' ratios.
"""

import argparse
import itertools
import statistics
import time
from unittest import mock

from huggingface_hub import hf_hub_download

import recording
import tensorweld as tw
from checks import minilm, seconds
from onnx_bench import MINILM, tokens
from tensorweld.compiler import executable

SIZES = [(1, 2), (1, 7), (1, 20), (1, 65), (1, 200), (1, 512), (2, 9), (8, 33), (5, 130), (32, 64)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5)
    recording.add_option(parser)
    args = parser.parse_args()
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    session, rows = tw.onnx.InferenceSession(path, threads=args.threads), {}
    with mock.patch.object(executable, "build", wraps=executable.build) as build:
        for size in itertools.product([1, 2, 3, 17, 32], [1, 2, 64, 65, 512]):
            session.run(None, tokens(*size))
    print(f"{build.call_count} compiles", flush=True)
    for size in SIZES:
        with mock.patch.object(executable, "spare_bytes", lambda target: 0):
            _, static = minilm(*size, args.threads)
        feeds, rounds = tokens(*size), []
        runs = static, lambda feeds=feeds: session.run(None, feeds)
        static()
        end = time.perf_counter() + args.seconds
        while len(rounds) < 5 or time.perf_counter() < end:
            # The first call of each pair brings that session's weights back into the cache.
            rounds.append([min(seconds(run), seconds(run)) for run in runs])
        static_ms = 1e3 * statistics.median(first for first, _ in rounds)
        cost = statistics.median(second / first for first, second in rounds) - 1
        rows["{} x {}".format(*size)] = {"static_ms": static_ms, "cost": cost}
        print(f"{size}: {static_ms:.2f} ms, {cost:+.1%}", flush=True)
    recording.save(args.json, {}, rows, compiles=build.call_count)


if __name__ == "__main__":
    main()
