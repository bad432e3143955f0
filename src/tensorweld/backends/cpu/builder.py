"""The syntax of LLVM IR: types, constants, functions and a module that holds each thing once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorweld.cached import cached_property
from tensorweld.ir.loops import Microkernel, padded
from tensorweld.ir.machine import LARGEST_LOCAL, Machine
from tensorweld.ir.types import F32, F64, Array, DType

if TYPE_CHECKING:
    from tensorweld.backends.cpu.instrumenting import Instrumenter

PARTITION_CHARACTERS = 20_000
"""About 20 ms of code generation, beside 5 ms that every partition costs."""
WIDE_VECTORS = '"min-legal-vector-width"="512"'
"""The attribute without which LLVM splits 512-bit vectors on some processors."""
_FLOATS = {F32: "float", F64: "double"}
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}


def element_type(dtype: DType) -> str:
    """Narrow types are their bits, in a whole number of bytes."""
    return "i1" if dtype.is_bool else memory_type(dtype)


def memory_type(dtype: DType) -> str:
    return _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


class Register(NamedTuple):
    """A value or constant. It formats as an operand, with its type."""

    element: str
    width: int
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic has it."""
        element = _MANGLED.get(self.element, self.element)
        return element if self.width == 1 else f"v{self.width}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def literal(element: str, text: object, width: int = 1) -> Register:
    return Register(element, width, str(text) if width == 1 else f"splat ({element} {text})")


def constant_vector(element: str, numbers: Sequence[int]) -> Register:
    return Register(element, len(numbers), f"<{', '.join(f'{element} {n}' for n in numbers)}>")


def pad_lanes(numbers: Sequence[int]) -> list[int]:
    """LLVM takes a vector apart lane by lane unless its width is a power of two."""
    return [*numbers, *[numbers[-1]] * (padded(len(numbers)) - len(numbers))]


def from_bits(bits: bytes, dtype: DType) -> Register:
    number, element = int.from_bytes(bits, "little"), element_type(dtype)
    if dtype in _FLOATS:
        return literal(element, f"bitcast (i{dtype.bits} {number} to {element})")
    return literal(element, number & (1 << dtype.bits) - 1)


class Function(NamedTuple):
    signature: str
    body: str
    uses: Sequence[str]
    """The names of the globals that it refers to."""


