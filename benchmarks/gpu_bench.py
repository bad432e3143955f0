#!/usr/bin/env python3
"""Time JAX programs on a GPU target beside XLA, and check each against XLA's result on the CPU.

    gpu_bench.py [--target cuda|hip|opencl] [--programs] [--only NAME,...] [--jobs N] [--json OUT]

For cuda and hip XLA runs on the GPU too, which needs JAX's plugin for it; beside opencl it runs on
the CPU. Arguments and results stay on the device, each call is awaited, and products have full
precision. tensorweld is timed through `compile` and through `jit`. Processes compile side by side,
and then take turns to measure. The exit status is 1 if a result is wrong or missing.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The two share the GPU's memory.

import jax
import numpy as np

import programs
import recording
import tensorweld as tw
import workloads
from tensorweld.diagnose.timing import time_calls
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.devices import open_device

PROGRAMS = workloads.WORKLOADS | programs.WORKLOADS
TOLERANCES = {"float32": 1e-3, "complex64": 1e-3, "float64": 1e-8, "complex128": 1e-8}
"""Of an output's largest magnitude. Other types must match exactly."""
ROUNDS = 3
_PLATFORMS = {"cuda": "cuda", "hip": "rocm", "opencl": "cpu"}
Row = dict[str, object]


def agrees(actual: object, expected: object) -> bool:
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (tolerance := TOLERANCES.get(expected.dtype.name)) is None:
        return np.array_equal(actual, expected)
    return bool(np.abs(actual - expected).max() <= tolerance * np.abs(expected).max())


def _seconds(calls: dict[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """Medians over alternating rounds. A call that outlasts the budget is timed only once."""
    once = {engine: timeit.timeit(call, number=1) for engine, call in calls.items()}
    quick = [engine for engine in calls if once[engine] < budget]
    rounds = [
        {x: time_calls(calls[x], budget / ROUNDS).median for x in quick} for _ in range(ROUNDS)
    ]
    return once | {engine: statistics.median(x[engine] for x in rounds) for engine in quick}


@jax.enable_x64()
@jax.default_matmul_precision("highest")
def prepare(name: str, target: str) -> Callable[[float], Row]:
    """Compiles and checks it. What it gives measures it, for so many seconds."""
    function, arrays = PROGRAMS[name]()
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(function, keep_unused=True).lower(*arrays)
        expected = jax.tree.leaves(lowered.compile()(*arrays))
    placed, device = (
        jax.device_put(arrays, jax.devices(_PLATFORMS[target])[0]),
        open_device(Dialect(target)),
    )

    def awaited(jitted: Callable[..., object]) -> Callable[[], object]:
        return lambda: jax.tree.leaves(jax.block_until_ready(jitted(*placed)))

    calls = {"xla": awaited(jax.jit(function)), "jit": awaited(tw.jit(function, target=target))}
    if "callback" not in (text := lowered.as_text()):  # Text does not carry a Python function.
        run, kept = tw.compile(tw.parse(text), target), [tw.device_put(x, target) for x in arrays]

        def call() -> object:
            results = run(*kept)
            with device.active():
                device.synchronize()
            return results

        calls["compile"] = call

    def is_right() -> bool:
        ours = (calls[engine]() for engine in calls if engine != "xla")
        return all(agrees(x, y) for results in ours for x, y in zip(results, expected, strict=True))

    was_right, _ = is_right(), calls["xla"]()

    @jax.enable_x64()
    @jax.default_matmul_precision("highest")
    def measure(seconds: float) -> Row:
        row: Row = {"status": "ok" if was_right and is_right() else "wrong"}
        return row | {f"{x}_ms": 1e3 * taken for x, taken in _seconds(calls, seconds).items()}

    return measure


def _work(options: argparse.Namespace, names: list[str], compiled: object, turn: object) -> dict:
    ready, failed = {}, {}
    while name := names.pop(0):
        try:
            ready[name] = prepare(name, options.target)
        except Exception as error:
            failed[name] = {"status": "failed", "reason": repr(error)}
    compiled.wait()
    with turn:
        rows = {name: measure(options.seconds) for name, measure in ready.items()}
    compiled.wait()  # A process that ends would disturb the next one's turn.
    return rows | failed


def _figures(row: Row) -> str:
    ours = [x for x in ("jit", "compile") if f"{x}_ms" in row]
    ratios = (f"{x} {row['xla_ms'] / row[f'{x}_ms']:7.2f}x" for x in ours)
    return "  ".join([f"XLA {row['xla_ms']:9.3f} ms", *ratios])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=list(_PLATFORMS), default="cuda")
    parser.add_argument("--programs", action="store_true", help="in place of the workloads")
    parser.add_argument("--only", metavar="NAME,...")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each engine and program")
    parser.add_argument("--jobs", type=int, default=1)
    recording.add_option(parser)
    options = parser.parse_args()
    names = [*(programs if options.programs else workloads).WORKLOADS]
    names = options.only.split(",") if options.only else names
    if unknown := set(names) - set(PROGRAMS):
        parser.error(f"no program is named {', '.join(sorted(unknown))}")
    device, jobs = open_device(Dialect(options.target)).properties, options.jobs
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as shared, ProcessPoolExecutor(jobs, spawn) as pool:
        queue, barrier = shared.list([*names, *[""] * jobs]), shared.Barrier(jobs)
        work = partial(_work, options, queue, barrier, shared.Lock())
        found = [x.result() for x in [pool.submit(work) for _ in range(jobs)]]
    rows = {name: part[name] for name in names for part in found if name in part}
    print(f"{device.name} ({device.driver}), jax {jax.__version__}")
    for name, row in rows.items():
        print(f"{name:26} {row['status']:6} {row.get('reason') or _figures(row)}")
    recording.save(
        options.json, recording.installed(*recording.GPU_PACKAGES), rows, device=device.name
    )
    return any(row["status"] != "ok" for row in rows.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tw.Error as error:
        sys.exit(f"error: {error}")
