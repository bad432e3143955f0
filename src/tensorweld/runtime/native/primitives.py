"""What native functions can use besides arithmetic: atomics, the stack, libc and the processor."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.ir.machine import Machine

libc = ctypes.CDLL(None)


class Words(ctypes.Array[ctypes.c_int64]):
    """An array of any length."""

    _type_ = ctypes.c_int64
    _length_ = 0


def padding(size: int) -> Any:
    return ctypes.c_char * size


def variable(name: str, record: type[ctypes.Structure]) -> Any:
    """A record that starts as zeros in the library that uses it."""
    return Variable(name, record)


class Variable(NamedTuple):
    name: str
    record: type[ctypes.Structure]


@dataclass(frozen=True)
class SpecialForm:
    """A construct that the translator handles itself."""

    name: str

    def __call__(self, *arguments: object) -> Any:
        raise TypeError(f"{self.name} exists only in native code")


ref = SpecialForm("ref")
"""`ref(place)` is the address of a field or an element."""
view = SpecialForm("view")
"""`view(type, address)` points to values of a ctypes type."""
stack = SpecialForm("stack")
"""`stack(type, count=1)` points to uninitialized values that last until the function returns."""


@dataclass(frozen=True)
class Intrinsic(SpecialForm):
    """A function whose body is LLVM. Its parameters are the words %a, %b and %c."""

    arity: int
    body: str
    aarch64_body: str = ""

    def definition(self, cpu: Machine) -> str:
        params = ", ".join(f"i64 %{name}" for name in "abc"[: self.arity])
        body = self.body if cpu.is_x86 else self.aarch64_body or self.body
        return f"define internal i64 @{self.name}({params}) alwaysinline {{\n{body}\n}}"


def _read_modify_write(name: str, operation: str) -> Intrinsic:
    body = f"""%p = inttoptr i64 %a to ptr
        %old = atomicrmw {operation} ptr %p, i64 %b seq_cst
        ret i64 %old"""
    return Intrinsic(name, 2, body)


def _extreme(name: str) -> Intrinsic:
    return Intrinsic(name, 2, f"%r = call i64 @llvm.s{name}.i64(i64 %a, i64 %b)\nret i64 %r")


BUILTINS: dict[object, Intrinsic] = {min: _extreme("min"), max: _extreme("max")}

exchange = _read_modify_write("exchange", "xchg")
fetch_add = _read_modify_write("fetch_add", "add")
compare_exchange = Intrinsic(
    "compare_exchange",
    3,
    """%p = inttoptr i64 %a to ptr
    %pair = cmpxchg ptr %p, i64 %b, i64 %c seq_cst seq_cst
    %swapped = extractvalue {i64, i1} %pair, 1
    %r = zext i1 %swapped to i64
    ret i64 %r""",
)
fence = Intrinsic("fence", 0, "fence seq_cst\nret i64 0")
int32 = Intrinsic("int32", 1, "%low = trunc i64 %a to i32\n%r = sext i32 %low to i64\nret i64 %r")
"""The value of a C `int` that was returned in a word, whose upper half is undefined."""
relax = Intrinsic(
    "relax",
    0,
    "call void @llvm.x86.sse2.pause()\nret i64 0",
    "call void @llvm.aarch64.isb(i32 15)\nret i64 0",  # `yield` is a no-op on most cores
)
float_mode = Intrinsic(
    "float_mode",
    0,
    """%p = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %p)
    %register = load i32, ptr %p
    %controls = and i32 %register, -64
    %r = zext i32 %controls to i64
    ret i64 %r""",
    "%r = call i64 @llvm.aarch64.get.fpcr()\nret i64 %r",
)
set_float_mode = Intrinsic(
    "set_float_mode",
    1,
    """%p = alloca i32
    %register = trunc i64 %a to i32
    store i32 %register, ptr %p
    call void @llvm.x86.sse.ldmxcsr(ptr %p)
    ret i64 0""",
    "call void @llvm.aarch64.set.fpcr(i64 %a)\nret i64 0",
)


def float_mode_for(cpu: Machine, flush_subnormals: bool) -> int:
    """The control register that rounds to nearest and traps nothing."""
    ordinary, flushing = (0x1F80, 0x8040) if cpu.is_x86 else (0, 1 << 24)
    return ordinary | flushing if flush_subnormals else ordinary


def enter_float_mode(mode: int) -> int:
    """Switch this thread to `mode` and return the mode that it had. Writing it is slow."""
    previous: int = float_mode()
    if previous != mode:
        set_float_mode(mode)
    return previous
