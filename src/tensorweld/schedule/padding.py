"""Pads the leading dimension of a temporary whose rows would conflict in one cache set.

A register tile reads a dozen rows at once. At the critical stride they evict each other, and a tile
of fewer rows reads the other operand twice as often.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorweld.ir.index import Index, is_static
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.steps import Block, Kernel, Step
from tensorweld.schedule.register_tiles import conflicting_stride


def pad_rows(block: Block, machine: Machine) -> Block:
    """It runs after fusion, so that padding never prevents one."""
    stages = (stage for step in block.steps if isinstance(step, Kernel) for stage in step.stages)
    if not (wanted := dict(x for stage in stages for x in _conflicting_operands(stage, machine))):
        return block
    touching: dict[Tensor, list[Step]] = defaultdict(list)
    for step in block.steps:
        own = step.scratch if isinstance(step, Kernel) else ()
        for tensor in {*step.reads, *step.writes, *own}:
            touching[tensor].append(step)
    seen_outside = {*block.results, *block.free}
    padded = {}
    for tensor in (tensor for tensor in wanted if tensor not in seen_outside):
        # A convolution with a stride of two takes every other row.
        pitches = (n for n in (wanted[tensor], wanted[tensor] // 2) if tensor.size % n == 0)
        pitch = next((n for n in pitches if _may_pad(tensor, n, touching[tensor])), None)
        if pitch and should_run(OptKind.LAYOUT, tensor):
            gap = machine.line_bytes // tensor.dtype.itemsize
            padded[tensor] = replace(tensor, shape=(tensor.size // pitch, pitch + gap))
    changed = {step for tensor in padded for step in touching[tensor]}
    steps = (
        _moved(x, padded) if isinstance(x, Kernel) and x in changed else x for x in block.steps
    )
    return Block(tuple(steps), block.results)


def _conflicting_operands(stage: Stage, machine: Machine) -> Iterator[tuple[Tensor, int]]:
    for operand in stage.operand_loads:
        rows = [axis for axis in stage.axes if axis in operand.symbols]
        is_tall = rows and 2 * rows[-1].extent > machine.conflict_free_rows
        if is_tall and (pitch := conflicting_stride(operand, rows[-1], machine)):
            yield operand.tensor, pitch


def _may_pad(tensor: Tensor, pitch: int, steps: Sequence[Step]) -> bool:
    """Only stages access it, each offset's row is affine, and no tile takes part of a row."""
    if tensor.base:
        return False
    for step in steps:
        if not isinstance(step, Kernel) or tensor in step.consumes:
            return False
        for position, stage in enumerate(step.stages):
            tiled = step.axes_of(position) if tensor in step.scratch else ()
            for offset in (offset for x, offset in stage.accesses if x is tensor):
                is_plain = (offset // pitch).parts[0].keys() <= offset.parts[0].keys()
                if not is_plain or not is_static(offset):
                    return False
                if any((offset.stride(axis) or 0) % pitch for axis in tiled):
                    return False
    return True


def _moved(kernel: Kernel, padded: Mapping[Tensor, Tensor]) -> Kernel:
    def place(tensor: Tensor, offset: Index) -> tuple[Tensor, Index]:
        if tensor not in padded:
            return tensor, offset
        rows, new_pitch = padded[tensor].shape
        pitch = tensor.size // rows
        return padded[tensor], offset + offset // pitch * (new_pitch - pitch)

    def move(stage: Stage) -> Stage:
        loads = (x for x in stage.loads if x.tensor in padded)
        stage = stage.substitute({x: Load(*place(x.tensor, x.offset)) for x in loads})
        places = (place(write.tensor, write.offset) for write in stage.writes)
        writes = (replace(w, tensor=x, offset=at) for w, (x, at) in zip(stage.writes, places))
        return replace(stage, writes=tuple(writes))

    scratch = {x: x.size for x in (padded.get(tensor, tensor) for tensor in kernel.scratch)}
    return replace(kernel, stages=tuple(map(move, kernel.stages)), scratch=scratch)
