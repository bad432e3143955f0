"""What the run-time checks cost MiniLM and int4 decoding: each is compiled with and without them.

    python benchmarks/checks.py EXPORT [--threads 2] [--rounds 200] [--json FILE]

Make the export with make_int4_onnx.py. The two forms take turns, and a figure is the median of the
rounds' ratios. Each round swaps which of them goes first.
"""

import argparse
import os
import statistics
import tempfile
import time
from unittest import mock

from huggingface_hub import hf_hub_download

import recording
import tensorweld as tw
from onnx_bench import MINILM, tokens
from tensorweld.frontends.onnx.op import Op


def minilm(batch, length, threads):
    session = tw.onnx.InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"), threads=threads)
    feeds = tokens(batch, length)
    return session, lambda: session.run(None, feeds)


def decoding(export, threads):
    model = tw.llm.load(export, threads)
    return model, lambda: list(model.generate([1], max_new_tokens=8, stop_at_eos=False))


def compiled(case):
    """From an empty cache, which knows a model by its file."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ):
        os.environ["TENSORWELD_CACHE_DIR"] = cache
        owner, run = case()
        run()
    return owner.stats.kernels, run


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("export")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=200)
    recording.add_option(parser)
    args = parser.parse_args()
    cases = {
        "MiniLM-L6, 1 x 16": lambda: minilm(1, 16, args.threads),
        "MiniLM-L6, 8 x 128": lambda: minilm(8, 128, args.threads),
        "int4 decode": lambda: decoding(args.export, args.threads),
    }
    rows = {}
    for name, case in cases.items():
        kernels, checked = compiled(case)
        with (
            mock.patch.object(Op, "checked", lambda op, x, *condition: x),
            # A second process would compile the checks in.
            mock.patch("tensorweld.llm.engine.Engine._compiles_in_parallel", lambda engine: False),
        ):
            fewer, unchecked = compiled(case)
        ratios = []
        for number in range(args.rounds):
            times = {run: seconds(run) for run in (checked, unchecked)[:: (-1) ** number]}
            ratios.append(times[checked] / times[unchecked])
        rows[name] = row = {"cost": statistics.median(ratios) - 1, "kernels": kernels - fewer}
        print(f"{name}: {row['cost']:+.2%}, {row['kernels']} more kernels", flush=True)
    recording.save(args.json, {}, rows)


if __name__ == "__main__":
    main()
