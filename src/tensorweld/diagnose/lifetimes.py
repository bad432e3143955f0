"""The live range of each buffer, and the size of each memory space."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from tensorweld.diagnose.records import BufferRecord, Memory, StepRecord
from tensorweld.diagnose.sources import TensorNames, place_of
from tensorweld.ir.scalars import Tensor
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, MemorySpace


class Lifetimes:
    def __init__(self, placed: Bufferized) -> None:
        self._buffers = [buffer for buffer in placed.buffers if buffer.nbytes]
        self._params = placed.param_count
        self._spans: dict[Buffer, tuple[int, int]] = {}
        self._touched_in: dict[int, set[Buffer]] = defaultdict(set)
        self.tensors: dict[Buffer, list[Tensor]] = defaultdict(list)
        for tensor, buffer in placed.buffer_of.items():
            self.tensors[buffer].append(tensor)

    def touch(self, buffers: Iterable[Buffer], step: StepRecord) -> None:
        for buffer in buffers:
            self._extend(buffer, step.number, step.number)
            for number in (*step.inside, step.number):
                self._touched_in[number].add(buffer)

    def close(self, step: StepRecord, end: int, repeats: bool) -> None:
        """A loop's live-in and loop-carried buffers are live throughout it."""
        for buffer in self._touched_in.pop(step.number, ()):
            is_given = self._space(buffer) in ("argument", "constant")
            if repeats and (is_given or self._spans[buffer][0] <= step.number or buffer.is_swapped):
                self._extend(buffer, step.number, end)

    def _extend(self, buffer: Buffer, first: int, last: int) -> None:
        known = self._spans.get(buffer, (first, last))
        self._spans[buffer] = min(known[0], first), max(known[1], last)

    def _space(self, buffer: Buffer) -> str:
        is_result = buffer.is_argument and buffer.position >= self._params
        return "result" if is_result else buffer.space.name.lower()

    def buffers(self, name: TensorNames, steps: int) -> list[BufferRecord]:
        for buffer in self._spans:
            if self._space(buffer) == "result":
                self._extend(buffer, steps, steps)
        return [
            BufferRecord(
                tuple(map(name, self.tensors[buffer] or [buffer.tensor])),
                str(buffer.tensor.type),
                buffer.nbytes,
                self._space(buffer),
                buffer.position if buffer.space is MemorySpace.ARENA else None,
                *self._spans[buffer],
                place_of(buffer.tensor.location),
            )
            for buffer in self._buffers
            if buffer in self._spans
        ]

    def memory(self, arena: int, scratch: int) -> Memory:
        """All of it is there for the whole call, so the peak is the sum."""
        sizes: Counter[str] = Counter()
        for buffer in self._buffers:
            sizes[self._space(buffer)] += buffer.nbytes
        given = sizes["argument"], sizes["result"], sizes["constant"]
        parts = *given, arena, sizes["stack"], scratch
        return Memory(*parts, sum(parts))
