#!/usr/bin/env python3
"""Time JAX workloads under several compilers and check each against XLA:CPU.

    jax_bench.py [--suite PACKAGE_DIR] --engines xla,enzyme,iree,tensorweld,tuned
                 [--budget SECONDS] [--only NAME,...] [--json OUT]

Every (workload, engine) pair gets its own subprocess, so a crash or hang costs one cell
and no engine profits from another's caches. The engines are timed in alternating rounds,
with the waiting ones suspended so that spinning threads cannot slow the one on the clock.

Results are checked three times: on the first call, after timing, and on changed inputs
(floats scaled by 0.99, integer scalars less one), which catches stale specialisation.
Compile time runs from the Python function to its first result, less one steady call.
The engine `tuned` is tensorweld with `tune=`, so its compile time includes the search.

Statuses: ok, wrong, error, crash, timeout, unchecked (XLA gave no reference) and missing
(the workload's library is not installed). The exit status is 1 if xla, tensorweld or
tuned is anything but ok on any workload.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import logging
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np

import recording

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)

DEFAULT_SUITE = Path(__file__).resolve().parent / "workloads"
TOLERANCES = {"float32": 1e-3, "float64": 1e-8}  # other dtypes must match exactly
ROUND_SECONDS = 0.1
BUDGET = "JAX_BENCH_BUDGET"  # how the subprocesses learn of --budget
PACKAGES = ("jax", "enzyme-ad", "iree-base-compiler")

Function = Callable[..., Any]
Arrays = Sequence[np.ndarray]


def load_suite(suite: str) -> dict[str, Callable[[], tuple[Function, Arrays]]]:
    """The WORKLOADS of the package in this folder."""
    folder = Path(suite).resolve()
    sys.path.insert(0, str(folder.parent))
    return importlib.import_module(folder.name).WORKLOADS


class Xla:
    """Plain `jax.jit`. Engines import their packages on construction, off the clock."""

    records = 0
    """How many kernels a tuner gave another schedule."""

    def put(self, array: np.ndarray) -> Any:
        return jax.block_until_ready(jax.device_put(array))

    def jit(self, fn: Function, args: Arrays) -> Function:
        return jax.jit(fn)

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)


class Enzyme(Xla):
    """Enzyme-JAX's full StableHLO optimisation pipeline in front of XLA."""

    def __init__(self) -> None:
        self.enzyme = importlib.import_module("enzyme_ad.jax")

    def jit(self, fn: Function, args: Arrays) -> Function:
        pipeline = self.enzyme.JaXPipeline(self.enzyme.full_optimization_pass_pipeline())
        return jax.jit(self.enzyme.enzyme_jax_ir(pipeline_options=pipeline, inner_jit=False)(fn))


class Tensorweld(Xla):
    """`tensorweld.jit`, called exactly as `jax.jit` is."""

    def __init__(self) -> None:
        self.tensorweld = importlib.import_module("tensorweld")

    def jit(self, fn: Function, args: Arrays) -> Function:
        return self.tensorweld.jit(fn)


class Tuned(Tensorweld):
    """With a cache of its own, so that its records reach no other engine."""

    def __init__(self) -> None:
        os.environ["TENSORWELD_CACHE_DIR"] = tempfile.mkdtemp(dir=os.getenv("TENSORWELD_CACHE_DIR"))
        super().__init__()
        log = logging.getLogger("tensorweld.tuning")
        log.setLevel(logging.INFO)
        log.addFilter(self.count_records)

    def count_records(self, record: logging.LogRecord) -> bool:
        self.records += sum(kernel.outcome == "tuned" for kernel in record.args[1].kernels)
        return False

    def jit(self, fn: Function, args: Arrays) -> Function:
        return self.tensorweld.jit(fn, tune=float(os.environ[BUDGET]))


