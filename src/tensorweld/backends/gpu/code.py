"""The statements of a kernel: memory, loops, tests, barriers and shuffles.

A `Load` is emitted once in a scope, so it suits only memory that does not change there. `read`
takes what memory holds here and now.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from tensorweld.backends.gpu.dialects import wave_of
from tensorweld.backends.gpu.expressions import Expressions, Source, index_type
from tensorweld.backends.gpu.primitives import c_type, carrier, reinterpret
from tensorweld.errors import LimitError
from tensorweld.ir import index, ops
from tensorweld.ir.index import ZERO, Index, within
from tensorweld.ir.location import current_location
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Load, Tensor, Variable, new_variable
from tensorweld.ir.types import F32, F64, I8, I16, I32, U8, U16, U32, DType
from tensorweld.ir.walk import topological

VECTOR = 4
"""So many aligned neighbours in global memory move in one instruction."""
_VECTOR_TYPES = {
    F64: "double",
    F32: "float",
    I32: "int",
    U32: "uint",
    I16: "short",
    U16: "ushort",
    I8: "char",
    U8: "uchar",
}
_VECTOR_BYTES = 16
_LOCAL_ALIGNMENT = 16


class _Memory(NamedTuple):
    name: str
    held: DType
    """The type of its elements. Tensors that share it may read their bits as another."""
    is_global: bool = False
    is_scalar: bool = False


class EmittedKernel(NamedTuple):
    name: str
    groups: int
    threads: int


class KernelBuilder(Expressions):
    def __init__(self, source: Source, threads: int) -> None:
        super().__init__(source)
        self.threads = threads
        wave = wave_of(source.device)
        self.wave = wave if wave and threads % wave == 0 else None
        self.local_used = 0
        """Where in local memory the next tensor goes. It is a stack: reset it to free tensors."""
        self._local_bytes, self._groups = 0, 1
        self._params: list[str] = []
        self._memory: dict[Tensor, _Memory] = {}
        self.thread = self._counter(self.syntax.thread, threads)

    def finish(self, stem: str) -> EmittedKernel:
        device = self.source.device
        for what, needed, most in (
            ("bytes of local memory", self._local_bytes, device.local_bytes),
            ("threads in a workgroup", self.threads, device.max_workgroup),
            ("workgroups", self._groups, device.max_groups[0]),
            ("threads", self._groups * self.threads, device.max_threads),
            ("arguments", len(self._params), device.max_pointers),
        ):
            if needed > most:
                raise LimitError(
                    f"{current_location.get()}: a kernel needs {needed} {what}, "
                    f"past the limit of {most} on {device.name}"
                )
        local = self.syntax.local_array.format(name="space", words=self._local_bytes // 8)
        lines = [*[f"  {local}"] * bool(self._local_bytes), *self.lines]
        before = self.syntax.kernel.format(threads=self.threads)
        name = self.source.define_kernel(stem, before, self._params, lines)
        return EmittedKernel(name, self._groups, self.threads)

    # Indices

    def _counter(self, text: str, extent: int) -> Index:
        counter = index.counter(index.fresh_name(), extent)
        if counter is not ZERO:
            self.bind(counter, self.declare(index_type(0, extent), text))
        return counter

    def workgroup(self, count: int) -> Index:
        """Sets the number of workgroups in the grid, and returns the workgroup id."""
        self._groups = count
        return self._counter(self.syntax.group, count)

    def integer(self, extent: int) -> Index:
        """Adds an integer argument. These come after all pointers."""
        self._params.append(f"int {(name := self.fresh('n'))}")
        return self._counter(name, extent)

    def below(self, x: Value, extent: int) -> Index:
        """Assumes 0 <= x < extent. The caller must guard any access for which that may fail."""
        if isinstance(x, Index) and x.lo >= 0 and x.hi < extent:
            return x
        return self._counter(self.value(x), extent)

    # Memory

    def pointer(self, tensors: Sequence[Tensor], is_written: bool) -> None:
        """An argument for tensors that share memory, which no other argument overlaps."""
        memory = _Memory(self.fresh("p"), carrier(tensors[0].dtype), is_global=True)
        element = self.syntax.in_global + self.source.type_name(memory.held)
        # A compiler may move accesses through a restricted pointer across a barrier.
        declared = f"{element} *" if is_written else f"const {element} *{self.syntax.restrict} "
        self._params.append(declared + memory.name)
        self._memory.update(dict.fromkeys(tensors, memory))

    def place_local(self, tensor: Tensor, position: int, size: int) -> None:
        end = position + size * tensor.dtype.itemsize
        self.local_used = max(self.local_used, end + -end % _LOCAL_ALIGNMENT)
        self._local_bytes = max(self._local_bytes, self.local_used)
        held, space = carrier(tensor.dtype), self.syntax.in_local
        kind = f"{space}{self.source.type_name(held)} *"
        name = self.declare(kind, f"({kind})(({space}u8 *)space + {position})")
        self._memory[tensor] = _Memory(name, held)

    def local(self, dtype: DType, size: int) -> Tensor:
        self.place_local(tensor := Tensor((size,), dtype), self.local_used, size)
        return tensor

    def share(self, owner: Tensor, tensors: Sequence[Tensor]) -> None:
        self._memory.update(dict.fromkeys(tensors, self._memory[owner]))

    def private(self, dtype: DType, size: int = 1) -> Tensor:
        """It stays in registers if every loop that indexes it is unrolled.

        It starts as zeros: to shuffle an unset value is undefined, even if nothing comes of it.
        """
        tensor, memory = Tensor((size,), dtype), _Memory(self.fresh("r"), carrier(dtype))
        start = f"[{size}] = {{0}}" if size > 1 else " = 0"
        self.line(f"{self.source.type_name(memory.held)} {memory.name}{start};")
        self._memory[tensor] = memory._replace(is_scalar=size == 1)
        return tensor

    def _element(self, tensor: Tensor, offset: Index) -> str:
        memory = self._memory[tensor]
        return memory.name if memory.is_scalar else f"{memory.name}[{self.value(offset)}]"

    def _loaded(self, tensor: Tensor, element: str) -> str:
        dtype = tensor.dtype
        text = reinterpret(self.syntax, element, self._memory[tensor].held, dtype)
        if dtype.bits < 8:
            text += " != 0" if dtype.is_bool else f" & {(1 << dtype.bits) - 1}"
        return self.declare(self.source.type_name(dtype), text)

    def _emit(self, node: Node, needs: Sequence[Node]) -> Any:
        if isinstance(node, Load):
            return self._loaded(node.tensor, self._element(node.tensor, node.offset))
        return super()._emit(node, needs)

    def _variable(self, dtype: DType, name: str) -> Variable:
        self.bind(variable := new_variable(dtype), name)
        return variable

    def read(self, tensor: Tensor, offset: Index = ZERO) -> Variable:
        return self._variable(tensor.dtype, self._loaded(tensor, self._element(tensor, offset)))

    def write(self, tensor: Tensor, value: Value, offset: Index = ZERO) -> None:
        self.store([Element(tensor, offset, value)])

    def store(self, elements: Sequence[Element]) -> None:
        """Computes every value and only then stores them, so they may overwrite what they load."""
        self._load_vectors([element.value for element in elements])
        texts = {}
        for element in elements:
            tensor, text = element.tensor, self.value(element.value)
            texts[element] = reinterpret(self.syntax, text, tensor.dtype, self._memory[tensor].held)
        for run in self._vectors(list(texts)):
            kind, place = self._vector_at(run, "")
            cast = f"({c_type(self._memory[run[0].tensor].held)})"
            parts = ", ".join(cast + texts.pop(element) for element in run)
            self.line(f"{place} = {self.syntax.vector.format(type=kind, elements=parts)};")
        places = [self._element(element.tensor, element.offset) for element in texts]
        for place, text in zip(places, texts.values()):
            self.line(f"{place} = {text};")

    def _load_vectors(self, roots: Sequence[Value]) -> None:
        loads = [node for node in topological(roots, self._known) if isinstance(node, Load)]
        for run in self._vectors(loads):
            if not any(load in self._known for load in run):  # another's offset may have needed one
                vector = self.declare(*self._vector_at(run, "const "))
                for load, part in zip(run, "xyzw"):
                    self.bind(load, self._loaded(load.tensor, f"{vector}.{part}"))

    def _vectors(self, accesses: Sequence[Load | Element]) -> Iterator[list[Any]]:
        """Aligned runs of contiguous accesses that can be vectorized: the widest, then pairs."""
        lines: dict[Any, dict[int, Load | Element]] = defaultdict(dict)
        for access in accesses:
            memory, (terms, constant) = self._memory[access.tensor], access.offset.parts
            if memory.is_global and memory.held in _VECTOR_TYPES:
                lines[access.tensor, frozenset(terms.items())][constant] = access
        for (tensor, terms), line in lines.items():
            unit = math.gcd(_VECTOR_BYTES // tensor.dtype.itemsize, *(n for _, n in terms))
            for length in (n for n in (VECTOR, 2) if unit % n == 0):
                for run in [range(at, at + length) for at in line if at % length == 0]:
                    if all(at in line for at in run):
                        yield [line.pop(at) for at in run]

    def _vector_at(self, run: Sequence[Load | Element], qualifier: str) -> tuple[str, str]:
        kind = f"{_VECTOR_TYPES[self._memory[run[0].tensor].held]}{len(run)}"
        element = self._element(run[0].tensor, run[0].offset)
        return kind, f"*({self.syntax.in_global}{qualifier}{kind} *)&{element}"

    def update_atomically(self, monoid: type[Node], element: Element) -> None:
        name = self.syntax.atomic.format(lower=monoid.__name__.lower(), title=monoid.__name__)
        dtype = element.tensor.dtype  # Only an extremum is signed, and none of those has 64 bits.
        kind, place = (
            c_type(dtype.unsigned if dtype.bits == 64 else dtype),
            self._element(element.tensor, element.offset),
        )
        pointer = f"({self.syntax.in_global}{kind} *)&{place}"
        self.line(f"{name}({pointer}, ({kind}){self.value(element.value)});")

    # Control

    @contextmanager
    def when(self, *conditions: Value) -> Iterator[None]:
        """Each condition is computed only where those before it hold."""
        with ExitStack() as scopes:
            for condition in conditions:
                if not (isinstance(condition, ops.Splat) and condition.value):
                    scopes.enter_context(self.scope(f"if ({self.value(condition)})"))
            yield

    @contextmanager
    def loop(
        self, end: Index | int, first: Index = ZERO, step: int = 1, unroll: int = 0
    ) -> Iterator[Index]:
        """From `first`, which is less than the step. Unrolls up to `unroll` trips; 1 forbids it."""
        end = index.const(end) if isinstance(end, int) else end
        if end.hi <= step:
            with self.when(within(end - first, 1, end.hi)):
                yield self.below(first, end.hi)
            return
        is_even = end.is_constant and end.hi % step == 0
        extent, stride = (end.hi // step, 1) if is_even else (end.hi, step)
        start, limit = ("0", extent) if is_even else (self.value(first), self.value(end))
        if end.is_constant and (is_even or first.is_constant) and end.hi <= unroll * step:
            self.line("#pragma unroll")
        elif unroll == 1:
            self.line("#pragma unroll 1")
        counter, name = index.new_axis(extent), self.fresh("k")
        kind = index_type(0, extent + stride)
        with self.scope(f"for ({kind} {name} = {start}; {name} < {limit}; {name} += {stride})"):
            self.bind(counter, name)
            yield counter * step + first if is_even else counter

    def unrolled(self, count: int) -> AbstractContextManager[Index]:
        return self.loop(count, unroll=count)

    def forever(self) -> AbstractContextManager[None]:
        return self.scope("for (;;)")

    def leave_unless(self, condition: Value) -> None:
        self.line(f"if (!{self.value(condition)}) break;")

    def barrier(self) -> None:
        """Every thread of the workgroup must reach it. PoCL may abort on one for a lone thread."""
        if self.threads > 1:
            self.line(self.syntax.barrier)

    def shuffle(self, x: Value, bits: int) -> Variable:
        """Every thread of the workgroup must reach it."""
        assert self.wave and self.syntax.shuffle and bits < self.wave
        kind = self.source.type_name(x.dtype)
        moved = f"({kind if x.dtype.bits >= 32 else 'i32'}){self.value(x)}"
        text = f"({kind}){self.syntax.shuffle.format(x=moved, bits=bits)}"
        return self._variable(x.dtype, self.declare(kind, text))