class ModuleBuilder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}
        """By name, the line that a user needs: a declaration, a constant or a metadata node."""
        self.tables: dict[str, Array] = {}
        self.microkernels: dict[Microkernel, str] = {}
        self.maths: dict[Hashable, str] = {}
        """The functions of the maths library that are out of line."""
        self.on_partition: Callable[[str], None] | None = None
        """Takes each partition as soon as it is full, to compile it while the rest is emitted."""
        self._names: dict[str, str] = {}
        self._partitions: list[str] = []
        self._unsealed: dict[str, int] = {}

    def name_for(self, contents: str) -> str:
        """Equal contents get one name."""
        return self._names.setdefault(contents, f"@g{len(self._names)}")

    def add(self, name: str, function: Function) -> None:
        if name in self.functions:
            return
        if len(function.body) >= PARTITION_CHARACTERS:  # What is there need not wait for it.
            self._seal(PARTITION_CHARACTERS // 2)
        self.functions[name], self.globals[name] = function, f"declare {function.signature}"
        self._unsealed[name] = len(function.body)
        self._seal(PARTITION_CHARACTERS)

    def _seal(self, least: int) -> None:
        used = (x for name in self._unsealed for x in self.functions[name].uses)
        is_full = self._unsealed and sum(self._unsealed.values()) >= least
        if is_full and all(x in self.globals for x in used):  # Some are defined after their users.
            self._partitions.append(self._text(self._unsealed, exported=self._unsealed))
            self._unsealed = {}
            if self.on_partition:
                self.on_partition(self._partitions[-1])

    def partitions(self) -> tuple[str, ...]:
        """Modules that can be compiled at the same time and linked together.

        They depend on the code alone, so each is cached whatever the number of cores.
        """
        if not self._partitions:
            return (str(self),)
        self._seal(0)
        return tuple(self._partitions)

    def _text(self, names: Collection[str], exported: Collection[str]) -> str:
        functions = {name: self.functions[name] for name in names}
        used = dict.fromkeys(x for f in functions.values() for x in f.uses if x not in functions)
        definitions = (
            f"define {'' if name in exported else 'internal '}{f.signature} {f.body}"
            for name, f in functions.items()
        )
        return "\n".join([*(self.globals[name] for name in used), *definitions, ""])

    def __str__(self) -> str:
        """The whole module, which exports the function that was defined last."""
        return self._text(self.functions, exported=[*self.functions][-1:])


class Safepoint(str):
    """Lines that a function's body leaves out unless it is cancellable."""


class FunctionBuilder:
    """One function's instructions. New ones go on the end of `lines`, which callers may switch."""

    def __init__(self, module: ModuleBuilder) -> None:
        self.module = module
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.extra_work = 0
        """The instructions that a call executes, beyond each line once."""
        self.is_cancellable = False
        self.instrumenter: Instrumenter | None = None
        self.base_of: dict[str, str] = {}
        """For each computed address, the pointer that it is an offset from."""
        self.promotable: set[str] = set()
        """The addresses at constant offsets in an alloca, whose loads SROA may remove."""
        self._uses: dict[str, None] = {}
        self._numbers = itertools.count()

    @property
    def work(self) -> int:
        return len(self.lines) + self.extra_work

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, line: str) -> None:
        self.lines.append(line)

    def compute(self, element: str, width: int, instruction: str) -> Register:
        self.lines.append(f"{(name := self.fresh())} = {instruction}")
        return Register(element, width, name)

    def binary(self, opcode: str, x: Register, y: Register | int) -> Register:
        y = y if isinstance(y, Register) else literal(x.element, y, x.width)
        is_test = opcode.startswith(("icmp", "fcmp"))
        return self.compute("i1" if is_test else x.element, x.width, f"{opcode} {x}, {y.name}")

    def cast(self, opcode: str, x: Register, element: str) -> Register:
        if x.element == element:
            return x
        return self.compute(element, x.width, f"{opcode} {x} to {vector_type(element, x.width)}")

    def int_cast(self, x: Register, element: str, is_signed: bool = True) -> Register:
        is_wider = int(element[1:]) > int(x.element[1:])
        return self.cast(("sext" if is_signed else "zext") if is_wider else "trunc", x, element)

    def select(self, condition: Register, x: Register, y: Register) -> Register:
        return self.compute(x.element, x.width, f"select {condition}, {x}, {y}")

    def unless_rarely(self, condition: Register, rare: Register, usual: Register) -> Register:
        """A scalar select that becomes a branch, so that nothing waits for its condition."""
        select = (
            f'select {condition}, {rare}, {usual}, !prof !{{!"branch_weights", i32 1, i32 2000}}'
        )
        return self.compute(usual.element, 1, select)

    def intrinsic(self, name: str, x: Register, *others: Register) -> Register:
        """A call to one that returns the type of its first operand."""
        return self.call(x.element, x.width, f"llvm.{name}.{x.suffix}", [x, *others])

    def call(self, element: str, width: int, name: str, xs: Sequence[Register]) -> Register:
        result = vector_type(element, width)
        self.use(f"@{name}", f"declare {result} @{name}({', '.join(x.type for x in xs)})")
        call = f"call {result} @{name}({joined(xs)})"
        if element != "void":
            return self.compute(element, width, call)
        self.add(call)
        return literal(element, "")

    def splat(self, x: Register, width: int) -> Register:
        if x.width == width:
            return x
        if not x.name.startswith("%"):
            return literal(x.element, x.name, width)
        wide = vector_type(x.element, width)
        first = self.compute(x.element, width, f"insertelement {wide} poison, {x}, i32 0")
        mask = f"<{width} x i32> zeroinitializer"
        return self.compute(x.element, width, f"shufflevector {first}, {wide} poison, {mask}")

    def shuffle(self, x: Register, positions: Sequence[int], y: Register | None = None) -> Register:
        """Positions past the last lane of x are those of y, or else give zero."""
        mask = constant_vector("i32", positions)
        shuffle = f"shufflevector {x}, {y or x._replace(name='zeroinitializer')}, {mask}"
        return self.compute(x.element, mask.width, shuffle)

    def extract_lanes(self, x: Register, positions: Sequence[int]) -> Register:
        """The lanes at these positions."""
        if x.width == 1:
            return self.splat(x, padded(len(positions)))
        if len(positions) == 1:
            return self.compute(x.element, 1, f"extractelement {x}, i32 {positions[0]}")
        return self.shuffle(x, pad_lanes(positions))

    def address(self, base: Register, element: str, offset: Register | int) -> Register:
        offset = offset if isinstance(offset, Register) else literal("i64", offset)
        address = self.compute("ptr", offset.width, f"getelementptr {element}, {base}, {offset}")
        self.base_of[address.name] = base.name
        if base.name in self.promotable and not offset.name.startswith("%"):
            self.promotable.add(address.name)
        return address

    def load_pointer(self, array: Register, position: int = 0) -> Register:
        return self.compute("ptr", 1, f"load ptr, {self.address(array, 'ptr', position)}")

    def alloca(self, type_: str, alignment: int = 8) -> Register:
        self.entry.append(f"{(name := self.fresh())} = alloca {type_}, align {alignment}")
        self.promotable.add(name)
        return Register("ptr", 1, name)

    @cached_property
    def large_local(self) -> Register:
        """One stack slot for large tensors that take turns, since a function may have dozens."""
        self.entry.append(f"{(name := self.fresh())} = alloca [{LARGEST_LOCAL} x i8], align 64")
        return Register("ptr", 1, name)

    def begin_block(self, label: str) -> None:
        """Fall through into a new block."""
        self.lines += [f"br label %{label}", f"{label}:"]

    def branch(self, condition: Register, if_true: str, if_false: str, then: str) -> None:
        """End the block, and start the one labelled `then`."""
        self.lines += [f"br {condition}, label %{if_true}, label %{if_false}", f"{then}:"]

    def if_any_lane(
        self, condition: Register, usual: Register, slow: Callable[[], Register]
    ) -> Register:
        """`usual`, or the value that `slow` emits if the condition ever holds."""
        if (width := condition.width) > 1:
            bits = self.compute(f"i{width}", 1, f"bitcast {condition} to i{width}")
            condition = self.binary("icmp ne", bits, 0)
        before, taken, ended, done = (self.fresh("b") for _ in range(4))
        self.begin_block(before)
        self.branch(condition, taken, done, then=taken)
        choices = f"[{usual.name}, %{before}], [{slow().name}, %{ended}]"
        self.begin_block(ended)
        self.begin_block(done)
        return self.compute(usual.element, usual.width, f"phi {usual.type} {choices}")

    def use(self, name: str, line: str = "") -> str:
        """Refer to a global, which this line declares or defines unless something else does."""
        self._uses[name] = None
        if line:
            self.module.globals[name] = line
        return name

    def table(self, array: Array) -> Register:
        data = "\\" * bool(array.size) + array.tobytes().hex("\\")
        text = f'private unnamed_addr constant [{array.nbytes} x i8] c"{data}", align 64'
        self.module.tables[name := self.module.name_for(text)] = array
        return literal("ptr", self.use(name, f"{name} = {text}"))

    def define(
        self, result: str, params: Iterable[Register], attributes: str, name: str = ""
    ) -> str:
        """Add this function to the module, and return its name."""
        lines = [x for x in self.lines if self.is_cancellable or not isinstance(x, Safepoint)]
        rest, body = f"({joined(params)}) {attributes}", "\n".join(["{", *self.entry, *lines, "}"])
        name = name or self.module.name_for(result + rest + body)
        self.module.add(name, Function(f"{result} {name}{rest}", body, [*self._uses]))
        return name


def joined(registers: Iterable[Register]) -> str:
    return ", ".join(map(str, registers))