class Iree(Xla):
    """IREE's llvm-cpu backend for this CPU, on its multithreaded runtime."""

    FLAGS = (
        "--iree-opt-level=O3",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-input-demote-f64-to-f32=false",
        "--iree-llvmcpu-link-embedded=false",  # float64 maths needs the system's libm
        "--iree-opt-const-eval=false",  # which the constant evaluator cannot link
        "--iree-llvmcpu-stack-allocation-limit=67108864",  # the default rejects large scatters
    )

    def __init__(self) -> None:
        self.compiler = importlib.import_module("iree.compiler")
        self.runtime = importlib.import_module("iree.runtime")
        self.runtime.flags.parse_flags("--task_worker_stack_size=134217728")
        self.config = self.runtime.Config("local-task")

    def put(self, array: np.ndarray) -> Any:
        return self.runtime.asdevicearray(self.config.device, array)

    def jit(self, fn: Function, args: Arrays) -> Function:
        source = jax.jit(fn, keep_unused=True).lower(*args).as_text()
        binary = self.compiler.compile_str(
            source, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=self.FLAGS
        )
        module = self.runtime.VmModule.copy_buffer(self.config.vm_instance, binary)
        return self.runtime.load_vm_module(module, self.config)["main"]

    def wait(self, result: Any) -> Any:
        return result  # calls are synchronous


ENGINES = {"xla": Xla, "enzyme": Enzyme, "iree": Iree, "tensorweld": Tensorweld, "tuned": Tuned}


class Failure(Exception):
    """An engine gave no usable result; the arguments are a status and a message."""


def changed(array: np.ndarray) -> np.ndarray:
    """A different but still valid value for an argument."""
    if array.dtype.kind == "f":
        return np.asarray(array * 0.99, array.dtype)
    if array.dtype.kind == "i" and array.ndim == 0:
        return np.asarray(array - 1, array.dtype)
    return array


class Compiled:
    """One workload compiled by one engine. Lives in a subprocess."""

    def compile(self, suite: str, name: str, engine: str) -> tuple[float, list[np.ndarray]]:
        """Return the seconds until the first result, and that result."""
        try:
            fn, self.args = load_suite(suite)[name]()
        except ModuleNotFoundError as error:
            raise Failure("missing", str(error)) from error
        self.engine = ENGINES[engine]()
        self.inputs = [self.engine.put(arg) for arg in self.args]
        start = time.perf_counter()
        self.compiled = self.engine.jit(fn, self.args)
        result = self.call(self.inputs)
        return time.perf_counter() - start, self.to_host(result)

    def records(self) -> int:
        return self.engine.records

    def call(self, inputs: Sequence[Any]) -> Any:
        return self.engine.wait(self.compiled(*inputs))

    @staticmethod
    def to_host(result: Any) -> list[np.ndarray]:
        return [np.asarray(leaf).copy() for leaf in jax.tree.leaves(result)]

    def time_round(self) -> list[float]:
        """One call to warm the caches, then timed calls for about ROUND_SECONDS."""
        self.call(self.inputs)
        samples, deadline = [], time.perf_counter() + ROUND_SECONDS
        while not samples or time.perf_counter() < deadline:
            start = time.perf_counter()
            self.call(self.inputs)
            samples.append(time.perf_counter() - start)
        return samples

    def outputs(self, change: bool) -> list[np.ndarray]:
        inputs = [self.engine.put(changed(arg)) for arg in self.args] if change else self.inputs
        return self.to_host(self.call(inputs))


def serve(connection: Connection) -> None:
    """Subprocess entry point: run `Compiled` methods on request."""
    os.setpgrp()  # so that a compiler started from here is stopped with this process
    os.dup2(2, 1)  # keep engine chatter out of the table
    program = Compiled()
    with contextlib.suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                reply = ("ok", getattr(program, method)(*args))
            except Failure as failure:
                reply = failure.args
            except Exception as error:  # any engine error is a result
                reply = ("error", "".join(traceback.format_exception_only(error)).strip()[:2000])
            connection.send(reply)


