"""What is reported about a compiled program. These are also the fields of the JSON form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorweld.runtime.abi import Stats


@dataclass(frozen=True)
class Source:
    """A line of the user's program, and the kinds of op that came from it."""

    file: str
    line: int
    ops: tuple[str, ...]
    names: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class StageRecord:
    writes: tuple[str, ...]
    ops: tuple[str, ...]
    axes: dict[str, int]
    reduced: dict[str, int]
    vector: str
    """The axis along which it is vectorized, if any. Merged axes are joined by `*`."""
    lanes: int
    flops: int


@dataclass(frozen=True)
class LaunchRecord:
    kernel: str
    """Its name in the source, which starts with its algorithm."""
    workgroups: int
    threads: int


@dataclass
class StepRecord:
    """A kernel, routine, host call, copy, loop, branch or scalar code. Figures are for one run."""

    number: int
    kind: str
    title: str
    inside: tuple[int, ...]
    """The loops and branches around it, outermost first."""
    part: str
    """Which block of the innermost of those it is in."""
    sources: list[Source] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    """The steps whose results it reads."""
    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0
    float_bits: int = 32
    tasks: int = 1
    threaded: bool = False
    tile: dict[str, int] = field(default_factory=dict)
    stages: list[StageRecord] = field(default_factory=list)
    reason: str = ""
    code: str = ""
    launches: list[LaunchRecord] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class Declined:
    """A tensor that goes through memory from one kernel to another."""

    tensor: str
    type: str
    nbytes: int
    place: str
    producer: int
    reader: int
    not_inlined: str
    not_joined: str


@dataclass(frozen=True)
class BufferRecord:
    """A buffer, and the tensors that it holds in turn."""

    tensors: tuple[str, ...]
    type: str
    nbytes: int
    home: str
    """argument, result, constant, arena or stack."""
    offset: int | None
    first: int
    last: int
    place: str


@dataclass(frozen=True)
class Memory:
    arguments: int
    results: int
    constants: int
    arena: int
    stack: int
    scratch: int
    """Of all threads together."""
    peak: int


@dataclass(frozen=True)
class Remark:
    place: str
    reason: str


@dataclass(frozen=True)
class Summary:
    name: str
    cpu: str
    threads: int
    stats: Stats
    memory: Memory
    steps: list[StepRecord]
    declined: list[Declined]
    not_reused: list[Remark]
    buffers: list[BufferRecord]
    target: str = "cpu"
    """For a GPU, `cpu` is the device's name and `threads` counts its compute units."""
    dynamic: Sequence[str] = ()
    """How dynamic dimensions were padded or specialized. Bytes and flops are at capacity."""
