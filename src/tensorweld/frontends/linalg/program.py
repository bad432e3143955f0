"""A parsed linalg module, from which graphs are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError, LimitError, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.entries import choose_entry, no_entry
from tensorweld.frontends.linalg import control, tensors  # noqa: F401  (they register their ops)
from tensorweld.frontends.linalg.destinations import find_destinations
from tensorweld.frontends.linalg.formats import FORMATS
from tensorweld.frontends.linalg.importer import Importer, Item
from tensorweld.frontends.linalg.reader import read
from tensorweld.frontends.linalg.sizes import NeedsArgumentValues, ShapeEvaluator
from tensorweld.frontends.linalg.sparse import Pattern, Sparse
from tensorweld.frontends.linalg.syntax import Function, Source
from tensorweld.frontends.protocol import Binding, Guards, Imported, Signature, SourceProgram
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, Array, TensorType
from tensorweld.ir.walk import substitute
from tensorweld.legalize.checks import as_checks, defer_checks


class LinalgProgram(SourceProgram):
    """One function of a module, with all that it calls."""

    module: Source

    def __init__(self, text: str, file: str, function: str | None = None) -> None:
        self._text = text
        self.module = read(text, file, FORMATS)
        self._main = _entry(self.module, function)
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
        self._static = self._import_now()

    def __str__(self) -> str:
        return self._text

    @property
    def main(self) -> Function:
        return self._main

    @property
    def is_static(self) -> bool:
        return self._static is not None

    def _import_now(self) -> Imported | None:
        """This verifies the program, if nothing in it waits for the arguments."""
        if self._has_sparse or not all(map(is_static, self.param_types)):
            return None
        try:
            return self._import(self.param_types, {}, {}, False)
        except NeedsArgumentValues:
            return None

    def bind(self, arguments: Sequence[Any]) -> Binding:
        if not self.sparse_params:
            return super().bind(arguments)
        from tensorweld.frontends.linalg import csr

        self.check_count(len(arguments))
        return csr.bind(self, arguments)

    def import_graph(
        self, signature: Signature, numerics: Numerics, guards: Guards | None
    ) -> Imported:
        """Unless sums may be reordered, each starts from its `outs` and goes in order."""
        place = f"{self.main.location}: @{self.main.name}"
        if self._has_sparse and not guards:
            raise ArgumentError(f"{place} has sparse tensors")
        if guards and not self.sparse_params:
            signature = guards.test(lambda arrays: tuple([x.shape for x in arrays]))
        entries = {at: signature[at].columns for at in self.sparse_params}
        shapes = (x.shape if at in entries else x for at, x in enumerate(signature))
        types = [self.type_for(at, shape) for at, shape in enumerate(shapes)]
        if self._static and numerics.reorders:
            return self._static
        values: dict[int, Array] = {}
        while True:
            try:
                return self._import(types, entries, values, not numerics.reorders)
            except NeedsArgumentValues as error:
                positions = sorted(error.positions)
            if not guards:
                names = ", ".join(f"%{self.param_names[at]}" for at in positions)
                raise ArgumentError(f"{place}: its shapes depend on the values of {names}")
            for at in positions:
                data = guards.test(lambda arrays, at=at: arrays[at].tobytes())  # type: ignore[misc]
                values[at] = np.frombuffer(data, types[at].dtype.numpy).reshape(types[at].shape)

    def _import(
        self,
        types: Sequence[TensorType],
        entries: Mapping[int, TensorType],
        values: Mapping[int, Array],
        keeps_order: bool,
    ) -> Imported:
        """`entries` has the type of each sparse argument's columns. The arguments in `values`
        become constants; `NeedsArgumentValues` names any others that must."""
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
            for at, array in values.items():
                items[at] = ops.constant(array)
            dense = [param for at, param in enumerate(params[: len(types)]) if at not in entries]
            importer = Importer(self.module.functions, ShapeEvaluator(dense), keeps_order)
            try:
                outputs = importer.run(self._body, items)
            except RecursionError:
                raise LimitError(f"{self.main.location}: the program is nested too deep") from None
        results: list[Value] = [x.values if isinstance(x, Sparse) else x for x in outputs]
        sparse_results = {}
        for at, output in enumerate(outputs):
            if isinstance(output, Sparse):
                like = next((n for n, x in patterns.items() if x == output.pattern), None)
                sparse_results[at] = output.shape, like
                results += output.parts[1:3] if like is None else ()
        destinations = tuple(
            hint
            for hint in find_destinations(self.main, self.module.functions)
            if (found := sparse_results.get(hint.result)) is None or found[1] == hint.param
            if (found is None) == (hint.param not in entries)
        )
        main = _with_checks(Region(params, tuple(results)), importer.checks)
        graph = Graph(main, self.main.name, destinations=destinations)
        if not self._has_sparse:
            return Imported(graph)
        from tensorweld.frontends.linalg import csr

        return csr.SparseImported(graph, sparse_results=sparse_results)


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
