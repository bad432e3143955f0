"""Time the workloads while a second copy of the same engine runs them too."""

import argparse
import multiprocessing
import statistics
import time

import jax

import recording
import tensorweld as tw
from workloads import WORKLOADS

SECONDS = 0.5


def run_copy(engine, names, barrier, results):
    jax.config.update("jax_enable_x64", True)
    times = []
    for name in names:
        function, arguments = WORKLOADS[name]()
        compiled = (tw.jit if engine == "tensorweld" else jax.jit)(function)
        arguments = jax.device_put(arguments)
        jax.block_until_ready(compiled(*arguments))
        barrier.wait()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            jax.block_until_ready(compiled(*arguments))
            calls += 1
        times.append((time.perf_counter() - start) / calls)
    results.put(times)


def mean_times(engine, names):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(2), context.Queue()
    job = engine, names, barrier, results
    copies = [context.Process(target=run_copy, args=job) for _ in range(2)]
    for copy in copies:
        copy.start()
    return [statistics.mean(pair) for pair in zip(*[results.get(timeout=900) for _ in copies])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(WORKLOADS))
    recording.add_option(parser)
    args = parser.parse_args()
    names = args.only
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}, only {', '.join(WORKLOADS)}")
    times = mean_times("xla", names), mean_times("tensorweld", names)
    gains = {name: theirs / ours for name, theirs, ours in zip(names, *times)}
    summary = {"geomean": statistics.geometric_mean(gains.values()), "worst": min(gains.values())}
    for name, gain in (gains | summary).items():
        print(f"{name:20}{gain:9.2f}x")
    rows = {name: {"speedup": gain} for name, gain in gains.items()}
    recording.save(args.json, recording.installed("jax"), rows, count=len(rows), tensorweld=summary)


if __name__ == "__main__":
    main()
