"""What a stage or a kernel computes, as a key that is the same in every process.

Two with one key differ only in which tensors they touch and in the names of their axes, so what
is worked out for one holds for the other: their `tensors` and their `axes` pair up by position.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from tensorweld.ir.hashing import Hasher, field_names
from tensorweld.ir.index import Affine, Axis
from tensorweld.ir.kernel import Reduction, Stage, Write
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Load, Tensor, Variable
from tensorweld.ir.steps import Kernel
from tensorweld.ir.walk import topological

H = TypeVar("H", bound=Hashable)
T = TypeVar("T")
_REMEMBERED = 2048
_PLAIN = frozenset([int, bool, str, bytes, type(None)])


class Fingerprint(NamedTuple):
    key: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Axis, ...]


def fingerprint(subject: Stage | Kernel) -> Fingerprint:
    """Every field counts but locations, and the contents of constants that are never folded."""
    own = vars(subject)
    if (found := own.get("_fingerprint")) is None:
        found = own["_fingerprint"] = _Numbering().fingerprint(subject)
    return found


def inherit_fingerprint(new: Kernel, old: Kernel, rename: Callable[[Tensor], Tensor]) -> None:
    """For a kernel that is the old one on other tensors, which saves walking it."""
    key, tensors, axes = fingerprint(old)
    renamed = tuple(map(rename, tensors))
    is_alike = all(x is y or x.folded is y.folded is None for x, y in zip(tensors, renamed))
    if is_alike and len(set(renamed)) == len(renamed):
        vars(new)["_fingerprint"] = Fingerprint(key, renamed, axes)


def by_fingerprint(analysis: Callable[[Stage, H], T]) -> Callable[[Stage, H], T]:
    """Memoizes a function of a stage's structure, whose result has no axis or tensor in it."""
    known: dict[tuple[str, H], T] = {}

    @functools.wraps(analysis)
    def memoized(stage: Stage, other: H) -> T:
        if (found := known.get(key := (fingerprint(stage).key, other))) is None:
            if len(known) >= _REMEMBERED:
                known.clear()
            found = known[key] = analysis(stage, other)
        return found

    return memoized


@functools.lru_cache(_REMEMBERED)
def _digest(form: tuple[Any, ...]) -> str:
    hasher = Hasher()
    return hasher.digest(hasher.serialize(form))


class _Numbering:
    """Gives a nested tuple with numbers for nodes and tensors, which is much cheaper than text."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, int] = {}
        self._numbers: dict[Node, int] = {}
        self._lines: list[tuple[Any, ...]] = []

    def fingerprint(self, subject: Stage | Kernel) -> Fingerprint:
        tensors = self._tensors
        if isinstance(subject, Stage):
            for write in subject.writes:
                tensors.setdefault(write.tensor, len(tensors))
            self._define(subject.all_axes)
            self._define(subject.nodes)
        record = self._record(subject)
        described = [
            (x.shape, x.dtype, x.base and tensors.get(x.base, -1), _contents(x)) for x in tensors
        ]
        axes = [x for x in self._numbers if isinstance(x, Axis)]
        key = _digest((record, tuple(self._lines), tuple(described)))
        return Fingerprint(key, tuple(tensors), tuple(axes))

    def _record(self, record: Any) -> tuple[Any, ...]:
        kind: type = type(record)
        return self._form(tuple([getattr(record, name) for name in field_names(kind)]))  # type: ignore[no-any-return]

    def _form(self, field: Any) -> Any:
        if isinstance(field, tuple):
            return tuple([x if type(x) in _PLAIN else self._form(x) for x in field])
        if isinstance(field, Node):
            if field not in self._numbers:
                self._define(topological([field], self._numbers))
            return self._numbers[field]
        if isinstance(field, Tensor):
            return self._tensors.setdefault(field, len(self._tensors))
        if isinstance(field, Write | Reduction):
            return self._record(field)
        if isinstance(field, Stage):
            return self._form(fingerprint(field))
        if isinstance(field, frozenset | dict):
            return tuple(sorted(map(self._form, field.items() if type(field) is dict else field)))
        return field

    def _define(self, nodes: Iterable[Any]) -> None:
        """Operands come first."""
        numbers, lines, tensors = self._numbers, self._lines, self._tensors
        for node in nodes:
            if node in numbers:
                continue
            kind, line = type(node), node.fields
            if kind is Affine:  # terms with equal factors are in order of creation
                line = node.offset, *sorted(zip(map(numbers.get, node.terms), node.coefficients))
            elif kind is Load:
                line = tensors.setdefault(node.tensor, len(tensors)), numbers[node.offset]
            elif kind is Variable or isinstance(node, Axis):  # its number stands for its name
                line = self._form(line[1:])
            elif line == node.operands:
                line = tuple(map(numbers.get, line))
            else:
                line = self._form(line)
            numbers[node] = len(lines)
            lines.append((kind.__name__, line))


def _contents(tensor: Tensor) -> bytes | None:
    return None if tensor.folded is None else tensor.folded.tobytes()
