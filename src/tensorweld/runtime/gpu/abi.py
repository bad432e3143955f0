"""The contract between the GPU lowering and the runtimes.

A program is source text and a list of commands, which one queue runs in order. Commands name
memory by its number in `DeviceProgram.views`, and a view's address stays the same throughout a
call, so commands can be recorded and replayed. A kernel takes a pointer to global memory for each
of its views and then a 32-bit `int` for each of its integers; its local memory is static. In CUDA
and HIP it is `extern "C"`, and is built with no include path and no contraction of `a * b + c`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from tensorweld.ir.external import HostFunction
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.gpu.dialect import Dialect as Dialect

Extents = tuple[int, int, int]
ARGUMENT_ALIGNMENT = 16
"""All that kernels and libraries assume of the address of an argument or a result."""


@dataclass(frozen=True)
class DeviceProperties:
    """All that generated code may depend on. The defaults are those of a common GPU."""

    dialect: Dialect
    name: str = ""
    architecture: str = ""
    """Such as "sm_80" or "gfx90a". For OpenCL, the version of OpenCL C."""
    driver: str = ""
    """The versions of the driver and of its compiler."""
    wave_size: int | None = None
    """How many threads can shuffle values among themselves; None if there are no shuffles."""
    max_workgroup: int = 1024
    max_workgroup_extents: Extents = (1024, 1024, 64)
    max_groups: Extents = (2**31 - 1, 65535, 65535)
    max_threads: int = 2**63
    """In all the workgroups of a launch, along one dimension."""
    max_pointers: int = 500
    """How many views one launch may have. Two integers count as one."""
    local_bytes: int = 48 << 10
    compute_units: int = 80
    is_cpu: bool = False
    """Its workgroups are loops on a CPU's cores."""
    has_f64: bool = True
    rounds_correctly: bool = True
    """Division and square root of f32 are correctly rounded."""
    keeps_subnormals: bool = True
    """It can compute with subnormal f32."""
    memory_bytes: int = 16 << 30
    max_allocation: int = 16 << 30
    alignment: int = 256
    """An offset in the arena must be a multiple of this."""
    can_branch: bool = False
    """Its driver runs `While` and `Switch` with no help from the host."""
    blas: str = ""
    """The vendor's library that runs a `Matmul`, if it is installed."""
    solver: str = ""
    """Likewise for a `Solve`."""


class Storage(StrEnum):
    ARGUMENT = auto()
    """`position` counts the parameters and then the results."""
    ARENA = auto()
    """`position` is a byte offset. What a call finds there at its start is undefined."""
    CONSTANT = auto()
    """`position` is a number in `DeviceProgram.constants`."""
    PREPACKED = auto()
    """Memory of its own, which one `Initializer` fills and which is only read from then on."""


@dataclass(frozen=True)
class BufferView:
    """The memory of one tensor, row-major. The pointer to an empty one is never followed."""

    storage: Storage
    position: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Constant:
    array: Array
    name: str | None = None
    """Set for a weight, which is never hashed: the array's identity stands for its contents."""


@dataclass(frozen=True)
class _Command:
    origin: object = field(default=None, compare=False, repr=False, kw_only=True)
    """The step that it does the work of, for reports."""


@dataclass(frozen=True)
class Launch(_Command):
    kernel: str
    groups: Extents
    """How many workgroups. Each extent is at least 1."""
    workgroup: Extents
    views: tuple[int, ...]
    integers: tuple[int, ...] = ()
    label: str = field(default="", compare=False)
    """What the kernel does and where in the user's program it comes from, for reports."""


@dataclass(frozen=True)
class Memcpy(_Command):
    """Copies all of `source` to the start of `destination`."""

    source: int
    destination: int


@dataclass(frozen=True)
class Matmul(_Command):
    """A batch of products of row-major matrices, by the vendor's library. Sums have f32 or f64."""

    views: tuple[int, int, int, int]
    """The left and the right operand, the result, and a workspace."""
    sizes: tuple[int, int, int, int]
    """The batch, M, N and K."""
    transposed: tuple[bool, bool]
    """Whether the left operand is stored as K by M, and the right one as N by K."""
    dtypes: tuple[str, str]
    """Of the operands and of the result: "f16", "bf16", "f32" or "f64"."""
    allows_tf32: bool = False


