"""From a graph's results to the sequences, strings and maps that a model returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorweld.dataclass import dataclass
from tensorweld.frontends.onnx.items import Maps, Stack, Strings, leaves, with_leaves
from tensorweld.frontends.onnx.strings import Vocabulary
from tensorweld.frontends.protocol import Binding, Convention
from tensorweld.ir.types import Array


@dataclass(frozen=True, eq=False)
class Nested(Convention):
    """Some output is no tensor of numbers."""

    outputs: tuple[Any, ...] = ()
    """The structure of each, with True for a tensor."""
    vocabulary: Vocabulary | None = None

    def results(self, arrays: tuple[Array, ...], binding: Binding) -> tuple[Any, ...]:
        rest = iter(Convention.results(self, arrays, binding))
        return tuple([self._built(output, rest, binding) for output in self.outputs])

    def _built(self, output: Any, rest: Iterator[Array], binding: Binding) -> Any:
        if output is True:
            return next(rest)
        if type(output) is Maps:
            return [dict(zip(output.keys, row)) for row in next(rest).tolist()]
        if type(output) is Strings:
            assert self.vocabulary
            return self.vocabulary.decode(next(rest), binding.strings)
        if type(output) is Stack:
            return _rows(with_leaves(output, [next(rest) for _ in leaves(output)]))
        return None if output is None else [self._built(part, rest, binding) for part in output]


def _rows(stack: Stack) -> list[Array]:
    lengths = [None] * len(stack.rows) if stack.lengths is None else stack.lengths
    corners = ((*[slice(None)] * stack.axis, slice(n)) if n is not None else () for n in lengths)
    return [*stack.head, *(stack.rows[(at, *x, ...)] for at, x in enumerate(corners))]
