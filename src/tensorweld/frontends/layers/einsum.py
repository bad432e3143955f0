"""Products of tensors whose axes have labels, as in Einstein's notation."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DType

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Operand(NamedTuple):
    value: Value
    labels: tuple[Hashable, ...]

    @property
    def extents(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.value.shape))

    def axes(self, labels: Sequence[Hashable]) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))

    def summed_to(self, kept: Collection[Hashable]) -> Operand:
        """Summed over every other label."""
        gone = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = ops.reduce(ops.Add, self.value, gone)
        return Operand(total, tuple(x for x in self.labels if x in kept))

    def squeezed_against(self, other: Operand) -> Operand:
        """Without the axes of extent 1 that broadcast against the other operand."""
        theirs = other.extents
        own = {x: n for x, n in self.extents.items() if n != 1 or theirs.get(x, 1) == 1}
        return Operand(ops.reshape(self.value, own.values()), tuple(own))

    def ordered(self, labels: Sequence[Hashable]) -> Value:
        return ops.transpose(self.value, self.axes(labels))


def contract(a: Operand, b: Operand, kept: Collection[Hashable], dtype: DType) -> Operand:
    """The product, summed over the labels that are not kept."""
    a, b = a.squeezed_against(b), b.squeezed_against(a)
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    dims = ops.DotDims(a.axes(summed), b.axes(summed), a.axes(batch), b.axes(batch))
    free = (label for label in a.labels + b.labels if label not in shared)
    return Operand(ops.Dot(a.value, b.value, dims, dtype), (*batch, *free))


def _labels(term: str, rank: int) -> tuple[Hashable, ...]:
    """Letters, and for the axes of an ellipsis numbers that count back from its end."""
    if found := _TERM.fullmatch(term):
        before, dots, after = found.groups()
        hidden = rank - len(before + after)
        if hidden >= 0 if dots else hidden == 0:
            return *before, *range(-hidden, 0), *after
    raise ValueError(term)


def _on_diagonals(x: Value, labels: tuple[Hashable, ...]) -> Operand:
    """One axis for each label: a repeated one takes the diagonal of its axes."""
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        same = tuple(axis for axis, other in enumerate(labels) if other == label)
        rest, extent = ops.other_axes(x.rank, same), int(x.shape[same[0]])
        if any(x.shape[axis] != extent for axis in same):
            raise ValueError(label)
        shape = (*(x.shape[axis] for axis in rest), extent ** len(same))
        step = sum(extent**power for power in range(len(same)))
        flat = ops.reshape(ops.transpose(x, rest + same), shape)
        x = ops.Slice(flat, (0,) * len(shape), shape, (1,) * len(rest) + (step,))
        labels = *(labels[axis] for axis in rest), label
    return Operand(x, labels)


def _parsed(equation: str, xs: Sequence[Value]) -> tuple[list[Operand], tuple[Hashable, ...]]:
    given, arrow, wanted = "".join(equation.split()).partition("->")
    subscripts = [_labels(term, x.rank) for term, x in zip(given.split(","), xs, strict=True)]
    counts = Counter(label for labels in subscripts for label in labels)
    if not arrow:
        once = (x for x, count in counts.items() if isinstance(x, str) and count == 1)
        wanted = "..." + "".join(sorted(once))
    hidden = sum(isinstance(label, int) for label in counts) if "..." in wanted else 0
    result = _labels(wanted, len(wanted.replace("...", "")) + hidden)
    extents = [pair for own, x in zip(subscripts, xs) for pair in zip(own, x.shape) if pair[1] != 1]
    agrees = all(n == dict(extents)[label] for label, n in extents)
    if len(counts.keys() & set(result)) < len(result) or not agrees:
        raise ValueError(equation)
    return list(map(_on_diagonals, xs, subscripts)), result


def einsum(equation: str, xs: Sequence[Value], dtype: DType) -> Value:
    """As `numpy.einsum`, from left to right, with all sums taken in this type."""
    try:
        (total, *rest), result = _parsed(equation, [ops.convert(x, dtype) for x in xs])
    except ValueError:
        raise ShapeError(f"{equation!r} does not fit {[x.type for x in xs]}") from None
    while rest:
        factor = rest.pop(0)
        total = contract(total, factor, {*result, *(x for f in rest for x in f.labels)}, dtype)
    return total.summed_to(result).ordered(result)