@dataclass(frozen=True)
class Solve(_Command):
    """A LAPACK routine on a batch of column-major matrices, by the vendor's library."""

    routine: str
    prefix: str
    """LAPACK's letter for the type."""
    views: tuple[int, ...]
    """The matrices that it overwrites, any other operand, and then its other results."""
    sizes: tuple[int, int, int, int]
    """The batch, the rows and columns of the first view, and the reflectors or columns of U."""
    flags: tuple[bool, ...] = ()
    """For `trsm`: left, lower, transposed and unit diagonal. For `syev`: it gives vectors."""


@dataclass(frozen=True)
class While(_Command):
    """Runs `test`, and then `body` and `test` again until the byte at `condition` is 0."""

    test: Commands
    condition: int
    body: Commands
    is_predicated: bool = False
    """There is no `test`, and the body does nothing once that byte is 0. So it may be overrun."""


@dataclass(frozen=True)
class For(_Command):
    """A loop whose trips are known, so that the host never waits for the device."""

    trips: int
    body: Commands


@dataclass(frozen=True)
class Switch(_Command):
    """Runs one arm: the last, if the unsigned integer that fills `index` is out of range."""

    index: int
    arms: tuple[Commands, ...]


@dataclass(frozen=True)
class HostCallback(_Command):
    """Runs `host_functions[function]`. `views` has its operands and then its results."""

    function: int
    views: tuple[int, ...]


Command = Launch | Memcpy | Matmul | Solve | While | For | Switch | HostCallback
Commands = tuple[Command, ...]


@dataclass(frozen=True)
class Initializer:
    """Commands that run once, when the program is loaded.

    They read constants and what earlier initializers prepacked, may use the arena, and fill the
    prepacked views that no earlier one touches. A constant that only they read is then freed.
    """

    name: str
    """Those with one name compute the same from the same inputs, taken in order of first use, so
    programs share their results. Empty for one that is not to be shared."""
    commands: Commands


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    source: str
    param_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    views: tuple[BufferView, ...]
    commands: Commands
    arena_bytes: int = 0
    constants: tuple[Constant, ...] = ()
    initializers: tuple[Initializer, ...] = ()
    host_functions: tuple[HostFunction, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the donated parameter that holds it. No other parameter is written."""
    flushes_subnormals: bool = True
    """The device's compiler is allowed to flush them."""
    stats: Stats = field(default_factory=Stats)


def all_commands(commands: Iterable[Command]) -> Iterator[Command]:
    """Each command once, with those inside loops and branches."""
    for command in commands:
        yield command
        if isinstance(command, While):
            yield from all_commands(command.test + command.body)
        elif isinstance(command, For):
            yield from all_commands(command.body)
        elif isinstance(command, Switch):
            yield from all_commands(step for arm in command.arms for step in arm)


def unrolled_size(commands: Iterable[Command]) -> int:
    """How many commands there are, once counted loops are unrolled."""

    def size(command: Command) -> int:
        match command:
            case For(trips, body):
                return trips * unrolled_size(body)
            case While(test, _, body):
                return 1 + unrolled_size(test + body + test)
            case Switch(_, arms):
                return 1 + sum(map(unrolled_size, arms))
        return 1

    return sum(map(size, commands))


def views_of(commands: Iterable[Command]) -> list[int]:
    """The views that the commands touch, in order of first use."""
    found: list[int] = []
    for command in all_commands(commands):
        if isinstance(command, Launch | Matmul | Solve | HostCallback):
            found += command.views
        elif isinstance(command, Memcpy):
            found += command.source, command.destination
        elif isinstance(command, While):
            found.append(command.condition)
        elif isinstance(command, Switch):
            found.append(command.index)
    return list(dict.fromkeys(found))
