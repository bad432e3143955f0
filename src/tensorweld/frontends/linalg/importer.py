"""Walks a function's ops, and keeps the graph value of each of its names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorweld.cached import cached_property
from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import admits
from tensorweld.frontends.linalg.sizes import Sizes
from tensorweld.frontends.linalg.sparse import Sparse
from tensorweld.frontends.linalg.syntax import (
    NEXT_OPERAND,
    LinalgBlock,
    Operation,
    Source,
    SsaValue,
    shape_error,
)
from tensorweld.ir import ops
from tensorweld.ir.dims import Undecidable
from tensorweld.ir.location import located
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64

T = TypeVar("T")
Item: TypeAlias = Value | Sparse
Handler = Callable[..., Item | Sequence[Item]]
"""Takes the importer, the op and its operands."""

HANDLERS: dict[str, Handler] = {}
_TAKE_SPARSE: set[str] = set()


def handles(*names: str, sparse: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        _TAKE_SPARSE.update(names if sparse else ())
        return handler

    return register


def mixed_values(numbers: Sequence[int], operands: Iterator[Value]) -> list[Value]:
    try:
        return [next(operands) if n == NEXT_OPERAND else ops.scalar(n, I64) for n in numbers]
    except StopIteration:
        raise ValueError("it has too few operands for its dynamic entries") from None


def all_of(checks: Sequence[Value]) -> Value:
    return functools.reduce(ops.And, checks) if checks else ops.scalar(True, BOOL)


class Importer:
    def __init__(self, source: Source, sizes: Sizes, keeps_order: bool) -> None:
        self.source, self.functions, self.sizes = source, source.functions, sizes
        self.keeps_order = keeps_order
        """Whether float sums must take their terms in the program's order."""
        self.items: dict[SsaValue, Item] = {}
        self.loops: Sequence[Value] = ()
        """What `linalg.index` gives."""
        self.globals: dict[str, Value] = {}
        """Those that may differ from their first values."""
        self.overwritten: dict[int, Value] = {}
        """The new contents of arguments, by position."""
        self.calls: list[str] = []
        self.checks: list[Value] = []
        """The run-time checks of the region so far. Each is true, unless it fails the call."""
        self._op_count = 0

    @cached_property
    def has_assertions(self) -> bool:
        bodies = (function.body for function in self.functions.values() if function.body)
        return any(op.name == "cf.assert" for body in bodies for op in body.walk())

    def in_region(self, run: Callable[..., T], *arguments: Any) -> tuple[T, list[Value]]:
        """For code that runs in a region of its own: what it gives, and its checks."""
        outer, self.checks = self.checks, []
        try:
            return run(*arguments), self.checks
        finally:
            self.checks = outer

    def run(self, block: LinalgBlock, arguments: Sequence[Item]) -> list[Any]:
        if len(arguments) != len(block.params):
            raise ValueError(
                f"its block must take {len(arguments)} values, not {len(block.params)}"
            )
        self._bind(block.params, arguments)
        for op in block.ops:
            self._op_count += 1
            limits.check_op_count(self._op_count, op.location)
            with located(op.location):
                try:
                    self._bind(op.results, self._results(op))
                except Undecidable as error:
                    error.add_note(str(op.location))
                    raise
                except (ValueError, TypeError, LookupError, AttributeError, StopIteration) as error:
                    problem = error if type(error) is ValueError else "it is malformed"
                    raise ParseError(f"{op.location}: {op.name}: {problem}") from error
        return [self.items[name] for name in block.results]

    def captures(self, *blocks: LinalgBlock) -> list[Value]:
        """The graph values from outside that these blocks use."""
        items = (self.items[name] for block in blocks for name in block.free)
        values = (x for item in items for x in (item.parts if isinstance(item, Sparse) else [item]))
        return [*values, *self.loops, *self.globals.values()]

    def _results(self, op: Operation) -> Sequence[Item]:
        if op.name not in HANDLERS:
            raise ValueError("it cannot stand here")
        if op.name not in _TAKE_SPARSE and any(x.type.is_sparse for x in op.operands + op.results):
            raise UnsupportedError(f"{op.location}: {op.name} on a sparse tensor is not supported")
        found = HANDLERS[op.name](self, op, *[self.items[name] for name in op.operands])
        results = [found] if isinstance(found, Value | Sparse) else found
        if len(results) != len(op.results):
            raise ValueError(f"it gives {len(results)} results, not {len(op.results)}")
        return [self.sizes.folded(x) if isinstance(x, Value) else x for x in results]

    def _bind(self, names: Sequence[SsaValue], items: Sequence[Item]) -> None:
        for name, item in zip(names, items):
            declared = name.type
            if not admits(declared.tensor, item.type) or declared.is_sparse != isinstance(
                item, Sparse
            ):
                raise shape_error(
                    f"{name.text or 'a value'} is declared {declared}, but is {item.type}"
                )
            self.items[name] = item
