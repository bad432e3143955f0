"""A parsed linalg module, from which graphs are made."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from tensorweld.errors import ArgumentError, LimitError, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.entries import choose_entry, no_entry
from tensorweld.frontends.linalg import control, tensors  # noqa: F401  (they register their ops)
from tensorweld.frontends.linalg.destinations import find_destinations
from tensorweld.frontends.linalg.formats import FORMATS
from tensorweld.frontends.linalg.importer import Importer, Item
from tensorweld.frontends.linalg.reader import read
from tensorweld.frontends.linalg.sizes import SizedByArguments, Sizes
from tensorweld.frontends.linalg.sparse import Pattern, Sparse
from tensorweld.frontends.linalg.syntax import Function, Source
from tensorweld.frontends.stablehlo.program import check_arguments
from tensorweld.frontends.stablehlo.syntax import is_static
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, Array, Shape, TensorType
from tensorweld.ir.walk import substitute
from tensorweld.legalize.checks import as_checks, defer_checks


class SparseResult(NamedTuple):
    shape: Shape
    like: int | None
    """The argument whose pattern it has. Without one, its rows and columns are extra results."""


class Lowered(NamedTuple):
    """A sparse tensor's values stand in its place. Its rows, columns and row starts come last."""

    graph: Graph
    sparse_results: Mapping[int, SparseResult]


class Program:
    """One function of a module, with all that it calls."""

    format: Literal["linalg"] = "linalg"

    def __init__(self, text: str, file: str, function: str | None = None) -> None:
        self._text = text
        self.module = read(text, file, FORMATS)
        self.entry = self.main = _entry(self.module, function)
        if self.main.body is None:
            raise UnsupportedError(f"{self.main.location}: @{self.main.name} has no body")
        find = self.module.functions.get
        limits.check_inlined(self.main.name, lambda name: _callees(find(name)), self.main.location)
        self._body = self.main.body
        params = self._body.params
        self.param_types = tuple(param.type.tensor for param in params)
        self.param_names = tuple(param.text.removeprefix("%") for param in params)
        self.sparse_params = tuple(at for at, param in enumerate(params) if param.type.is_sparse)
        self._has_sparse = any(name.type.is_sparse for name in params + self._body.results)
        self._keeps_order = False
        self._static_graph = self._import_now()

    def __str__(self) -> str:
        return self._text

    @property
    def is_static(self) -> bool:
        return self._static_graph is not None

    def under(self, numerics: Numerics) -> Program:
        """Unless sums may be reordered, each starts from its `outs` and goes in order."""
        if numerics.reorders:
            return self
        ordered = copy.copy(self)
        ordered._keeps_order = True
        ordered._static_graph = ordered._import_now()
        return ordered

    def _import_now(self) -> Graph | None:
        """This verifies the program, if nothing in it waits for the arguments."""
        if self._has_sparse or not all(map(is_static, self.param_types)):
            return None
        try:
            return self.lower(self.param_types).graph
        except SizedByArguments:
            return None

    def graph(self, argument_types: Sequence[TensorType] | None = None) -> Graph:
        """For a program whose shapes follow from those of its arguments, which are all dense."""
        types = self.param_types if argument_types is None else tuple(argument_types)
        place = f"{self.main.location}: @{self.main.name}"
        check_arguments(place, self.param_types, types)
        if self._static_graph:
            return self._static_graph
        if self._has_sparse:
            raise UnsupportedError(
                f"{place} has sparse tensors, so it can only be compiled and run"
            )
        try:
            return self.lower(types).graph
        except SizedByArguments as error:
            names = ", ".join(f"%{self.param_names[at]}" for at in sorted(error.positions))
            raise ArgumentError(f"{place}: its shapes depend on the values of {names}") from None

    def lower(
        self,
        types: Sequence[TensorType],
        coordinates: Sequence[TensorType] = (),
        values: Mapping[int, Array] | None = None,
    ) -> Lowered:
        """`coordinates` has the type of each sparse argument's columns. The arguments in `values`
        become constants; `SizedByArguments` names any others that must."""
        entries = dict(zip(self.sparse_params, coordinates, strict=True))
        stored = [
            t.with_shape(entries[at].shape) if at in entries else t for at, t in enumerate(types)
        ]
        with located(self.main.location):
            for at, type_ in entries.items():
                stored += type_, type_, type_.with_shape([types[at].shape[0] + 1])
            params = parameters(stored)
            items: list[Item] = list(params[: len(types)])
            extra = iter(params[len(types) :])
            patterns = {
                at: Pattern(next(extra), next(extra), types[at].shape, starts=next(extra))
                for at in entries
            }
            for at, pattern in patterns.items():
                items[at] = Sparse(pattern, params[at])
            for at, array in (values or {}).items():
                items[at] = ops.constant(array.copy())
            dense = [param for at, param in enumerate(params[: len(types)]) if at not in entries]
            importer = Importer(self.module.functions, Sizes(dense), self._keeps_order)
            try:
                outputs = importer.run(self._body, items)
            except RecursionError:
                raise LimitError(f"{self.main.location}: the program is nested too deep") from None
        results: list[Value] = [x.values if isinstance(x, Sparse) else x for x in outputs]
        sparse_results = {}
        for at, output in enumerate(outputs):
            if isinstance(output, Sparse):
                like = next((n for n, x in patterns.items() if x == output.pattern), None)
                sparse_results[at] = SparseResult(output.shape, like)
                results += output.parts[1:3] if like is None else ()
        destinations = tuple(
            hint
            for hint in find_destinations(self.main, self.module.functions)
            if (found := sparse_results.get(hint.result)) is None or found.like == hint.param
            if (found is None) == (hint.param not in entries)
        )
        main = _with_checks(Region(params, tuple(results)), importer.checks)
        graph = Graph(main, self.main.name, destinations=destinations)
        return Lowered(graph, sparse_results)


def _with_checks(main: Region, checks: Sequence[Value]) -> Region:
    """An assertion has no result, so it is the order token that keeps it live."""
    if not checks:
        return main
    results, status, failures = defer_checks([*checks, *main.results])
    params = parameters([*main.param_types, ORDER])
    results = *results[len(checks) :], as_checks(params[-1], status, failures)
    if not failures:
        return Region(main.params, results[:-1])
    return Region(params, substitute(results, dict(zip(main.params, params))))


def _callees(function: Function | None) -> list[str | None]:
    """One entry for each op."""
    return [op.get("callee") for op in function.body.walk()] if function and function.body else []


def _entry(source: Source, name: str | None) -> Function:
    if not source.functions:
        raise ParseError(f"{source.file}: the program has no function")
    if entry := choose_entry(source.functions, name, source.file, _callees):
        return entry
    raise no_entry(source.functions, source.file)
