"""The choices about a contraction that come before fusion: packing, and split-K."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tensorweld.ir.index import axes_in, volume
from tensorweld.ir.kernel import Knobs, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.schedule.choices import Choice, Schedule, choose
from tensorweld.schedule.split_reduction import split_reduction

CONTRACTION = "product"
_WORTH_A_CHOICE = 1 << 13
_SPLIT_LENGTHS = 512, 256, 1024, 2048
_LONG_SUM, _TOO_LONG_FOR_A_PANEL = 4096, 12_000
_MUCH_REUSE = 48
_LENGTH_FOR_AN_OUTPUT = 16
_LARGEST_PARTIALS = 1 << 24
_ROWS = 8, 6, 4, 12, 2, 16, 3, 1


def schedule_contraction(
    kernel: Kernel, machine: Machine, is_invariant: Callable[[Tensor], bool]
) -> list[Stage]:
    """The kernel's one stage with the knobs that were chosen, and any merge stage."""
    (stage,) = kernel.stages
    if not stage.operands or stage.summand_bounds or stage.points < _WORTH_A_CHOICE:
        return [stage]
    invariant = tuple(filter(is_invariant, kernel.uses))
    neighbours = partial(_neighbours, stage, machine)
    schedule = choose(Choice(CONTRACTION, kernel, _usual(stage), neighbours, invariant))
    if not schedule:
        return [stage]
    knobs = {name: int(value) for name, value in schedule.items()}
    parts = knobs.pop("parts", 1)
    stage = replace(stage, knobs=Knobs(**knobs))
    return [stage] if parts == 1 else _split_k(stage, parts)


def _usual(stage: Stage) -> Schedule:
    """The panel of a very long reduction would leave the cache before the next rows reuse it."""
    length, outputs = stage.reduction_size, stage.typical(stage.axes)
    parts = next(_part_counts(stage), None) if length >= _TOO_LONG_FOR_A_PANEL else None
    if not parts or outputs * _LENGTH_FOR_AN_OUTPUT <= length:
        return {}  # tiling itself splits a reduction with so few outputs
    sizes = [volume(x.symbols) for pair in stage.operands for x in pair]
    pays = stage.points >= _MUCH_REUSE * max(sizes) and parts * outputs <= max(sizes)
    return {"parts": parts} if pays and should_run(OptKind.TILE, stage) else {}


def _split_k(stage: Stage, parts: int) -> list[Stage]:
    """Each part of the reduction is a contraction of its own, whose panels fit in cache."""
    axis = stage.reduce_axes[0]
    stage, outer, _ = stage.split(axis, axis.extent // parts)
    (part,) = axes_in([outer])
    first, merge = split_reduction(stage, [(part, 1)])
    return [replace(first, axes=(part, *first.axes), reduce_axes=first.reduce_axes[1:]), merge]


def _part_counts(stage: Stage) -> Iterator[int]:
    if not stage.reorders or not stage.reduce_axes:
        return
    extent, length = stage.reduce_axes[0].extent, stage.reduction_size
    most = min(length // min(_SPLIT_LENGTHS), extent, _LARGEST_PARTIALS // volume(stage.axes))
    counts = [n for n in range(2, min(most, 1024) + 1) if extent % n == 0 and n < length]
    for wanted in _SPLIT_LENGTHS:
        if counts and length >= 2 * wanted:
            yield min(counts, key=lambda n: abs(length / n - wanted))


def _neighbours(stage: Stage, machine: Machine, best: Schedule) -> Iterator[Schedule]:
    parts = [{"parts": n} for n in (*_part_counts(stage), *[1] * ("parts" in best))]
    early = 2 * (stage.reduction_size >= _LONG_SUM)
    panels = [{"panels": n} for n in (2, 1, 3)]
    room = (machine.vector_registers - 2) // len(stage.reductions)
    lanes = stage.lanes(machine)

    def divides(step: int) -> bool:
        return any(axis.extent % step == 0 for axis in stage.axes)

    counts = sorted((4, 2, 8, 3, 1, 6), key=lambda n: not divides(n * lanes))
    widths: list[Schedule] = [{"panels": best.get("panels", 2), "registers": n} for n in counts]
    # Rows can be packed only in whole tiles, so the two are chosen together.
    tiles: list[Schedule] = [
        {"panels": best.get("panels", 2), "rows": rows, "registers": n, "row_panels": packed}
        for n in counts
        for rows in _ROWS
        if room // 2 < rows * n + n <= room + 2 and any(a.extent >= rows for a in stage.axes[:-1])
        for packed in ((2, 1) if divides(rows) else (1,))
    ]
    changes: list[Schedule] = [
        *parts[:early],
        *tiles[:3],
        *panels,
        *widths,
        *parts[early:],
        *tiles[3:],
    ]
    return ({**best, **change} for change in changes)
