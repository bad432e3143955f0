"""Assigns offsets in one arena to buffers, by their live ranges."""

from __future__ import annotations

import bisect
import heapq
import sys
from collections.abc import Iterable, Sequence

from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.memory.buffers import SMALL, Buffer, MemorySpace
from tensorweld.runtime.abi import ALIGNMENT

_STACK_BYTES = 1 << 17
_PAGE = 4096
_STAGGER = 5


def _padded(nbytes: int, alignment: int) -> int:
    """Large buffers are staggered, to avoid cache-set conflicts between them."""
    size = -(-nbytes // alignment) * alignment
    return size + _STAGGER * alignment if size >= 4 * _PAGE and size % _PAGE == 0 else size


def _pack(buffers: Sequence[tuple[int, int, int]], alignment: int) -> tuple[list[int], int]:
    """A best-fit offset for each (first, last, bytes), in order of start; and the total size."""
    offsets, total = [0] * len(buffers), 0
    live: list[tuple[int, int]] = []
    deaths: list[tuple[int, tuple[int, int]]] = []
    for n in sorted(range(len(buffers)), key=lambda n: (buffers[n][0], -buffers[n][2])):
        first, last, nbytes = buffers[n]
        while deaths and deaths[0][0] < first:
            del live[bisect.bisect_left(live, heapq.heappop(deaths)[1])]
        size, ends = _padded(nbytes, alignment), [0, *(end for _, end in live)]
        gaps = [(start - end, end) for end, (start, _) in zip(ends, live) if start - end >= size]
        offsets[n] = min(gaps)[1] if gaps else ends[-1]
        span = offsets[n], offsets[n] + size
        bisect.insort(live, span)
        heapq.heappush(deaths, (last, span))
        total = max(total, span[1])
    return offsets, total


def assign_offsets(
    buffers: Iterable[Buffer], alignment: int = ALIGNMENT, stack_bytes: int = _STACK_BYTES
) -> int:
    """Put each temporary on the stack or in the arena, and return the arena's size."""
    stack, packed = 0, []
    for buffer in buffers:
        if buffer.space is MemorySpace.ARENA and buffer.nbytes <= SMALL and stack < stack_bytes:
            buffer.space, stack = MemorySpace.STACK, stack + buffer.nbytes
        elif buffer.space is MemorySpace.ARENA and buffer.nbytes:
            packed.append(buffer)
    for buffer in packed:
        if not should_run(OptKind.REUSE_BUFFER, buffer.tensor):
            buffer.last = sys.maxsize
    offsets, total = _pack([(x.first, x.last, x.nbytes) for x in packed], alignment)
    for buffer, offset in zip(packed, offsets):
        buffer.position = offset
    return total


def place_private(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """The same for a thread's own copies of some of the arena's buffers."""
    packed = [x for x in buffers if x.space is MemorySpace.ARENA and x.nbytes]
    offsets, total = _pack([(x.first, x.last, x.nbytes) for x in packed], ALIGNMENT)
    return dict(zip(packed, offsets)), total


def place_scratch(kernel: Kernel) -> tuple[dict[Tensor, int], int]:
    """The offset of each of a kernel's tiles in a thread's scratch, and that scratch's size."""
    uses: dict[Tensor, list[int]] = {tensor: [] for tensor in kernel.scratch}
    for position, stage in enumerate(kernel.stages):
        for tensor, _ in stage.accesses:
            uses.get(tensor, []).append(position)
        if len(kernel.tiled_axes_of(position)) < len(kernel.tile_counts):  # later tasks read it too
            uses.get(stage.writes[0].tensor, []).extend([0, len(kernel.stages)])
    sizes = [(min(at), max(at), kernel.scratch[t] * t.dtype.itemsize) for t, at in uses.items()]
    offsets, total = _pack(sizes, ALIGNMENT)
    return dict(zip(uses, offsets)), total
