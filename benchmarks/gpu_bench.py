#!/usr/bin/env python3
"""Time the JAX workloads on a GPU target beside XLA, and check each against XLA's result.

    gpu_bench.py [--target cuda|hip|opencl] [--only NAME,...] [--seconds S] [--json OUT]

For cuda and hip XLA runs on the GPU too, which needs JAX's plugin for it; beside opencl it runs on
the CPU. Arguments and results stay on the device for both, and each call is awaited. The exit
status is 1 if a result is wrong. A workload that the target refuses is listed with the reason.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The two share the GPU's memory.

import jax
import numpy as np

import tensorweld as tw
from tensorweld.compiler.gpu_cache import compile_for_device
from tensorweld.diagnose.device_timing import time_on_device
from tensorweld.diagnose.jobs import module_job
from tensorweld.diagnose.xla import run_on_xla, time_on_xla
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram
from workloads import WORKLOADS

TOLERANCES = {"float32": 1e-3, "float64": 1e-8}
"""Of an output's largest magnitude. Other types must match exactly."""
ROUNDS = 3


def agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (tolerance := TOLERANCES.get(expected.dtype.name)) is None:
        return np.array_equal(actual, expected)
    return bool(np.abs(actual - expected).max() <= tolerance * np.abs(expected).max())


def measure(name: str, target: Dialect, seconds: float) -> dict[str, object]:
    function, arrays = WORKLOADS[name]()
    # Products are taken in full precision, where XLA on a GPU would round their operands.
    with jax.default_matmul_precision("highest"), jax.default_device(jax.devices("cpu")[0]):
        module = tw.parse(jax.jit(function, keep_unused=True).lower(*arrays).as_text())
    job, device, start = module_job(module, *arrays), open_device(target), time.perf_counter()
    try:
        program = LoadedDeviceProgram(
            device, compile_for_device(job.graph, job.options, device.properties)
        )
    except (tw.UnsupportedError, tw.LimitError) as error:
        return {"status": "refused", "reason": str(error)}
    results, compile_seconds = program(*arrays), time.perf_counter() - start
    is_right = all(map(agrees, results, run_on_xla(module, arrays)))
    rounds = [
        (
            time_on_device(program, arrays, seconds / ROUNDS),
            time_on_xla(module, arrays, seconds / ROUNDS, target),
        )
        for _ in range(ROUNDS)
    ]
    return {
        "status": "ok" if is_right else "wrong",
        "kernels": program.stats.kernels,
        "compile_seconds": compile_seconds,
        "seconds": statistics.median(ours.median for ours, _ in rounds),
        "xla_seconds": statistics.median(theirs.time.median for _, theirs in rounds),
        "xla_platform": rounds[0][1].platform,
    }


def line(name: str, row: dict) -> str:
    if row["status"] == "refused":
        return f"{name:20} refused: {row['reason']}"
    ours, theirs = row["seconds"], row["xla_seconds"]
    return (
        f"{name:20} {row['status']:5} {row['kernels']:4} kernels {ours * 1e3:10.3f} ms   "
        f"XLA on {row['xla_platform']} {theirs * 1e3:10.3f} ms   {theirs / ours:6.2f}x"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=Dialect, choices=list(Dialect), default=Dialect.CUDA)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(names := options.only.split(",")) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    jax.config.update("jax_enable_x64", True)
    device, rows = open_device(options.target).properties, {}
    print(f"{device.name} ({device.driver}), jax {jax.__version__}")
    for name in names:
        rows[name] = measure(name, options.target, options.seconds)
        print(line(name, rows[name]), flush=True)
    if options.json:
        options.json.write_text(json.dumps({"device": device.name, "workloads": rows}, indent=1))
    return any(row["status"] == "wrong" for row in rows.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tw.Error as error:
        sys.exit(f"error: {error}")
