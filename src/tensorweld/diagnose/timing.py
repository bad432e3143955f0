"""Times a program whole and step by step, and sets each step against the machine's peaks."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.compiler import pipeline
from tensorweld.diagnose import roofline
from tensorweld.diagnose.cpu_report import CpuReport
from tensorweld.diagnose.jobs import Job
from tensorweld.diagnose.profiling import ProfilingEmitter
from tensorweld.diagnose.records import StepRecord
from tensorweld.diagnose.scaling import Estimate, estimate_speedups
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.host import available_cores, host_machine
from tensorweld.runtime.program import LoadedProgram, aligned_copy

_FEWEST_RUNS, _MOST_RUNS = 3, 100_000
_MOST_READINGS = 1000


@dataclass(frozen=True)
class Times:
    """The time of one call, in seconds."""

    median: float
    fastest: float
    runs: int


@dataclass(frozen=True)
class StepTime:
    step: StepRecord
    runs: int
    """In one call of the program."""
    seconds: float | None
    """Of all those runs; None for a step too small to time."""
    flops_a_second: float | None = None
    of_flop_peak: float | None = None
    bytes_a_second: float | None = None
    of_bandwidth_peak: float | None = None


@dataclass(frozen=True)
class Benchmark:
    name: str
    cpu: str
    threads: int
    stats: Stats
    time: Times
    peaks: dict[str, float]
    """None are measured for a GPU."""
    steps: list[StepTime]
    target: str = "cpu"
    estimated_speedups: Sequence[Estimate] = ()


def time_calls(
    call: Callable[[], object], seconds: float, between: Callable[[], object] = lambda: None
) -> Times:
    """The first call, which warms caches and starts threads, is not counted."""
    times: list[float] = []
    call()
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or (time.perf_counter() < end and len(times) < _MOST_RUNS):
        between()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Times(statistics.median(times), min(times), len(times))


def benchmark(job: Job, seconds: float) -> Benchmark:
    report = CpuReport(job)
    pipeline.check_memory(report.placed.buffers, report.native.arena_bytes)
    arrays = list(map(aligned_copy, job.arrays))

    def restore() -> None:
        """The program overwrites these, and each call must see the same values."""
        for _, param in report.native.aliases:
            arrays[param][...] = job.arrays[param]

    plain = LoadedProgram(report.native, job.threads)
    whole = time_calls(lambda: plain(*arrays), seconds, restore)

    profiler = ProfilingEmitter(report.placed, report.native.arena_bytes, host_machine())
    profiled = LoadedProgram(pipeline.generate(profiler, job.graph, job.options), job.threads)
    readings: list[Array] = []

    def read() -> None:
        restore()
        if len(readings) < _MOST_READINGS:
            readings.append(profiler.counters.copy())
        profiler.counters.fill(0)

    time_calls(lambda: profiled(*arrays), seconds / 2, read)
    counters = np.median(readings[1:], axis=0).tolist()
    threads = min(job.threads, available_cores())
    records = report.records.items()
    steps = [rated(job, x, *profiler.reading(counters, step), threads) for step, x in records]
    machine = {
        "f32_flops_a_second": roofline.flop_peak(32, threads),
        "f64_flops_a_second": roofline.flop_peak(64, threads),
        "memory_bytes_a_second": roofline.bandwidth_peak(roofline.largest_working_set(), threads),
    }
    summary = report.summary
    measured = summary.name, summary.cpu, job.threads, summary.stats, whole, machine, steps
    estimates = estimate_speedups(report.native, arrays, seconds / 2, restore)
    return Benchmark(*measured, estimated_speedups=estimates)


def rated(
    job: Job, step: StepRecord, seconds: float | None, runs: int, threads: int = 0
) -> StepTime:
    """With a number of threads, the rates are also set against the CPU's roofline."""
    if not seconds or not step.nbytes or job.padding:
        return StepTime(step, runs, seconds)
    flops, nbytes = step.flops * runs / seconds, step.nbytes * runs / seconds
    if not threads:
        return StepTime(step, runs, seconds, flops_a_second=flops, bytes_a_second=nbytes)
    of_flops = flops / roofline.flop_peak(step.float_bits, threads)
    of_bytes = nbytes / roofline.bandwidth_peak(step.nbytes, threads)
    return StepTime(step, runs, seconds, flops, of_flops, nbytes, of_bytes)
