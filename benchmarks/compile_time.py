#!/usr/bin/env python3
"""Time compiles by XLA, by tensorweld with an empty cache, and by tensorweld from its disk cache.

    compile_time.py [--suite PACKAGE_DIR] [--only NAME,...] [--cpu-time] [--json OUT]

Each is a new process that has imported JAX and built the workload. The clock then runs over
importing tensorweld, tracing, compiling and the first call, less one later call.
"""

import argparse
import compileall
import importlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recording
from jax_bench import DEFAULT_SUITE, load_suite

COLUMNS = {"xla": "jax", "cold": "tensorweld", "cached": "tensorweld"}


def compile_seconds(suite: str, name: str, package: str, cpu_time: bool) -> float:
    import jax

    function, arguments = load_suite(suite)[name]()
    arguments = jax.block_until_ready([jax.device_put(x) for x in arguments])
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    compiled = importlib.import_module(package).jit(function)
    jax.block_until_ready(compiled(*arguments))
    first = clock()
    jax.block_until_ready(compiled(*arguments))
    return (first - start) - (clock() - first)


def measure(name: str) -> dict[str, float]:
    def in_new_process(package: str) -> float:
        command = [sys.executable, *sys.argv, "--measure", name, package]
        environment = os.environ | {"TENSORWELD_CACHE_DIR": cache}
        return float(subprocess.check_output(command, env=environment).split()[-1])

    with tempfile.TemporaryDirectory() as cache:
        return {column: in_new_process(package) for column, package in COLUMNS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suite", default=str(DEFAULT_SUITE), metavar="PACKAGE_DIR")
    parser.add_argument("--only", metavar="NAME,...", help="run just these workloads")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    recording.add_option(parser)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(compile_seconds(options.suite, *options.measure, options.cpu_time))
        return

    workloads = load_suite(options.suite)
    names = options.only.split(",") if options.only else list(workloads)
    if unknown := [name for name in names if name not in workloads]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(workloads)}")
    # An installed package has its bytecode, as JAX does. A checkout may not.
    compileall.compile_dir(Path(importlib.util.find_spec("tensorweld").origin).parent, quiet=2)

    print(f"{'seconds':<20}" + "".join(f"{column:>8}" for column in COLUMNS))
    table = {}
    for name in names:
        table[name] = row = measure(name)
        print(f"{name:<20}" + "".join(f"{seconds:8.2f}" for seconds in row.values()), flush=True)
    ratios = {c: [row[c] / row["xla"] for row in table.values()] for c in COLUMNS}
    means = {column: statistics.geometric_mean(ratios[column]) for column in COLUMNS}
    print(f"{'geomean against xla':<20}" + "".join(f"{mean:7.2f}x" for mean in means.values()))
    recording.save(options.json, recording.installed("jax"), table, count=len(table), **means)


if __name__ == "__main__":
    main()
