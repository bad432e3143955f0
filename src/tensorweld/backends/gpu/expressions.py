"""Prints scalar expressions as C. Each node is computed once in the scope that first needs it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorweld import maths
from tensorweld.backends.gpu.dialects import syntax_of
from tensorweld.backends.gpu.primitives import c_type, literal, primitive
from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.index import Affine, Clip, FloorDiv, Index, IndexCast, Mod, Within
from tensorweld.ir.location import current_location
from tensorweld.ir.node import Node, Result
from tensorweld.ir.region import Region
from tensorweld.ir.types import F64, I32, I64, U64, DType, dtype_of
from tensorweld.ir.walk import on_demand
from tensorweld.runtime.gpu.abi import DeviceProperties


class Source:
    """The text of a program: its tables, slow paths and kernels."""

    def __init__(self, device: DeviceProperties) -> None:
        self.device, self.syntax = device, syntax_of(device)
        self._names: dict[tuple[str, str], str] = {}
        self.kernels: dict[str, tuple[str, list[str], list[str]]] = {}
        """For each, what comes before its name, its parameters and its lines."""

    def text(self, launched: Container[str]) -> str:
        """It leaves out the other kernels, such as those that run only in a predicated form."""
        parts = (
            f"{before} {name}{after}\n"
            for (before, after), name in self._names.items()
            if name in launched or name not in self.kernels
        )
        return "\n".join([self.syntax.prelude, *parts])

    def define(self, stem: str, before: str, after: str) -> str:
        """The name of a definition with this text around its name."""
        return self._names.setdefault((before, after), f"{stem}_{len(self._names)}")

    def define_kernel(self, stem: str, before: str, params: list[str], lines: list[str]) -> str:
        name = self.define(stem, before, "\n".join([f"({', '.join(params)}) {{", *lines, "}"]))
        self.kernels[name] = before, params, lines
        return name

    def predicated(self, kernel: str) -> str:
        """A variant that does nothing unless its new first argument points to its new last one."""
        before, params, lines = self.kernels[kernel]
        params = [f"const {self.syntax.in_global}i32 *state", *params, "int wanted"]
        lines = ["  if (*state != wanted) return;", *lines]
        return self.define_kernel(kernel.rpartition("_")[0], before, params, lines)

    def definition(self, name: str) -> str:
        return next(f"{x} {name}{y}" for (x, y), own in self._names.items() if own == name)

    def type_name(self, dtype: DType) -> str:
        if dtype is F64 and not self.device.has_f64:
            raise UnsupportedError(
                f"{current_location.get()}: this needs f64, which {self.device.name} does not have"
            )
        return c_type(dtype)


def index_type(low: int, high: int) -> str:
    return "i32" if I32.limits[0] <= low and high <= I32.limits[1] else "i64"


def _integer(number: int) -> str:
    return str(number) if number >= 0 else f"({number})"


class Expressions:
    """The body of a function."""

    def __init__(self, source: Source) -> None:
        self.source, self.syntax = source, source.syntax
        self.lines: list[str] = []
        self._known: dict[Any, Any] = {}
        self._defined: list[list[Any]] = [[]]
        """For each open scope, what it added to `_known`."""
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._defined) + text)

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._defined.append([])
        yield
        for node in self._defined.pop():
            del self._known[node]
        self.line("}")

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def bind(self, node: Node, text: Any) -> None:
        self._known[node] = text
        self._defined[-1].append(node)

    def declare(self, type_name: str, text: str) -> str:
        self.line(f"{type_name} {(name := self.fresh())} = {text};")
        return name

    def value(self, root: Node) -> Any:
        """A name or a literal."""
        for node, needs in on_demand(root, self._known, self._needs):
            self.bind(node, self._emit(node, needs))
        return self._known[root]

    def _needs(self, node: Node) -> Sequence[Node]:
        if isinstance(node, Index) and node.is_constant:
            return ()
        is_native = isinstance(node, ops.WordDot) and self.syntax.has_byte_dot
        if isinstance(node, ops.Elementwise) and not is_native:
            expansion = maths.expand(node, converts_halves=True)
            return node.operands if expansion is node else (expansion,)
        return node.operands

    def _emit(self, node: Node, needs: Sequence[Node]) -> Any:
        xs = [self._known[need] for need in needs]
        match node:
            case ops.Splat():
                self.source.type_name(node.dtype)
                return literal(self.syntax, node.bits, node.dtype)
            case Index():
                return _integer(node.lo) if node.is_constant else self._index(node, xs)
            case Within(x, low, high):
                tests = [f"{xs[0]} >= {_integer(low)}"] * (low > x.lo)
                tests += [f"{xs[0]} <= {_integer(high)}"] * (high < x.hi)
                return self.declare("bool", " && ".join(tests))
            case Result():
                return xs[0][node.index]
            case ops.While():
                return self._scalar_loop(node, xs)
        assert isinstance(node, ops.Elementwise), f"{node} is not defined here"
        if needs is not node.operands:
            return xs[0]
        if not isinstance(node, ops.Convert | ops.Compare):
            xs = [f"((i64){x})" if isinstance(n, Index) else x for n, x in zip(needs, xs)]
        if isinstance(node, ops.SlowPath):
            text = f"{xs[0]} ? {self._slow_function(node.slow)}({', '.join(xs[2:])}) : {xs[1]}"
        elif isinstance(node, ops.Lookup):
            text = f"{self._table(node.table)}[{_clipped(xs[0], 0, node.table.array.size - 1)}]"
        else:
            text = primitive(self.syntax, node, xs)
        return self.declare(self.source.type_name(node.dtype), text)

    def _index(self, node: Index, xs: Sequence[str]) -> str:
        """Arithmetic is in 32 bits wherever the ranges allow."""
        kind = index_type(node.lo, node.hi)
        match node:
            case Affine(terms, factors, offset):
                reach = abs(offset) + sum(abs(c) * max(-t.lo, t.hi) for t, c in zip(terms, factors))
                cast = "" if index_type(0, reach) == "i32" else "(i64)"
                products = [
                    cast + x + f" * {_integer(factor)}" * (factor != 1)
                    for x, factor in zip(xs, factors)
                ]
                text = " + ".join(products + [_integer(offset)] * bool(offset))
            case FloorDiv(x, divisor) | Mod(x, divisor):
                unsigned = "u" + index_type(0, max(x.hi, divisor))[1:]
                text = f"({unsigned}){xs[0]} {'%' if isinstance(node, Mod) else '/'} {divisor}u"
            case Clip(x, low, high):
                text = _clipped(xs[0], low if low > x.lo else None, high if high < x.hi else None)
            case _:
                assert isinstance(node, IndexCast), f"{node} is not defined here"
                text = _clipped(xs[0], None, I64.limits[1] if node.x.dtype is U64 else None)
        return self.declare(kind, text)

    def _table(self, table: ops.Literal) -> str:
        """Its entries must be literals, which a NaN, an infinity or a subnormal is not."""
        dtype = dtype_of(table.array.dtype)
        entries = ", ".join(literal(self.syntax, x.tobytes(), dtype) for x in table.array)
        before = f"{self.syntax.table} {self.source.type_name(dtype)}"
        return self.source.define("table", before, f"[] = {{{entries}}};")

    def _slow_function(self, region: Region) -> str:
        inner, type_name = Expressions(self.source), self.source.type_name
        names = [inner.fresh() for _ in region.params]
        inner.line(f"return {inner._region(region, names)[0]};")
        params = ", ".join(f"{type_name(p.dtype)} {name}" for p, name in zip(region.params, names))
        before = f"{self.syntax.slow_function} {type_name(region.results[0].dtype)}"
        return self.source.define("slow", before, "\n".join([f"({params}) {{", *inner.lines, "}"]))

    def _region(self, region: Region, arguments: Iterable[str]) -> list[str]:
        """Regions share their parameters, so nothing that is known outside holds inside."""
        outside, self._known = self._known, dict(zip(region.params, arguments))
        self._defined[-1], defined = [], self._defined[-1]
        results = [self.value(result) for result in region.results]
        self._known, self._defined[-1] = outside, defined
        return results

    def _scalar_loop(self, loop: ops.While, xs: Sequence[str]) -> list[str]:
        kinds = [self.source.type_name(init.dtype) for init in loop.inits]
        cells = list(map(self.declare, kinds, xs))
        with self.scope("for (;;)"):
            given = [*map(self.declare, kinds, cells), *xs[len(cells) :]]
            self.line(f"if (!{self._region(loop.cond, given)[0]}) break;")
            for cell, following in zip(cells, self._region(loop.body, given)):
                self.line(f"{cell} = {following};")
        return cells


def _clipped(x: str, low: int | None, high: int | None) -> str:
    tests = [
        (test, _integer(bound)) for test, bound in (("<", low), (">", high)) if bound is not None
    ]
    return "".join(f"{x} {test} {bound} ? {bound} : " for test, bound in tests) + x
