"""Compiles a program while collecting remarks, and describes each step of the result."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorweld.diagnose.jobs import Job
from tensorweld.diagnose.lifetimes import Lifetimes
from tensorweld.diagnose.records import Declined, Remark, StageRecord, StepRecord, Summary
from tensorweld.diagnose.sources import (
    TensorNames,
    op_name,
    op_names,
    place_of,
    sources_of,
    title_of,
)
from tensorweld.ir import cost_analysis, ops
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.index import Axis
from tensorweld.ir.remarks import Remarks
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.step_printer import axis_names, format_kernel
from tensorweld.ir.steps import Allocate, Block, Branch, Call, Kernel, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, Swap
from tensorweld.memory.stats import is_scalar_code
from tensorweld.runtime.abi import Stats

_PACKED = "it is an operand, packed in its reader's order"
_PARTIAL = "it holds partial results of a reduction"
_OWN_LOOP = "it is a reduction that cannot share its consumer's loops"
_AFTER_TASKS = "every task must have finished before its results are combined"
_FAR_APART = "they are too far apart in the program"


class BackendOutput(NamedTuple):
    """What a back end made of the program."""

    placed: Bufferized
    remarks: Remarks
    processor: str
    threads: int
    stats: Stats
    arena_bytes: int
    scratch_bytes: int = 0


class CompileReport(ABC):
    @gc_paused()
    def __init__(self, job: Job) -> None:
        self._job = job
        built = self._build()
        self._remarks = built.remarks
        self.placed = placed = built.placed
        params = [buffer.tensor for buffer in placed.buffers[: len(job.graph.main.params)]]
        self._name = TensorNames(dict(zip(params, job.param_names)))
        self.records: dict[Step, StepRecord] = {}
        self._lifetimes = Lifetimes(placed)
        self._writers: dict[Buffer, tuple[Tensor | None, list[int]]] = {}
        self._readers: dict[Tensor, list[Kernel]] = defaultdict(list)
        self._steps: list[Step] = []
        self._outputs = _outputs(placed.main)
        self._block(placed.main, (), "")
        stats, scratch = built.stats, built.scratch_bytes
        self.summary = Summary(
            job.graph.name,
            built.processor,
            built.threads,
            dataclasses.replace(stats, temp_bytes=stats.temp_bytes + scratch),
            self._lifetimes.memory(built.arena_bytes, scratch),
            list(self.records.values()),
            sorted(self._declined(), key=lambda declined: -declined.nbytes),
            [Remark(place_of(location), reason) for location, reason in placed.missed_in_place],
            self._lifetimes.buffers(self._name, len(self._steps)),
            job.target,
            [*job.padding, *job.exact_sizes],
        )

    @abstractmethod
    def _build(self) -> BackendOutput: ...

    @abstractmethod
    def _schedule(self, kernel: Kernel, record: StepRecord) -> None: ...

    @abstractmethod
    def _lanes(self, kernel: Kernel, position: int) -> tuple[Sequence[Axis], int]:
        """The axes of a stage that lanes share, and how many lanes there are."""

    def _block(self, block: Block, inside: tuple[int, ...], part: str) -> None:
        for step in block.steps:
            if isinstance(step, Swap):
                moved = [self._writers.get(buffer, (None, [])) for buffer in step.sources]
                self._writers.update(zip(step.destinations, moved))
            elif not isinstance(step, Allocate):
                self._steps.append(step)
                self.records[step] = record = StepRecord(len(self._steps), "", "", inside, part)
                self._step(step, record)
                if self._is_scalar_code(step):
                    record.kind, record.reason = "scalar code", ""

    def _is_scalar_code(self, step: Step) -> bool:
        return is_scalar_code(step, self.placed)

    def _step(self, step: Step, record: StepRecord) -> None:
        if isinstance(step, Copy):
            record.kind, record.title, record.reason = "copy", "copy", step.reason
            record.sources = sources_of((), [step.location], self._job.may_quote)
            record.bytes_read = record.bytes_written = step.source.nbytes
            source = self._writers.get(step.source, (None, []))[0] or step.source.tensor
            self._connect(record, [source], [step.source])
            self._writers[step.destination] = source, [record.number]
            record.writes = record.reads
            self._lifetimes.touch([step.destination], record)
        elif isinstance(step, Kernel):
            self._kernel(step, record)
        elif isinstance(step, Call):
            self._call(step, record)
        else:
            self._control(step, record)

    def _connect(
        self, record: StepRecord, tensors: Iterable[Tensor], buffers: list[Buffer]
    ) -> None:
        record.reads = list(map(self._name, tensors))
        found = (self._writers[buffer][1] for buffer in buffers if buffer in self._writers)
        record.after = sorted({number for numbers in found for number in numbers})
        self._lifetimes.touch(buffers, record)

    def _buffers(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        return [self.placed.buffer_of[tensor] for tensor in tensors]

    def _wrote(self, record: StepRecord, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            buffer = self.placed.buffer_of[tensor]
            held, numbers = self._writers.get(buffer, (None, []))
            self._writers[buffer] = tensor, [*(numbers if held is tensor else ()), record.number]
            self._lifetimes.touch([buffer], record)

    def _access(self, step: Step, record: StepRecord, outputs: Iterable[Tensor]) -> None:
        read = [tensor for tensor in step.uses if tensor not in step.writes]
        changed = [tensor for tensor in step.writes if tensor.base]
        self._connect(record, [*read, *step.consumes], self._buffers(read + changed))
        self._wrote(record, step.writes)
        record.writes = list(map(self._name, outputs))

    def _kernel(self, kernel: Kernel, record: StepRecord) -> None:
        outputs = [tensor for tensor in kernel.writes if self._is_output(kernel, tensor)]
        origins = [node for stage in kernel.stages for node in stage.origins]
        record.kind = "kernel"
        record.stages = [self._stage(kernel, n) for n in range(len(kernel.stages))]
        record.title = title_of(name for stage in record.stages for name in stage.ops)
        if record.title in ("fill", "pack") and outputs:
            record.title += f" {outputs[0].type}"
        places = [stage.location for stage in kernel.stages if stage.is_packing]
        record.sources = sources_of(origins, places, self._job.may_quote)
        self._access(kernel, record, outputs)
        for tensor in kernel.uses:
            self._readers[tensor].append(kernel)
        written = cost_analysis.bytes_written(kernel)
        record.bytes_read = cost_analysis.bytes_read(kernel)
        record.bytes_written = sum(written[tensor] for tensor in outputs)
        record.flops = sum(stage.flops for stage in record.stages)
        record.float_bits = cost_analysis.float_bits(kernel)
        record.code = format_kernel(kernel, self._name)
        self._schedule(kernel, record)

    def _is_output(self, kernel: Kernel, tensor: Tensor) -> bool:
        """A kernel of one task keeps what passes between its stages in buffers, not in scratch."""
        buffer = self.placed.buffer_of[tensor]
        if tensor not in kernel.uses or tensor in self._outputs or buffer in self._outputs:
            return True
        is_last = self._lifetimes.tensors[buffer][-1] is tensor
        return is_last and (buffer.is_argument or buffer.is_carried)

    def _stage(self, kernel: Kernel, position: int) -> StageRecord:
        stage, names = kernel.stages[position], axis_names(kernel, position)
        along, lanes = self._lanes(kernel, position)
        return StageRecord(
            tuple(self._name(write.tensor) for write in stage.writes),
            ("pack",) if stage.is_packing else op_names(stage.origins) or ("fill",),
            {names[axis]: axis.extent for axis in stage.axes},
            {names[axis]: axis.extent for axis in stage.reduce_axes},
            "*".join(names[axis] for axis in along),
            lanes,
            cost_analysis.flops(stage),
        )

    def _call(self, call: Call, record: StepRecord) -> None:
        op = call.op
        record.kind = "host call" if isinstance(op, ops.HostCall) else "routine"
        name = op.function.name if isinstance(op, ops.HostCall | ops.ForeignCall) else op_name(op)
        record.title = name.removeprefix(f"{op.location}: ")
        if isinstance(op, ops.HostCall):
            record.reason = f"{record.title} has no kernel, so the program returns to Python for it"
        record.sources = sources_of((), [op.location], self._job.may_quote)
        self._access(call, record, call.outputs)
        record.bytes_read = sum(tensor.nbytes for tensor in call.reads)
        record.bytes_written = sum(tensor.nbytes for tensor in call.outputs)

    def _control(self, step: Step, record: StepRecord) -> None:
        if isinstance(step, Loop):
            record.kind, parts = "loop", ["test", "body"]
            self._connect(record, step.inits, self._buffers(step.carried))
            self._wrote(record, step.carried)
        else:
            assert isinstance(step, Branch)
            record.kind, parts = "branch", [f"arm {n}" for n in range(len(step.arms))]
            self._connect(record, [step.index], self._buffers([step.index]))
        record.title = record.kind
        places = [tensor.location for tensor in step.writes[:1]]
        record.sources = sources_of((), places, self._job.may_quote)
        for block, part in zip(step.blocks, parts):
            self._block(block, (*record.inside, record.number), part)
        self._wrote(record, step.writes)
        self._lifetimes.close(record, len(self._steps), repeats=isinstance(step, Loop))
        record.writes = list(map(self._name, step.writes))

    def _declined(self) -> Iterator[Declined]:
        for producer, made in self.records.items():
            if not isinstance(producer, Kernel) or made.kind != "kernel":
                continue
            for tensor, reader in ((t, x) for t in producer.writes for x in self._readers[t]):
                read = self.records[reader]
                is_beside = (made.inside, made.part) == (read.inside, read.part)
                if is_beside and made.number < read.number and read.kind == "kernel":
                    yield Declined(
                        *(self._name(tensor), str(tensor.type), tensor.nbytes),
                        *(place_of(tensor.location), made.number, read.number),
                        *self._reasons(producer, tensor, reader),
                    )

    def _reasons(self, producer: Kernel, tensor: Tensor, reader: Kernel) -> tuple[str, str]:
        position = producer.writer_of[tensor]
        stage = producer.stages[position]
        if any(producer.fused_axes[n][position] in stage.reduce_axes for n in producer.tile_counts):
            return _PARTIAL, _AFTER_TASKS
        stored = self._remarks.not_inlined.get(tensor, _PACKED if stage.is_packing else _OWN_LOOP)
        attempts = self._remarks.not_fused.get(tensor, [])
        own = [x for x in attempts if not reader.writer_of.keys().isdisjoint(x[0].writes)]
        return stored, (own or attempts)[-1][1] if attempts else _FAR_APART


def _outputs(main: Block) -> set[Tensor | Buffer]:
    """What some step other than its writer reads."""
    found: set[Tensor | Buffer] = set()
    for step in main.all_steps():
        found.update(set(step.reads).difference(step.writes))
        found.update(tensor for block in step.blocks for tensor in block.results)
        if isinstance(step, Copy):
            found.add(step.source)
        elif isinstance(step, Swap):
            found.update(step.sources)
    return found
