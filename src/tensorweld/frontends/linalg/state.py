"""Globals, and what a call leaves behind: their new values, and overwritten arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.linalg import symbols
from tensorweld.frontends.linalg.control import literal
from tensorweld.frontends.linalg.importer import Importer, handles
from tensorweld.frontends.linalg.syntax import Operation, Source, shape_error, unsupported
from tensorweld.frontends.protocol import Binding, Convention
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.types import Array

_WRITES = "util.global.store", "hal.tensor.alias"


def current(importer: Importer, name: str) -> Value:
    if name not in importer.globals:
        if (declared := importer.source.globals.get(name)) is None:
            raise ValueError(f"there is no global @{name}")
        return literal(declared.get("value", 0), declared["type"].tensor)
    return importer.globals[name]


@handles("util.global.load")
def _load(importer: Importer, op: Operation) -> Value:
    return current(importer, op["global"])


@handles("util.global.store")
def _store(importer: Importer, op: Operation, x: Value) -> tuple[()]:
    if x.type != (old := current(importer, op["global"])).type:
        raise shape_error(f"@{op['global']} is {old.type}, and cannot hold a {x.type}")
    importer.globals[op["global"]] = x
    return ()


@handles("hal.tensor.alias")
def _alias(importer: Importer, op: Operation, x: Value, storage: Value) -> Value:
    if not isinstance(storage, Parameter) or storage.type != x.type:
        raise unsupported("hal.tensor.alias of anything but an argument of the same type")
    importer.overwritten[storage.index] = x
    return x


def writes(source: Source, entry: str) -> list[Operation]:
    """The ops that change a global or an argument. Each must run exactly once in a call."""
    found = list(symbols.reached(source, [entry]))
    nested = symbols.reached(source, (), (region for op in found for region in op.regions))
    for op in nested if any(op.name in _WRITES for op in found) else ():
        if op.name in _WRITES:
            raise UnsupportedError(
                f"{op.location}: {op.name} in a loop or a branch is not supported"
            )
    return [op for op in found if op.name in _WRITES]


@dataclass(frozen=True, eq=False)
class StatefulConvention(Convention):
    """The graph's last results are the new globals, and then the overwritten arguments."""

    state: dict[str, Array] = field(default_factory=dict)
    overwritten: Sequence[int] = ()

    def results(self, arrays: tuple[Array, ...], binding: Binding) -> tuple[Any, ...]:
        arrays = super().results(arrays, binding)
        count = len(arrays) - len(self.state) - len(self.overwritten)
        targets = [binding.matrices[at] for at in self.overwritten]
        for at, given in zip(self.overwritten, targets):  # A refused call changes nothing.
            if not isinstance(given, np.ndarray) or not given.flags.writeable:
                raise ArgumentError(f"argument {at} is overwritten, so it must be a writable array")
        for given, new in zip(targets, arrays[count + len(self.state) :]):
            given[...] = new
        self.state.update(zip(list(self.state), arrays[count:]))
        return arrays[:count]