class Worker:
    """A `Compiled` in a subprocess that runs only while it answers, within a time budget."""

    def __init__(self, budget: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, remote = context.Pipe()
        self.process = context.Process(target=serve, args=(remote,))
        self.process.start()
        remote.close()
        self.budget = self.remaining = budget

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def ask(self, method: str, *args: Any) -> Any:
        start = time.monotonic()
        self.signal(signal.SIGCONT)
        try:
            self.connection.send((method, args))
            if not self.connection.poll(max(self.remaining, 0)):
                raise Failure("timeout", f"over {self.budget:g} s, in {method}")
            status, value = self.connection.recv()
        except (EOFError, OSError) as error:
            self.process.join(5)
            raise Failure("crash", f"exit status {self.process.exitcode}, in {method}") from error
        finally:
            self.signal(signal.SIGSTOP)
        self.remaining -= time.monotonic() - start
        if status != "ok":
            raise Failure(status, value)
        return value

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.connection.close()


@dataclass
class Result:
    """What one engine did on one workload. `ratio` is its time over XLA's."""

    status: str = "ok"
    message: str = ""
    compile_s: float | None = None
    median_ms: float | None = None
    iqr_ms: float | None = None
    calls: int = 0
    ratio: float | None = None
    max_rel_error: float | None = None
    records: int = 0

    def check(self, got: Arrays, expected: Arrays | None, when: str) -> None:
        """Compare every output with XLA's, relative to that output's largest magnitude."""
        if expected is None:
            return self.fail("unchecked", "XLA gave no reference")
        if len(got) != len(expected):
            return self.fail("wrong", f"{when}: {len(got)} outputs, not {len(expected)}")
        for i, (a, b) in enumerate(zip(got, expected, strict=True)):
            where = f"{when}: output {i}"
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                self.fail("wrong", f"{where} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}")
            elif not (np.isfinite(a).all() and np.isfinite(b).all()):
                self.fail("wrong", f"{where} is not finite")
            else:
                tolerance = TOLERANCES.get(b.dtype.name, 0.0)
                a, b = a.astype(np.float64), b.astype(np.float64)
                error = float(np.abs(a - b).max() / (np.abs(b).max() or 1.0))
                self.max_rel_error = max(self.max_rel_error or 0.0, error)
                if error > tolerance:
                    self.fail("wrong", f"{where} is off by {error:.1e}, over {tolerance:g}")
        return None

    def fail(self, status: str, message: str) -> None:
        """Record the first failure."""
        if self.status == "ok":
            self.status, self.message = status, message


@dataclass
class Entrant:
    """An engine's state while a workload is measured."""

    result: Result = field(default_factory=Result)
    worker: Worker | None = None
    first_call_s: float = 0.0
    samples: list[float] = field(default_factory=list)

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.result.fail(*failure.args)
            self.stop()

    def stop(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


def measure(
    suite: str, name: str, engines: Sequence[str], rounds: int, timeout: float
) -> dict[str, Result]:
    """Compile, time and check one workload. `engines` starts with xla."""
    entrants = {engine: Entrant() for engine in engines}
    references: dict[str, Arrays] = {}

    def running() -> list[tuple[str, Entrant]]:
        return [(engine, entrant) for engine, entrant in entrants.items() if entrant.worker]

    def check(engine: str, outputs: Arrays, inputs: str, when: str) -> None:
        if engine == "xla":
            references.setdefault(inputs, outputs)
        entrants[engine].result.check(outputs, references.get(inputs), when)

    try:
        for engine, entrant in entrants.items():
            with entrant.recording_failure():
                entrant.worker = Worker(timeout)
                entrant.first_call_s, outputs = entrant.worker.ask("compile", suite, name, engine)
                check(engine, outputs, "original", "first call")
                entrant.result.records = entrant.worker.ask("records")
        for index in range(rounds):
            for _, entrant in running()[:: -1 if index % 2 else 1]:
                if index < 3 or sum(entrant.samples) < 5.0:  # three rounds place a slow engine
                    with entrant.recording_failure():
                        entrant.samples += entrant.worker.ask("time_round")
        for engine, entrant in running():
            with entrant.recording_failure():
                check(engine, entrant.worker.ask("outputs", False), "original", "after timing")
                check(engine, entrant.worker.ask("outputs", True), "changed", "changed inputs")
    finally:
        for entrant in entrants.values():
            entrant.stop()

    baseline = entrants["xla"].result
    for entrant in entrants.values():
        result = entrant.result
        if entrant.samples:
            low, median, high = map(float, np.percentile(entrant.samples, [25, 50, 75]))
            result.median_ms, result.iqr_ms = 1e3 * median, 1e3 * (high - low)
            result.compile_s = max(entrant.first_call_s - median, 0.0)
            result.calls = len(entrant.samples)
        if baseline.status != "ok":
            result.fail("unchecked", "XLA gave no reference")
        if result.status == "ok":
            result.ratio = result.median_ms / baseline.median_ms
    return {engine: entrant.result for engine, entrant in entrants.items()}


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    """An engine's geomean and worst ratio over the workloads it got right."""
    ratios = [result.ratio for result in results if result.ratio is not None]
    return {
        "ok": len(ratios),
        "total": len(results),
        "geomean_ratio": statistics.geometric_mean(ratios) if ratios else None,
        "median_ratio": statistics.median(ratios) if ratios else None,
        "worst_ratio": max(ratios, default=None),
    }


def cell(result: Result) -> str:
    if result.status != "ok":
        return result.status.upper()
    timing = f"{result.median_ms:.2f} {result.ratio:6.2f}x"
    return f"{timing} {result.compile_s:7.2f} {result.max_rel_error:7.0e}"


def print_row(label: str, cells: Sequence[str]) -> None:
    print(f"{label:<20}" + "".join(f" | {text:>33}" for text in cells), flush=True)


def print_tuned(table: dict[str, dict[str, Result]]) -> None:
    print("\nTuned time relative to untuned. With no record it is the same code, timed twice:")
    for name, row in table.items():
        if row["tuned"].ratio and row["tensorweld"].ratio:
            ratio = row["tuned"].median_ms / row["tensorweld"].median_ms
            print(f"  {name:<20} {ratio:5.2f}, records: {row['tuned'].records}")


def figures(row: dict[str, Result]) -> dict[str, Any]:
    """One workload's row of the JSON. An engine that failed has its status and no time."""
    found: dict[str, Any] = {}
    for engine, result in row.items():
        timed = {f"{engine}_ms": result.median_ms, f"{engine}_compile_s": result.compile_s}
        found |= timed if result.ratio else {f"{engine}_status": result.status}
    if ours := found.get("tensorweld_ms"):
        found["speedup"] = found["xla_ms"] / ours
        if "tuned_ms" in found and row["tuned"].records:
            found["tuning_gain"] = ours / found["tuned_ms"]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suite", default=str(DEFAULT_SUITE), metavar="PACKAGE_DIR")
    parser.add_argument("--engines", default="xla,tensorweld,tuned", help="xla always runs")
    parser.add_argument(
        "--budget", type=float, default=10, help="seconds of tuning for a workload (default 10)"
    )
    parser.add_argument("--only", metavar="NAME,...", help="run just these workloads, or modules")
    recording.add_option(parser)
    parser.add_argument("--rounds", type=int, default=9, help="timing rounds (default 9)")
    parser.add_argument(
        "--timeout", type=float, default=180, help="seconds per workload and engine (default 180)"
    )
    options = parser.parse_args()

    os.environ[BUDGET] = str(options.budget)
    workloads = load_suite(options.suite)
    engines = list(dict.fromkeys(["xla", *options.engines.split(",")]))
    names = [] if options.only else list(workloads)
    for word in options.only.split(",") if options.only else ():
        family = [name for name, make in workloads.items() if make.__module__.endswith(f".{word}")]
        names += [word] if word in workloads else family or [word]
    for kind, chosen, known in (("engine", engines, ENGINES), ("workload", names, workloads)):
        if unknown := [item for item in chosen if item not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    print_row("", engines)
    print_row("workload", ["ms  vs xla  comp s   error"] * len(engines))
    table = {}
    for name in names:
        table[name] = measure(options.suite, name, engines, options.rounds, options.timeout)
        print_row(name, [cell(result) for result in table[name].values()])

    print("\nTime relative to XLA (lower is better), over correct results only:")
    speedups = {}
    for engine in engines:
        summary = summarise([row[engine] for row in table.values()])
        if summary["ok"] and engine != "xla":
            kinds = "geomean", "median", "worst"
            speedups[engine] = {kind: 1 / summary[f"{kind}_ratio"] for kind in kinds}
        line = f"  {engine:<11} correct on {summary['ok']}/{summary['total']}"
        if summary["ok"]:
            line += (
                f", geomean {summary['geomean_ratio']:.3f}, median {summary['median_ratio']:.2f}"
            )
            line += f", worst {summary['worst_ratio']:.2f}"
        print(line)
    if {"tensorweld", "tuned"} <= set(engines):
        print_tuned(table)
    failures = [(n, e, r) for n, row in table.items() for e, r in row.items() if r.status != "ok"]
    for name, engine, result in failures:
        print(f"{result.status.upper()} {name}/{engine}: {' '.join(result.message.split())[:240]}")

    rows = {name: figures(row) for name, row in table.items()}
    versions = recording.installed(*PACKAGES)
    recording.save(options.json, versions, rows, count=len(rows), **speedups)
    return int(any(engine in ("xla", "tensorweld", "tuned") for _, engine, _ in failures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORWELD_CACHE_DIR"] = cache  # compile times are cold
        sys.exit(main())
