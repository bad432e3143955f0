"""The structural hash of graphs and kernels, which is the same in every process."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from enum import Enum
from typing import Any

from tensorweld.ir.external import ForeignFunction, HostFunction
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter
from tensorweld.ir.ops.constants import Literal, Weight
from tensorweld.ir.types import DType, TensorType
from tensorweld.ir.walk import topological

_COMMON = frozenset([str, int, bool, bytes, DType, type(None)])
_DEBUG_INFO = "location", "origins"
_type_text = functools.lru_cache(maxsize=4096)(repr)


class _UnhashableError(Exception):
    pass


def hash_graph(graph: Graph, constant_bytes: int) -> str | None:
    """None if its constants are larger than this, or it holds an object of this process."""
    hasher = Hasher(constant_bytes)
    try:
        return hasher.digest(hasher.record(graph))
    except _UnhashableError:
        return None


@functools.cache
def field_names(kind: type, *left_out: str) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if name not in _DEBUG_INFO + left_out)


class Hasher:
    """Serializes each node once, and then refers to it by number. Weights go by name and type."""

    def __init__(self, constant_bytes: int = 0) -> None:
        self._constant_bytes = constant_bytes
        self._lines: list[str] = []
        self.numbers: dict[Node, str] = {}

    def digest(self, *texts: str) -> str:
        return hashlib.sha256("\n".join([*self._lines, *texts]).encode()).hexdigest()[:32]

    def record(self, record: Any, *left_out: str) -> str:
        kind: type = type(record)
        names = field_names(kind, *left_out)
        return self.serialize(tuple([getattr(record, name) for name in names]))

    def serialize(self, field: Any) -> str:
        if type(field) is TensorType:
            return _type_text(field)
        if isinstance(field, tuple):
            items = [repr(x) if type(x) in _COMMON else self.serialize(x) for x in field]
            return f"({','.join(items)})"
        if isinstance(field, Node):
            return self.numbers.get(field) or self._define(field)
        return self.serialize_object(field)

    def serialize_object(self, field: Any) -> str:
        match field:
            case str() | int() | float() | bytes() | Enum() | DType() | None:
                return repr(field)
            case Literal(array=array) if array.nbytes <= self._constant_bytes:
                self._constant_bytes -= array.nbytes
                return (
                    f"{array.dtype.name}{array.shape}{hashlib.sha256(array.tobytes()).digest()!r}"
                )
            case ForeignFunction():
                return self.record(field, "address")
            case HostFunction(callback=int()):  # a stored program binds it again by that number
                return self.record(field, "call")
            case frozenset() | Mapping():
                items = field.items() if isinstance(field, Mapping) else field
                return f"{{{','.join(sorted(map(self.serialize, items)))}}}"
        if not dataclasses.is_dataclass(field) or callable(field):
            raise _UnhashableError(field)
        return self.record(field)

    def serialize_node(self, node: Node) -> str:
        if type(node) is Weight:
            return self.serialize((node.name, node.type))
        return self.serialize(node.fields[type(node) is Parameter :])  # without its scope

    def _define(self, root: Node) -> str:
        for node in topological([root], self.numbers):
            line = type(node).__name__ + self.serialize_node(node)
            self.numbers[node] = f"%{len(self._lines)}"
            self._lines.append(line)
        return self.numbers[root]
