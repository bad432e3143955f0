"""A parsed linalg module, from which graphs are made."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorweld.errors import ArgumentError, LimitError, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import DYNAMIC, is_static
from tensorweld.frontends.dynamic.context import ImportContext, import_dynamic
from tensorweld.frontends.linalg import (  # noqa: F401  (some only register their ops)
    extension_formats,
    hal,
    state,
    symbols,
    tensors,
)
from tensorweld.frontends.linalg.destinations import find_destinations
from tensorweld.frontends.linalg.formats import FORMATS
from tensorweld.frontends.linalg.importer import Importer, Item
from tensorweld.frontends.linalg.reader import read
from tensorweld.frontends.linalg.sizes import Sizes
from tensorweld.frontends.linalg.sparse import Sparse
from tensorweld.frontends.linalg.syntax import Function, Source
from tensorweld.frontends.protocol import (
    Binding,
    Guards,
    Imported,
    NeedsValues,
    Signature,
    SourceProgram,
)
from tensorweld.ir.dims import Undecidable, resolved
from tensorweld.ir.location import located
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, Array, Shape, TensorType
from tensorweld.ir.walk import substitute
from tensorweld.legalize.checks import as_checks, defer_checks

if TYPE_CHECKING:
    from tensorweld.frontends.linalg.csr import SparseShape


class LinalgProgram(SourceProgram):
    """One function of a module, with all that it calls."""

    module: Source

    def __init__(self, text: str, file: str, function: str | None = None) -> None:
        self._text = text
        self.module = read(text, file, FORMATS)
        self._main = symbols.entry_of(self.module, function)
        writes = state.writes(self.module, self.main.name)
        list(symbols.reached(self.module, (), self.module.initializers))
        if self.main.body is None:
            raise UnsupportedError(f"{self.main.location}: @{self.main.name} has no body")
        find = self.module.functions.get
        limits.check_inlined(
            self.main.name, lambda name: symbols.callees(find(name)), self.main.location
        )
        hal.strip_convention(self.module.functions, self.main.name, set())
        self._body = self.main.body
        params = self._body.params
        self.param_types = tuple(param.type.tensor for param in params)
        self.param_names = tuple(param.text.removeprefix("%") for param in params)
        self.sparse_params = tuple(at for at, param in enumerate(params) if param.type.is_sparse)
        self._has_sparse = any(name.type.is_sparse for name in params + self._body.results)
        self._exact_matrices: set[Shape] = set()
        self._by_columns = [at for at, param in enumerate(params) if param.type.format == "csc"]
        self._has_state = bool(writes)
        if self._has_state and self._has_sparse:
            problem = f"{writes[0].name} is not supported beside sparse tensors"
            raise UnsupportedError(f"{writes[0].location}: {problem}")
        self._state = self._first_values([op["global"] for op in writes if op.get("global")])
        """The globals that calls change."""
        self._static = self._import_now()

    def _importer(self, context: ImportContext, keeps_order: bool) -> Importer:
        importer = Importer(self.module, Sizes(context), keeps_order)
        for block in self.module.initializers:
            importer.run(block, ())
        return importer

    def _first_values(self, names: Sequence[str]) -> dict[str, Array]:
        if unknown := [name for name in names if name not in self.module.globals]:
            raise ParseError(f"{self.module.file}: there is no global @{unknown[0]}")
        if not names:
            return {}
        importer = self._importer(ImportContext(None, is_exact=True), False)
        values = Region((), tuple(state.current(importer, name) for name in names)).evaluate()
        return dict(zip(names, map(np.array, values)))

    def instance(self) -> LinalgProgram:
        program = copy.copy(self)
        program._state = dict(self._state)
        return program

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
        if self._has_sparse or self._has_state or not all(map(is_static, self.param_types)):
            return None
        try:
            return self._import(self.param_types, {}, False, None)
        except NeedsValues:
            return None

    @property
    def binds_by_type(self) -> bool:
        return not self._has_state

    def bind(self, arguments: Sequence[Any]) -> Binding:
        if self._has_state:
            binding = super().bind(arguments)
            arrays = [*binding.arrays, *self._state.values()]
            return binding._replace(arrays=arrays, matrices=dict(enumerate(arguments)))
        if not self.sparse_params:
            return super().bind(arguments)
        from tensorweld.frontends.linalg import csr

        self.check_count(len(arguments))
        return csr.bind(self, arguments, self._exact_matrices, self._by_columns)

    def import_graph(
        self, signature: Signature, numerics: Numerics, guards: Guards | None
    ) -> Imported:
        """Unless sums may be reordered, each starts from its `outs` and goes in order."""
        place = f"{self.main.location}: @{self.main.name}"
        if self._has_sparse and not guards:
            raise ArgumentError(f"{place} has sparse tensors")
        if self._has_state and not guards:
            raise ArgumentError(f"{place} writes to a global or an argument")
        sparse = {at: signature[at] for at in self.sparse_params}
        shapes = (x.shape if at in sparse else x for at, x in enumerate(signature))
        types = [self.type_for(at, shape) for at, shape in enumerate(shapes)]
        if self._static and numerics.reorders:
            return self._static
        try:
            return self._import(types, sparse, not numerics.reorders, guards)
        except NeedsValues as error:
            names = ", ".join(f"%{self.param_names[at]}" for at in error.positions)
            raise ArgumentError(f"{place}: its shapes depend on the values of {names}") from None

    def _import(
        self,
        types: Sequence[TensorType],
        sparse: Mapping[int, SparseShape],
        keeps_order: bool,
        guards: Guards | None,
    ) -> Imported:
        def build(context: ImportContext) -> Imported:
            importer = self._importer(context, keeps_order)
            kept = [self.module.globals[name]["type"].tensor for name in self._state]
            items = self._arguments(context, [*types, *kept], sparse)
            importer.globals |= zip(self._state, cast(list[Value], items[len(types) :]))
            outputs = importer.run(self._body, items[: len(types)])
            outputs += *map(importer.globals.get, self._state), *importer.overwritten.values()
            graph, convention = self._finish(context, items, outputs, importer.checks)
            if self._has_state:
                convention = state.StatefulConvention(
                    **vars(convention), state=self._state, overwritten=[*importer.overwritten]
                )
            return Imported(graph, convention)

        with located(self.main.location):
            try:
                return import_dynamic(guards, build)
            except RecursionError:
                raise LimitError(f"{self.main.location}: the program is nested too deep") from None
            except Undecidable as error:
                place = getattr(error, "__notes__", [self.main.location])[0]
        raise UnsupportedError(
            f"{place}: a size that a loop computes from its carries, or a structured op from its "
            "elements, is not supported"
        )

    def _arguments(
        self, context: ImportContext, types: Sequence[TensorType], sparse: Mapping[int, SparseShape]
    ) -> list[Item]:
        stored = [t.with_shape([DYNAMIC]) if at in sparse else t for at, t in enumerate(types)]
        names = [f"%{name}.shape[{{}}]" for name in self.param_names]
        if sparse:
            from tensorweld.frontends.linalg import csr
        exact = {hint.param for hint in find_destinations(self.main, self.module.functions)}
        types = [
            t.with_shape(t.shape[::-1]) if at in self._by_columns else t
            for at, t in enumerate(types)
        ]
        for at, (_, dtype, is_exact) in sparse.items():
            exact.update((at, len(stored) + 1) if is_exact else ())
            stored += csr.stored_types(types[at], dtype)
            names[at] = f"%{self.param_names[at]}.nnz"
            names += names[at], f"%{self.param_names[at]}.indptr.size", ""
        params = context.parameters(stored, lambda at, axis: names[at].format(axis), exact)
        items: list[Item] = list(params[: len(types)])
        for at, first in zip(sparse, range(len(types), len(params), 3)):
            parts = params[first : first + 3]
            pattern = csr.pattern_of(context, types[at].shape, parts, sparse[at].is_exact)
            items[at] = Sparse(pattern, params[at], at in self._by_columns)
        return items

    def _finish(
        self,
        context: ImportContext,
        arguments: Sequence[Item],
        outputs: Sequence[Item],
        checks: Sequence[Value],
    ) -> Imported:
        patterns = {at: x.pattern for at, x in enumerate(arguments) if isinstance(x, Sparse)}
        results = [x.values if isinstance(x, Sparse) else x for x in outputs]
        likes: dict[int, int | Shape] = {}
        for at, output in enumerate(outputs):
            if isinstance(output, Sparse):
                like = next((n for n, x in patterns.items() if x == output.pattern), None)
                likes[at] = output.pattern.shape if like is None else like
                results += output.parts[1:3] if like is None else ()
        destinations = tuple(
            hint
            for hint in find_destinations(self.main, self.module.functions)
            if likes.get(hint.result) == (hint.param if hint.param in patterns else None)
        )
        graph, convention = context.finish(
            [*results, *checks], name=self.main.name, destinations=destinations
        )
        graph = replace(graph, main=_with_checks(graph.main, len(checks)))
        if not self._has_sparse:
            return Imported(graph, convention)
        from tensorweld.frontends.linalg import csr

        read = context.environment.reader
        sparse_results = {
            at: like if isinstance(like, int) else [read(resolved(size)) for size in like]
            for at, like in likes.items()
        }
        formats = {
            at: (self._body.results[at].type, x.by_columns)
            for at, x in enumerate(outputs)
            if isinstance(x, Sparse)
        }
        return Imported(
            graph,
            csr.SparseConvention(
                **vars(convention), sparse_results=sparse_results, formats=formats
            ),
        )


def _with_checks(main: Region, count: int) -> Region:
    """Its last results are assertions. Only the order token keeps them live from here on."""
    if not count:
        return main
    results, status, failures = defer_checks([*main.results[-count:], *main.results[:-count]])
    params = parameters([*main.param_types, ORDER])
    results = *results[count:], as_checks(params[-1], status, failures)
    if not failures:
        return Region(main.params, results[:-1])
    return Region(params, substitute(results, dict(zip(main.params, params))))
