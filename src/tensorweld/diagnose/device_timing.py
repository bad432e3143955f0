"""Times a program on a GPU, whole and launch by launch. Arguments and results stay there."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from tensorweld.diagnose.device_report import DeviceReport
from tensorweld.diagnose.jobs import Job
from tensorweld.diagnose.timing import Benchmark, Times, rated, time_calls
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.abi import Command
from tensorweld.runtime.gpu.arrays import to_device
from tensorweld.runtime.gpu.executor import Stopwatch
from tensorweld.runtime.gpu.program import LoadedDeviceProgram


def time_on_device(
    program: LoadedDeviceProgram,
    arrays: Sequence[Array],
    seconds: float,
    stopwatch: Stopwatch | None = None,
    between: Callable[[], object] = lambda: None,
) -> Times:
    kept = [to_device(program.device, array) for array in arrays]

    def restore() -> None:
        """The program overwrites these, and each call must see the same values."""
        between()
        for _, param in program.program.aliases:
            kept[param] = to_device(program.device, arrays[param])

    def call() -> None:
        program.run(kept, stopwatch)
        program.wait()

    return time_calls(call, seconds, restore)


def benchmark(job: Job, seconds: float) -> Benchmark:
    report = DeviceReport(job)
    program = LoadedDeviceProgram(report.device, report.program)
    whole = time_on_device(program, job.arrays, seconds)

    calls: list[dict[object, float]] = [defaultdict(float)]
    counts: Counter[object] = Counter()

    def note(command: Command, taken: float) -> None:
        calls[-1][command.origin] += taken
        counts[command.origin] += len(calls) == 1

    time_on_device(program, job.arrays, seconds / 2, note, lambda: calls.append(defaultdict(float)))
    steps = [
        rated(
            job,
            record,
            statistics.median(call[step] for call in calls[1:]),
            counts[step] // max(len(report.commands[step]), 1),
        )
        for step, record in report.records.items()
    ]
    about = report.summary
    return Benchmark(
        about.name, about.cpu, about.threads, about.stats, whole, {}, steps, job.target
    )
