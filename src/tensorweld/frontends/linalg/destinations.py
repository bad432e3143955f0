"""Follows each result back through the `outs` that it was written into, to an argument.

Those are hints, so they are read from the text and never become part of the graph: fusion cannot
see them, and no rewrite can lose them. A chain that ends at a temporary needs no hint, since a
dying temporary is reused anyway, and neither does a loop's carry, which is its yield's destination.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorweld.frontends.linalg.syntax import Function, LinalgBlock, Operation, SsaValue
from tensorweld.ir.module import Destination

_INTO_SECOND = ("tensor.insert", "tensor.insert_slice", "linalg.pack", "linalg.unpack")
_VIEWS = ("tensor.cast", "tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape")


class _Origin(NamedTuple):
    param: int
    is_required: bool = False


def find_destinations(main: Function, functions: Mapping[str, Function]) -> tuple[Destination, ...]:
    """For a program without recursion."""
    ends = _Tracer(functions).function(main)
    return tuple(
        Destination(result, *place)
        for result, place in enumerate(ends)
        if place and place.param in main.writable
    )


class _Tracer:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        self._origins: dict[SsaValue, _Origin | None] = {}
        self._ends: dict[Function, list[_Origin | None]] = {}

    def function(self, function: Function) -> list[_Origin | None]:
        if function not in self._ends and function.body:
            self._ends[function] = []
            own = [_Origin(at) for at in range(len(function.body.params))]
            self._ends[function] = self._block(function.body, own)
        return self._ends.get(function, [])

    def _block(
        self, block: LinalgBlock, given: Sequence[_Origin | None] = ()
    ) -> list[_Origin | None]:
        self._origins.update(zip(block.params, given))
        for op in block.ops:
            if op.results:
                operands = [self._origins.get(name) for name in op.operands]
                self._origins.update(zip(op.results, self._results(op, operands)))
        return [self._origins.get(name) for name in block.results]

    def _results(self, op: Operation, xs: Sequence[_Origin | None]) -> Sequence[_Origin | None]:
        if op.name == "bufferization.materialize_in_destination":
            return [xs[1] and xs[1]._replace(is_required=True)]
        if op.name in _INTO_SECOND:
            return xs[1:2]
        if op.name in (*_VIEWS, "tensor.extract_slice", "sparse_tensor.load"):
            return xs[:1]
        if op.name.startswith("linalg.") or op.name in ("scf.for", "scf.forall", "scf.while"):
            return xs[-len(op.results) :]
        if op.name in ("scf.if", "scf.execute_region"):
            return [next(filter(None, arms), None) for arms in zip(*map(self._block, op.regions))]
        if op.name == "func.call" and (callee := self._functions.get(op["callee"])):
            return [end and _through(end, xs[end.param]) for end in self.function(callee)]
        return ()


def _through(inner: _Origin, outer: _Origin | None) -> _Origin | None:
    return outer and outer._replace(is_required=inner.is_required or outer.is_required)
