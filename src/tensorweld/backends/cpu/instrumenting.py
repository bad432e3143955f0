"""Puts a check before each load and store of a kernel.

It reads the instructions themselves, not the loop nest that they came from, so it also catches a
vector that is wider than the elements it was meant for.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.text import FunctionText, Register, integers, joined, literal
from tensorweld.errors import CheckError
from tensorweld.ir.external import ForeignFunction
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.types import Array, TensorType, dtype_of
from tensorweld.runtime.native import checks
from tensorweld.runtime.process import link

_NAME = r"[%@][\w.]+"
_TYPE = r"(?:<(?P<width>\d+) x )?(?P<element>i\d+|float|double)>?"
_DERIVED = re.compile(rf"({_NAME}) = getelementptr [^,]+, ptr ({_NAME})")
_ACCESS = re.compile(rf"(?:(?P<value>{_NAME}) = )?(?:load|store|call) .*?{_TYPE}")
_ADDRESS = re.compile(rf"(ptr|<\d+ x ptr>) ({_NAME})")
_MASK = re.compile(r"<(i1 [01](?:, i1 [01])*)>")
_COMPUTED_MASK = re.compile(r"<\d+ x i1> (%[\w.]+)")
_PICK = re.compile(rf"({_NAME}) = shufflevector <.+?> ({_NAME}), <.+?> zeroinitializer, .+? (<.+>)")
_TOUCHES_MEMORY = re.compile(r"(^| )(load|store) |@llvm\.masked\.")
_BYTES = {"float": 4, "double": 8}


class Guarded(NamedTuple):
    """A tensor as checked code sees it."""

    tensor: Tensor
    name: str
    nbytes: int
    shadow: int = 0
    tag: int = 0


def named(tensor: Tensor, what: str) -> str:
    origin = "" if tensor.location == UNKNOWN else f" from {tensor.location}"
    return f"{what} {TensorType(tensor.shape, tensor.dtype)}{origin}"


@functools.cache
def checkers() -> tuple[ForeignFunction, ...]:
    functions = checks.check, checks.check_lanes
    library = link(*functions)
    return tuple(ForeignFunction(f.__name__, library.address(f.__name__)) for f in functions)


class Sites:
    """The `checks.Site` of each instruction in a program, and what to say if one fails."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._described: dict[int, tuple[str, Guarded, Location]] = {}

    def add(
        self,
        guarded: Guarded,
        place: Location,
        element_bytes: int,
        touched: range,
        used: Sequence[int] | None,
        is_store: bool,
    ) -> Register:
        """`touched` and `used` count elements. None stands for all that are touched."""
        number = len(self._words)
        self._words += guarded.nbytes, element_bytes, guarded.shadow, guarded.tag, is_store
        self._words += touched.start * element_bytes, touched.stop * element_bytes
        self._words += [checks.WHOLE] if used is None else [len(used), *used]
        self._described[number] = "writes" if is_store else "reads", guarded, place
        return literal("i64", number)

    def table(self) -> Array:
        return np.array(self._words, np.int64)

    def error(self, problem: int, number: int, element: int) -> CheckError:
        verb, guarded, place = self._described[number]
        count = guarded.nbytes // guarded.tensor.dtype.itemsize
        fault = {
            checks.OUTSIDE: f"which has only {count}",
            checks.NEVER_WRITTEN: "which was never written",
            checks.OVERWRITTEN: "which another tensor has overwritten",
        }[problem]
        where = "" if place == UNKNOWN else f" for {place}"
        return CheckError(f"the code{where} {verb} element {element} of {guarded.name}, {fault}")


def field_of(out: FunctionText, record: Register, name: str) -> Register:
    return out.address(record, "i8", getattr(checks.Record, name).offset)


