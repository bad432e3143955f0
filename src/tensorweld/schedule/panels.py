"""The stages that copy an operand into the order in which a contraction's inner loop reads it."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorweld.fusion.normalize import temporary
from tensorweld.ir import index
from tensorweld.ir.index import ZERO, Axis, axes_in, row_axes, volume
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, first_load, loads_in

Copies = dict[Value, Value]
"""For each thing that was packed, the load that replaces it."""


def packing_stage(stage: Stage, operand: Value, innermost: tuple[Axis, ...]) -> Stage:
    outer = [axis for axis in stage.all_axes if axis not in innermost]
    axes = tuple(axis for axis in (*outer, *innermost) if axis in operand.symbols)
    write = Write(*temporary(axes, operand.dtype, stage), operand)
    if innermost and (load := first_load(operand)) and load.offset.stride(innermost[-1]) == 1:
        axes = tuple(sorted(axes, key=lambda x: -abs(load.offset.stride(x) or load.tensor.size)))
    bounds = []
    if not all(load.tensor.is_constant for load in loads_in([operand])):  # else it is prepacked
        at_start = Substitution({x: ZERO for x in stage.all_axes if x not in axes})
        # Rows with counts of their own may share the operand, so the first does not speak for all.
        own = (x for x in stage.all_bounds if row_axes(x) <= {*axes})
        bounds = [at_start(x) for x in own if not x.symbols.isdisjoint(axes)]
    return Stage(axes, (write,), is_packing=True, bounds=tuple(bounds), location=stage.location)


def pack_value(stage: Stage, operand: Value, innermost: tuple[Axis, ...], copies: Copies) -> Stage:
    packing = packing_stage(stage, operand, innermost)
    copies[operand] = Load(packing.writes[0].tensor, packing.writes[0].offset)
    return packing


def pack_rows(stage: Stage, operand: Value, copies: Copies) -> Stage:
    """Row-major. An image whose windows overlap is converted as it lies, and does not grow."""
    load = first_load(operand)
    if not load or volume(operand.symbols) <= load.tensor.size:
        return pack_value(stage, operand, (), copies)
    source, each = load.tensor, index.new_axis(load.tensor.size)
    value = Substitution({load: Load(source, each)})(operand)
    if value.symbols != {each}:
        return pack_value(stage, operand, (), copies)
    converted = Tensor(source.shape, operand.dtype, stage.location)
    copies[operand] = Load(converted, load.offset)
    return Stage(
        (each,), (Write(converted, each, value),), is_packing=True, location=stage.location
    )


def pack_loads(
    stage: Stage, loads: Sequence[Load], lane: Axis, is_word: bool, copies: Copies
) -> Iterator[Stage]:
    """Each step's loads of one type are contiguous, and the next step's follow.

    They are a vector each, unless they are the parts of a word, which stay together.
    """
    groups: dict[object, list[Load]] = defaultdict(list)
    for load in loads:
        groups[load.dtype, load.symbols].append(load)
    for group in groups.values():
        outer = [x for x in stage.all_axes if x in group[0].symbols and x is not lane]
        shape = *(x.extent for x in outer), len(group) * lane.extent
        by_part, by_lane = (1, len(group)) if is_word else (lane.extent, 1)
        tensor, writes = Tensor(shape, group[0].dtype, stage.location), []
        # A loop copies each contiguous run, which takes far less code than a write an element.
        step = index.counter(index.fresh_name(), run := 1 if is_word else _run_length(group))
        for position, load in enumerate(group):
            offset = index.flatten([*outer, lane * by_lane + position * by_part], shape)
            copies[load] = Load(tensor, offset)
            if position % run == 0:
                source = Load(load.tensor, load.offset + step)
                writes.append(Write(tensor, offset + step * by_part, source))
        axes = axes_in([*outer, step, lane])
        yield Stage(axes, tuple(writes), is_packing=True, location=stage.location)


def _run_length(loads: Sequence[Load]) -> int:
    """The loads come in runs of this many contiguous elements."""
    pairs = enumerate(itertools.pairwise(loads), 1)
    ends = (n for n, (x, y) in pairs if x.tensor is not y.tensor or x.offset + 1 is not y.offset)
    return math.gcd(len(loads), *ends)
