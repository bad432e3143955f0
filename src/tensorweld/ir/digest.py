"""A hash of all that a graph means, which is the same in every process."""

from __future__ import annotations

import dataclasses
import hashlib
from enum import Enum

from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter
from tensorweld.ir.ops.constants import Literal, Weight
from tensorweld.ir.region import Region
from tensorweld.ir.types import DType

_PLAIN = str, int, float, bytes, DType, Enum, type(None)


class _NoDigest(Exception):
    pass


def digest(graph: Graph, constant_bytes: int) -> str | None:
    """Weights count by name and type.

    None if its constants are larger than this, or it holds an object of this process.
    """
    fields = tuple(getattr(graph, field.name) for field in dataclasses.fields(graph))
    try:
        return _Speller(constant_bytes).spell(fields, {})
    except _NoDigest:
        return None


class _Speller:
    def __init__(self, constant_bytes: int) -> None:
        self._constant_bytes = constant_bytes
        self._known: dict[Region | Literal, str] = {}

    def spell(self, field: object, numbers: dict[Node, int]) -> str:
        if isinstance(field, Node):
            return f"%{numbers[field]}"
        if isinstance(field, tuple):
            return f"({','.join([self.spell(item, numbers) for item in field])})"
        if isinstance(field, _PLAIN):
            return repr(field)
        if not isinstance(field, Region | Literal):
            raise _NoDigest
        if field not in self._known:
            data = self._region(field) if isinstance(field, Region) else self._literal(field)
            self._known[field] = hashlib.sha256(data).hexdigest()
        return self._known[field]

    def _region(self, region: Region) -> bytes:
        numbers: dict[Node, int] = {param: at for at, param in enumerate(region.params)}
        lines = [self.spell(region.param_types, numbers)]
        for node in region.nodes:
            if not isinstance(node, Parameter):
                numbers[node] = len(numbers)
                fields = (node.name, node.type) if isinstance(node, Weight) else node.fields
                lines.append(type(node).__name__ + self.spell(fields, numbers))
        return "\n".join([*lines, self.spell(region.results, numbers)]).encode()

    def _literal(self, literal: Literal) -> bytes:
        array = literal.array
        self._constant_bytes -= array.nbytes
        if self._constant_bytes < 0:
            raise _NoDigest
        return f"{array.dtype.name}{array.shape}".encode() + array.tobytes()