class Instrumenter:
    def __init__(self, out: FunctionText, record: Register, sites: Sites) -> None:
        self._out, self._record, self._sites = out, record, sites
        self._check = out.load_pointer(field_of(out, record, "check"))
        self._check_lanes = out.load_pointer(field_of(out, record, "check_lanes"))

    def check(self, site: Register, base: Register, address: Register) -> Register:
        arguments = joined([self._record, site, base, address])
        return self._out.compute("ptr", 1, f"call ptr {self._check.name}({arguments})")

    def emit(
        self,
        lines: Sequence[str],
        bases: Mapping[str, Guarded],
        place_of: Callable[[Tensor, bool], Location],
    ) -> None:
        """Emit these lines with their checks. `bases` has the register of each tensor's start."""
        bases = dict(bases)
        roots, cells = {name: name for name in bases}, set[str]()
        for at, line in enumerate(lines):
            if derived := _DERIVED.match(line):
                if (table := self._out.module.tables.get(derived[2])) is not None:
                    tensor = Tensor(table.shape, dtype_of(table.dtype))
                    bases[derived[2]] = Guarded(tensor, named(tensor, "the table"), table.nbytes)
                    roots[derived[2]] = derived[2]
                if derived[2] in roots:
                    roots.setdefault(derived[1], roots[derived[2]])
            elif " = alloca " in line:  # It is read and written whole, at no offset.
                cells.add(line.partition(" ")[0])
            elif _TOUCHES_MEMORY.search(line):
                address = _ADDRESS.search(line)
                assert address and (address[2] in roots or address[2] in cells), (
                    f"cannot check {line}"
                )
                if root := roots.get(address[2]):
                    following = lines[at + 1 : at + 3]
                    line = self._checked(address, following, root, bases[root], place_of)
            self._out.add(line)

    def _checked(
        self,
        address: re.Match[str],
        following: Sequence[str],
        root: str,
        guarded: Guarded,
        place_of: Callable[[Tensor, bool], Location],
    ) -> str:
        """Emit the check for a line, and give the line as it must then be."""
        out, line, base = self._out, address.string, literal("ptr", root)
        access, mask = _ACCESS.match(line), _COMPUTED_MASK.search(line)
        assert access, f"cannot check {line}"
        size = _BYTES.get(access["element"]) or int(access["element"][1:]) // 8
        width, is_store = int(access["width"] or 1), access["value"] is None
        assert width * size <= checks.LONGEST_ACCESS
        is_gather = address[1] != "ptr"
        lanes = [0] if is_gather or mask else _live_lanes(line, width)
        used = lanes if is_gather or mask else _picked(access["value"], lanes, following)
        place, touched = place_of(guarded.tensor, is_store), range(lanes[0], lanes[-1] + 1)
        site = self._sites.add(guarded, place, size, touched, used, is_store)
        pointer = Register("ptr", width if is_gather else 1, address[2])
        if not mask:
            safe = (self._check_each if is_gather else self.check)(site, base, pointer)
            return f"{line[: address.start(2)]}{safe.name}{line[address.end(2) :]}"
        # Each live lane is checked by itself, and one that strays is masked off.
        assert not is_gather and not guarded.shadow, f"cannot check {line}"
        live = Register("i1", width, mask[1])
        addresses = out.address(pointer, access["element"], integers("i64", range(width)))
        wanted = out.select(live, addresses, out.spread(base, width))
        is_safe = out.binary("icmp eq", self._check_each(site, base, wanted), addresses)
        return (
            f"{line[: mask.start(1)]}{out.binary('and', live, is_safe).name}{line[mask.end(1) :]}"
        )

    def _check_each(self, site: Register, base: Register, addresses: Register) -> Register:
        out, cell = self._out, self._out.reserve(addresses.type)
        out.add(f"store {addresses}, {cell}, align 8")
        arguments = joined([self._record, site, base, cell, literal("i64", addresses.width)])
        out.add(f"call i64 {self._check_lanes.name}({arguments})")
        return out.compute("ptr", addresses.width, f"load {addresses.type}, {cell}, align 8")


def _numbers(vector: str) -> list[int]:
    return [int(number) for number in re.findall(r" (\d+)", vector)]


def _live_lanes(line: str, width: int) -> list[int]:
    masks = _MASK.findall(line) if "@llvm.masked." in line else []
    return [n for n, bit in enumerate(_numbers(masks[-1]) if masks else [1] * width) if bit]


def _picked(value: str | None, lanes: Sequence[int], following: Iterable[str]) -> list[int]:
    """Strided elements are loaded with those between them, which need not have been written."""
    held: list[int | None] = [n if n in lanes else None for n in range(lanes[-1] + 1)]
    for line in following:
        if not (pick := _PICK.match(line)) or pick[2] != value:
            break
        value, held = pick[1], [held[n] if n < len(held) else None for n in _numbers(pick[3])]
    return sorted({lane for lane in held if lane is not None})
