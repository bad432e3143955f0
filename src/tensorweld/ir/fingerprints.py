"""What a stage or a kernel computes, as a key that is the same in every process.

Two with one key differ only in which tensors they touch and in the names of their axes, so what
is worked out for one holds for the other: their `tensors` and their `axes` pair up by position.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from tensorweld.ir.index import Affine, Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node, Parameter
from tensorweld.ir.scalars import Tensor, Variable
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import DType
from tensorweld.ir.walk import topological

_COMMON = frozenset([str, int, bool, bytes, DType, type(None)])
_PLAIN = str, int, float, Enum
_FOR_PEOPLE = "location", "origins"
_TENSOR_IDENTITY = "name", "contents", "base", "makers"
_NAMED = Axis, Variable, Parameter
"""Their first field only tells them apart, which their numbers do here."""


class Fingerprint(NamedTuple):
    key: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Axis, ...]


_KNOWN: weakref.WeakKeyDictionary[Stage | Kernel, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(subject: Stage | Kernel) -> Fingerprint:
    """Every field counts but locations, and the contents of constants that are never folded."""
    if (found := _KNOWN.get(subject)) is None:
        found = _KNOWN[subject] = _Speller().fingerprint(subject)
    return found


@functools.cache
def _field_names(kind: type, *left_out: str) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if name not in _FOR_PEOPLE + left_out)


class _Speller:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._nodes: dict[Node, str] = {}
        self._tensors: dict[Tensor, str] = {}

    def fingerprint(self, subject: Stage | Kernel) -> Fingerprint:
        self._lines.append(self._record(subject))
        tensors = tuple(self._tensors)
        for tensor in tensors:
            base = tensor.base and self._tensors.get(tensor.base, "another")
            contents = None if tensor.folded is None else tensor.folded.tobytes()
            self._lines.append(f"{self._record(tensor, *_TENSOR_IDENTITY)}{base}{contents!r}")
        key = hashlib.sha256("\n".join(self._lines).encode()).hexdigest()[:32]
        return Fingerprint(key, tensors, tuple(x for x in self._nodes if isinstance(x, Axis)))

    def _record(self, record: Any, *left_out: str) -> str:
        kind: type = type(record)
        names = _field_names(kind, *left_out)
        return self._spell(tuple([getattr(record, name) for name in names]))

    def _spell(self, field: Any) -> str:
        if type(field) in _COMMON:
            return repr(field)
        if isinstance(field, Node):
            return self._nodes.get(field) or self._define(field)
        if isinstance(field, tuple):
            return f"({','.join([self._spell(item) for item in field])})"
        if isinstance(field, _PLAIN):
            return repr(field)
        if isinstance(field, Tensor):
            return self._tensors.setdefault(field, f"@{len(self._tensors)}")
        if isinstance(field, Stage):
            return self._spell(fingerprint(field))
        if isinstance(field, frozenset | Mapping):
            items = field.items() if isinstance(field, Mapping) else field
            return f"{{{','.join(sorted(map(self._spell, items)))}}}"
        return self._record(field)

    def _define(self, root: Node) -> str:
        for node in topological([root], self._nodes):
            if type(node) is Affine:  # terms with equal factors are in order of creation
                terms = sorted(zip(map(self._nodes.get, node.terms), node.coefficients))
                line = f"{terms}{node.offset}"
            else:
                line = type(node).__name__ + self._spell(node.fields[isinstance(node, _NAMED) :])
            self._nodes[node] = f"%{len(self._lines)}"
            self._lines.append(line)
        return self._nodes[root]
