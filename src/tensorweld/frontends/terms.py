"""What the host works out for a call before its code runs: sizes, guards and padded arguments.

They are data, so that the disk cache can replay them with no import of the program, and a saved
executable can do so with no Python.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.padding import padded
from tensorweld.ir.dims import MOST
from tensorweld.ir.types import Array

_DOUBLING_FROM = 4096
_VIEWED_FROM_BYTES = 1 << 18
"""A smaller result is copied, so that it does not keep its padding alive."""


class Term(NamedTuple):
    """A function of a call's arrays. Its arguments are terms or constants, and JSON can hold it."""

    function: str
    arguments: tuple[Any, ...]

    def __call__(self, arrays: Any) -> Any:
        function, arguments = self
        if function in _READERS:
            return _READERS[function](arrays, *arguments)
        return FUNCTIONS[function](*[x(arrays) if callable(x) else x for x in arguments])

    @property
    def reads_only_shapes(self) -> bool:
        if self.function not in FUNCTIONS:
            return self.function in ("extent", "agree")
        return all(
            isinstance(x, Term) and x.reads_only_shapes for x in self.arguments if callable(x)
        )

    def with_sizes(self, arrays: Any) -> Any:
        """For arrays of these shapes: its value, or a term with its sizes as constants."""
        if self.reads_only_shapes:
            return self(arrays)
        parts = (x.with_sizes(arrays) if isinstance(x, Term) else x for x in self.arguments)
        return Term(self.function, tuple(parts))


def term(function: str, *arguments: Any) -> Term:
    return Term(function, arguments)


def from_json(data: Any) -> Any:
    """Lists become terms and tuples again."""
    if not isinstance(data, list):
        return data
    if data and isinstance(data[0], str):
        return Term(data[0], from_json(data[1]))
    return tuple(map(from_json, data))


@functools.lru_cache(4096)
def _bucket(size: int, first: int, ratio: int, parts: int) -> tuple[int, int]:
    """Capacities grow by a ratio, with `parts` equal steps from one to the next."""
    low, high = 0, first
    while high < size:
        low, high = high, high * (ratio if high < _DOUBLING_FROM else 2)
    step = max((high - low) // parts, 1)
    high = low + -((low - size) // step) * step
    return high - step + 1, min(high, MOST)


def _agree(arrays: list[Array], *groups: Sequence[tuple[int, int]]) -> bool:
    return all(len({arrays[at].shape[axis] for at, axis in group}) == 1 for group in groups)


def _rows(starts: Array) -> Array:
    return np.repeat(np.arange(len(starts) - 1, dtype=starts.dtype), np.diff(starts))


def _extend(arrays: list[Array], *makers: Term) -> int:
    first = len(arrays)
    arrays += [make(arrays) for make in makers]
    return first


_READERS: dict[str, Callable[..., Any]] = {
    "array": operator.getitem,
    "extent": lambda arrays, at, axis: arrays[at].shape[axis],
    "element": lambda arrays, at, index: int(arrays[at].item(index)),
    "contents": lambda arrays, *at: b"".join([np.asarray(arrays[n]).tobytes() for n in at]),
    "agree": _agree,
    "extend": _extend,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    # Sizes. Each is also a guard on its exact value.
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    # Guards on a size.
    "at least": operator.ge,
    "equal": operator.eq,
    "unless general": lambda size: None if 1 < size <= MOST else size,
    "bucket": _bucket,
    # Arrays.
    "scalar": lambda size: np.array(size, np.int64),
    "padded": padded,
    "rows": _rows,
}


class Cut(NamedTuple):
    """How one result loses its padding."""

    result: int
    counts: Sequence[Term | None]
    extends_an_argument: bool
    """As a present does its past. It stays a view, which the next call reads where it is."""

    def apply(self, x: Array, arrays: list[Array]) -> Array:
        return self.take(x, self.window(arrays))

    def window(self, arrays: list[Array]) -> tuple[slice, ...]:
        return tuple([slice(count and count(arrays)) for count in self.counts])

    def take(self, x: Array, window: tuple[slice, ...]) -> Array:
        if not isinstance(x, np.ndarray):  # It is on a GPU.
            counts = (len(range(n)[part]) for n, part in zip(x.shape, window))
            return x.resized((*counts, *x.shape[len(window) :]))
        part = x[window]
        is_dense = part.flags.c_contiguous and part.nbytes >= _VIEWED_FROM_BYTES
        return part if is_dense or self.extends_an_argument else part.copy()
