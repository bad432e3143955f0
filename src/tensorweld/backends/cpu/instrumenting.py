"""Checks before the loads and stores of a kernel.

They take each instruction's own width, not the loop nest's, so they also catch a vector that is
wider than the elements it was meant for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.text import (
    FunctionText,
    Register,
    integers,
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
    """The `checks.AccessSite` of each instruction in a program, and what to say if one fails."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._described: dict[int, tuple[str, Guarded, Location]] = {}

    def add(
        self,
        guarded: Guarded,
        place: Location,
        element_bytes: int,
        count: int,
        used: Sequence[int] | None,
        is_store: bool,
    ) -> Register:
        """It touches `count` elements and uses those listed, or with None all of them."""
        number = len(self._words)
        self._words += guarded.nbytes, element_bytes, guarded.shadow, guarded.tag, is_store
        self._words += [count * element_bytes]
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
    """Each check gives the address or the mask to use instead, with which nothing strays."""

    def __init__(self, out: FunctionText, record: Register, sites: Sites) -> None:
        self._out, self._record, self._sites = out, record, sites
        self._check = out.load_pointer(field_of(out, record, "check"))
        self._check_lanes = out.load_pointer(field_of(out, record, "check_lanes"))
        self.bases: dict[str, Guarded] = {}
        """By the register of its start, each tensor that may be accessed."""
        self.place_of: Callable[[Tensor, bool], Location] = lambda tensor, is_store: UNKNOWN

    def check(self, site: Register, base: Register, address: Register) -> Register:
        arguments = joined([self._record, site, base, address])
        return self._out.compute("ptr", 1, f"call ptr {self._check.name}({arguments})")

    def check_run(
        self, address: Register, dtype: DType, count: int, used: Sequence[int], is_store: bool
    ) -> Register:
        """Strided elements are loaded with those between them, which need not have been written."""
        assert count * dtype.itemsize <= checks.LONGEST_ACCESS
        return self.check(*self._site(address, dtype, count, used, is_store), address)

    def check_gather(self, addresses: Register, dtype: DType) -> Register:
        return self._check_each(*self._site(addresses, dtype, 1, [0], False), addresses)

    def check_mask(self, first: Register, dtype: DType, mask: Register, is_store: bool) -> Register:
        """Lanes that are masked off stand on the tensor's start, so it must have no shadow."""
        out, (site, base) = self._out, self._site(first, dtype, 1, [0], is_store)
        assert not self.bases[base.name].shadow
        addresses = out.address(first, memory_type(dtype), integers("i64", range(mask.width)))
        wanted = out.select(mask, addresses, out.spread(base, mask.width))
        is_safe = out.binary("icmp eq", self._check_each(site, base, wanted), addresses)
        return out.binary("and", mask, is_safe)

    def _site(
        self, address: Register, dtype: DType, count: int, used: Sequence[int], is_store: bool
    ) -> tuple[Register, Register]:
        """A new site, and the start of the tensor that the address was computed from."""
        base, tables = address.name, self._out.module.tables
        while base not in self.bases and base not in tables:
            base = self._out.base_of[base]
        if (table := tables.get(base)) is not None:
            tensor = Tensor(table.shape, dtype_of(table.dtype))
            self.bases[base] = Guarded(tensor, named(tensor, "the table"), table.nbytes)
        guarded = self.bases[base]
        place = self.place_of(guarded.tensor, is_store)
        site = self._sites.add(guarded, place, dtype.itemsize, count, used, is_store)
        return site, literal("ptr", base)

    def _check_each(self, site: Register, base: Register, addresses: Register) -> Register:
        out, cell = self._out, self._out.reserve(addresses.type)
        out.add(f"store {addresses}, {cell}, align 8")
        arguments = joined([self._record, site, base, cell, literal("i64", addresses.width)])
        out.add(f"call i64 {self._check_lanes.name}({arguments})")
        return out.compute("ptr", addresses.width, f"load {addresses.type}, {cell}, align 8")
