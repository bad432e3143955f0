"""A benchmark as a table for a terminal, and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType

from tensorweld.diagnose import formatting
from tensorweld.diagnose.terminal import plain, step_title, table
from tensorweld.diagnose.timing import Benchmark, StepTime, Times

if TYPE_CHECKING:
    from tensorweld.diagnose.xla import XlaResult

_DESCRIPTION = "number", "kind", "title", "inside", "sources"
_COSTS = "bytes_read", "bytes_written", "flops"


def as_record(result: Benchmark, xla: XlaResult | None) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    for timed in record["steps"]:
        step = timed.pop("step")
        timed |= {name: step[name] for name in _DESCRIPTION + _COSTS}
    return record | {"xla": xla and dataclasses.asdict(xla)}


def as_table(result: Benchmark, xla: XlaResult | None) -> Group:
    return Group(*_sections(result, xla))


def _times(times: Times, temp_bytes: int) -> str:
    spread = f"median of {times.runs}; fastest {formatting.duration(times.fastest)}"
    return (
        f"{formatting.duration(times.median)} ({spread}), temporaries {formatting.size(temp_bytes)}"
    )


def _sections(result: Benchmark, xla: XlaResult | None) -> Iterator[RenderableType]:
    yield plain(f"{result.name}: {_times(result.time, result.stats.temp_bytes)}", "bold")
    if xla:
        ratio = f"{xla.time.median / result.time.median:.2f} times as long"
        where = "" if result.target == "cpu" else f" on {xla.platform}"
        yield plain(f"XLA of jax {xla.version}{where}: {_times(xla.time, xla.temp_bytes)}: {ratio}")
    yield plain(_machine(result))
    if gains := [f"{x.speedup:.1f}x on {x.threads}" for x in result.estimated_speedups]:
        yield plain(f"estimate from task times, over 1 thread: {', '.join(gains)} threads")
    rates = ">GFLOP/s", ">of peak", ">GB/s", ">of peak"
    steps = table("Steps", ">#", "ops", "source", ">runs", ">time", ">share", *rates)
    total = sum(timed.seconds or 0 for timed in result.steps if not timed.step.inside)
    for timed in result.steps:
        step = timed.step
        cells = formatting.places(step.sources), timed.runs, *_figures(timed, total)
        steps.add_row(plain(step.number), step_title(step), *map(plain, cells))
    if result.steps:
        yield steps


def _machine(result: Benchmark) -> str:
    if not result.peaks:
        device = formatting.machine(result.target, result.cpu, result.threads)
        return f"{device}; a step's time includes its launch and the wait for it"
    single, double, memory = (f"{peak / 1e9:.0f}" for peak in result.peaks.values())
    return (
        f"peaks of {result.cpu} with {formatting.counted(result.threads, 'thread')}: "
        f"{single} GFLOP/s in f32, {double} in f64, {memory} GB/s to memory"
    )


def _figures(timed: StepTime, total: float) -> Iterator[str]:
    yield "in line" if timed.seconds is None else formatting.duration(timed.seconds)
    yield f"{timed.seconds / total:.0%}" if timed.seconds and total else ""
    for rate, share in (
        (timed.flops_a_second, timed.of_flop_peak),
        (timed.bytes_a_second, timed.of_bandwidth_peak),
    ):
        yield from (f"{rate / 1e9:.1f}", f"{share:.0%}" if share else "") if rate else ("", "")
