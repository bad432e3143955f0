"""Checks before the loads and stores of a kernel.

They take each instruction's own width, not the loop nest's, so they also catch a vector that is
wider than the elements it was meant for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    Register,
    constant_vector,
    joined,
    literal,
    memory_type,
)
from tensorweld.errors import CheckError
from tensorweld.ir.external import ForeignFunction
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.types import Array, DType, TensorType, dtype_of
from tensorweld.runtime.native import checks
from tensorweld.runtime.process import link


class CheckedBuffer(NamedTuple):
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
    library = link(*functions)()
    return tuple(ForeignFunction(f.__name__, library.address(f.__name__)) for f in functions)


class AccessTable:
    """The `checks.AccessInfo` of each instruction in a program, and what to say if one fails."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._described: dict[int, tuple[str, CheckedBuffer, Location]] = {}

    def add(
        self,
        checked: CheckedBuffer,
        location: Location,
        element_bytes: int,
        count: int,
        used: Sequence[int] | None,
        is_store: bool,
    ) -> Register:
        """It touches `count` elements and uses those listed, or with None all of them."""
        number = len(self._words)
        self._words += checked.nbytes, element_bytes, checked.shadow, checked.tag, is_store
        self._words += [count * element_bytes]
        self._words += [checks.WHOLE] if used is None else [len(used), *used]
        self._described[number] = "writes" if is_store else "reads", checked, location
        return literal("i64", number)

    def table(self) -> Array:
        return np.array(self._words, np.int64)

    def error(self, problem: int, number: int, element: int) -> CheckError:
        verb, checked, location = self._described[number]
        count = checked.nbytes // checked.tensor.dtype.itemsize
        fault = {
            checks.OUTSIDE: f"which has only {count}",
            checks.NEVER_WRITTEN: "which was never written",
            checks.OVERWRITTEN: "which another tensor has overwritten",
        }[problem]
        where = "" if location == UNKNOWN else f" for {location}"
        return CheckError(f"the code{where} {verb} element {element} of {checked.name}, {fault}")


def field_of(out: FunctionBuilder, record: Register, name: str) -> Register:
    return out.address(record, "i8", getattr(checks.FaultRecord, name).offset)


class Instrumenter:
    """Each check gives the address or the mask to use instead, which is within bounds."""

    def __init__(self, out: FunctionBuilder, record: Register, accesses: AccessTable) -> None:
        self._out, self._record, self._accesses = out, record, accesses
        self._check = out.load_pointer(field_of(out, record, "check"))
        self._check_lanes = out.load_pointer(field_of(out, record, "check_lanes"))
        self.bases: dict[str, CheckedBuffer] = {}
        """By the register of its start, each tensor that may be accessed."""
        self.location_of: Callable[[Tensor, bool], Location] = lambda tensor, is_store: UNKNOWN

    def check(self, access_id: Register, base: Register, address: Register) -> Register:
        arguments = joined([self._record, access_id, base, address])
        return self._out.compute("ptr", 1, f"call ptr {self._check.name}({arguments})")

    def check_run(
        self, address: Register, dtype: DType, count: int, used: Sequence[int], is_store: bool
    ) -> Register:
        """Strided elements are loaded with those between them, which need not have been written."""
        assert count * dtype.itemsize <= checks.LONGEST_ACCESS
        return self.check(*self._add_access(address, dtype, count, used, is_store), address)

    def check_gather(self, addresses: Register, dtype: DType) -> Register:
        return self._check_each(*self._add_access(addresses, dtype, 1, [0], False), addresses)

    def check_mask(self, first: Register, dtype: DType, mask: Register, is_store: bool) -> Register:
        """Inactive lanes are checked as the tensor's first element, so it must have no shadow."""
        out, (access_id, base) = self._out, self._add_access(first, dtype, 1, [0], is_store)
        assert not self.bases[base.name].shadow
        addresses = out.address(
            first, memory_type(dtype), constant_vector("i64", range(mask.width))
        )
        wanted = out.select(mask, addresses, out.splat(base, mask.width))
        is_safe = out.binary("icmp eq", self._check_each(access_id, base, wanted), addresses)
        return out.binary("and", mask, is_safe)

    def _add_access(
        self, address: Register, dtype: DType, count: int, used: Sequence[int], is_store: bool
    ) -> tuple[Register, Register]:
        """A new entry of the access table, and the base pointer that the address comes from."""
        base, tables = address.name, self._out.module.tables
        while base not in self.bases and base not in tables:
            base = self._out.base_of[base]
        if (table := tables.get(base)) is not None:
            tensor = Tensor(table.shape, dtype_of(table.dtype))
            self.bases[base] = CheckedBuffer(tensor, named(tensor, "the table"), table.nbytes)
        checked = self.bases[base]
        location = self.location_of(checked.tensor, is_store)
        access_id = self._accesses.add(checked, location, dtype.itemsize, count, used, is_store)
        return access_id, literal("ptr", base)

    def _check_each(self, access_id: Register, base: Register, addresses: Register) -> Register:
        out, cell = self._out, self._out.alloca(addresses.type)
        out.add(f"store {addresses}, {cell}, align 8")
        arguments = joined([self._record, access_id, base, cell, literal("i64", addresses.width)])
        out.add(f"call i64 {self._check_lanes.name}({arguments})")
        return out.compute("ptr", addresses.width, f"load {addresses.type}, {cell}, align 8")
