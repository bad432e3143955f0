"""What a stage or a kernel computes, as a key that is the same in every process.

Two with one key differ only in which tensors they touch and in the names of their axes, so what
is worked out for one holds for the other: their `tensors` and their `axes` pair up by position.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from tensorweld.ir.hashing import Hasher
from tensorweld.ir.index import Affine, Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node, Parameter
from tensorweld.ir.scalars import Tensor, Variable
from tensorweld.ir.steps import Kernel

_TENSOR_IDENTITY = "name", "contents", "base", "initializers"
_SYMBOLS = Axis, Variable, Parameter


class Fingerprint(NamedTuple):
    key: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Axis, ...]


_KNOWN: weakref.WeakKeyDictionary[Stage | Kernel, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(subject: Stage | Kernel) -> Fingerprint:
    """Every field counts but locations, and the contents of constants that are never folded."""
    if (found := _KNOWN.get(subject)) is None:
        found = _KNOWN[subject] = _KernelHasher().fingerprint(subject)
    return found


class _KernelHasher(Hasher):
    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[Tensor, str] = {}

    def fingerprint(self, subject: Stage | Kernel) -> Fingerprint:
        texts = [self.record(subject)]
        tensors = tuple(self._tensors)
        for tensor in tensors:
            base = tensor.base and self._tensors.get(tensor.base, "another")
            contents = None if tensor.folded is None else tensor.folded.tobytes()
            texts.append(f"{self.record(tensor, *_TENSOR_IDENTITY)}{base}{contents!r}")
        axes = tuple(x for x in self.numbers if isinstance(x, Axis))
        return Fingerprint(self.digest(*texts), tensors, axes)

    def serialize_object(self, field: Any) -> str:
        if isinstance(field, Tensor):
            return self._tensors.setdefault(field, f"@{len(self._tensors)}")
        if isinstance(field, Stage):
            return self.serialize(fingerprint(field))
        return super().serialize_object(field)

    def serialize_node(self, node: Node) -> str:
        if type(node) is Affine:  # terms with equal factors are in order of creation
            return (
                f"{sorted(zip(map(self.numbers.get, node.terms), node.coefficients))}{node.offset}"
            )
        # The first field of a symbol only tells it apart, which its number does here.
        return self.serialize(node.fields[isinstance(node, _SYMBOLS) :])
