"""The phrases and number formats that the terminal and the page share."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence

from tensorweld.diagnose.records import Memory, Source, StageRecord, StepRecord, Summary


def visible(text: str) -> str:
    """Control characters are spelled out, so that a name cannot move a cursor or hide text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _scaled(amount: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount, power = amount / base, power + 1
    return f"{amount:.3g}{units[power]}" if amount < 999.5 else f"{amount:.0f}{units[power]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def count(amount: float) -> str:
    return _scaled(amount, 1000, ("", " k", " M", " G", " T", " P"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, (" ns", " µs", " ms", " s"))


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"


def headline(summary: Summary) -> str:
    stats = summary.stats
    counts = [counted(stats.kernels, "kernel"), counted(stats.copies, "copy", "copies")]
    counts = [*counts, *[counted(stats.library_calls, "library call")] * bool(stats.library_calls)]
    return ", ".join([*counts, counted(stats.host_calls, "host call")])


def memory_parts(memory: Memory) -> dict[str, int]:
    return {name: nbytes for name, nbytes in vars(memory).items() if nbytes and name != "peak"}


def short_place(place: str) -> str:
    return os.path.basename(place)


def places(sources: Sequence[Source]) -> str:
    """As in `model.py:3-5,9`."""
    files = []
    for file, group in itertools.groupby(sources, lambda source: source.file):
        found = list(group)
        steps = itertools.groupby(enumerate(x.line for x in found), lambda x: x[1] - x[0])
        runs = [[line for _, line in run] for _, run in steps]
        lines = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
        files.append(f"{short_place(file)}:{lines}" if file else ", ".join(found[0].names))
    return " ".join(files)


def machine(target: str, name: str, threads: int) -> str:
    if target == "cpu":
        return f"{name}, {counted(threads, 'thread')}"
    return f"{target} on {name}, {counted(threads, 'compute unit')}"


def schedule(step: StepRecord) -> str:
    if len(step.launches) > 1:
        return counted(len(step.launches), "launch", "launches")
    for launch in step.launches:
        return f"{launch.kernel}: {counted(launch.workgroups, 'group')} of {launch.threads}"
    if step.tasks == 1:
        return "one task" if step.kind == "kernel" else ""
    tile = "x".join(map(str, step.tile.values()))
    return f"{step.tasks} tiles of {tile}{'' if step.threaded else ', one thread'}"


def _extents(axes: Mapping[str, int]) -> str:
    return " ".join(f"{name}<{extent}" for name, extent in axes.items())


def loops(stage: StageRecord) -> str:
    over = f"over {_extents(stage.reduced)}" if stage.reduced else ""
    return " ".join(filter(None, [_extents(stage.axes), over])) or "scalar"


def vectors(stage: StageRecord) -> str:
    return f"{stage.lanes} lanes along {stage.vector}" if stage.vector else "no vectors"
