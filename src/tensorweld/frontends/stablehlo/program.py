"""A parsed StableHLO module, from which graphs are made."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from tensorweld.cached import cached_property
from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.entries import choose_entry, no_entry
from tensorweld.frontends.protocol import Guards, Imported, NeedsValues, TensorProgram
from tensorweld.frontends.stablehlo.importer import Importer, NeedsContext
from tensorweld.frontends.stablehlo.items import as_declared, leaves
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.stablehlo.ops import translate
from tensorweld.frontends.stablehlo.syntax import Function, HloBlock, Operation, tensors_of
from tensorweld.ir import dims, ops
from tensorweld.ir.location import Location, located
from tensorweld.ir.module import Destination, Graph
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, TensorType

if TYPE_CHECKING:
    from tensorweld.frontends.dynamic.context import ImportContext

_VALUE_NAME = re.compile(rb"%([A-Za-z_][\w.$-]*)")
_PLATFORM_INDEX = '[{jax.global_constant = "_platform_index"'
_WRITABLE = re.compile(r"[{ ]bufferization\.writable = true[,}]")


class StablehloProgram(TensorProgram):
    """One function of a module, with all that it calls. Tuples in its signature are flattened."""

    module: MlirModule
    keeps_subnormals = False

    def __init__(self, source: object, file: str, function: str | None = None) -> None:
        self.module = module = MlirModule(source, file)
        self.entry = _entry(module, function)
        """None if several functions could be it. Such a module can be optimized, but not run."""
        if self.entry:
            if self.entry.body is None:
                place = f"{self.entry.location}: @{self.entry.name}"
                raise UnsupportedError(f"{place} must have a body of one block")
            self._check_calls()
        self.written_names = _parameter_names(self.entry, source, file) if self.entry else []

    @property
    def main(self) -> Function:
        if self.entry is None:
            raise no_entry(self.module.functions, self.module.file)
        return self.entry

    @property
    def body(self) -> HloBlock:
        assert self.main.body
        return self.main.body

    def __str__(self) -> str:
        return str(self.module)

    @cached_property
    def param_types(self) -> tuple[TensorType, ...]:  # type: ignore[override]
        return tuple(tensors_of(self.body.param_types, self.main.location))

    @cached_property
    def param_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """As JAX or the text names them, and else `arg0` and so on."""
        names = self.written_names
        if len(names) == len(self.param_types) == len(set(names) - {""}):
            return tuple(names)
        return tuple(f"arg{index}" for index in range(len(self.param_types)))

    def portable_graph(self) -> Graph:
        """It does not assume one device: it keeps shardings and device ids."""
        from tensorweld.frontends.stablehlo.portable import import_function

        return Graph(import_function(self.module.functions_as_written, self.main.name))

    def _import(self, types: Sequence[TensorType], guards: Guards | None) -> Imported:
        with located(self.main.location):
            if all(map(is_static, self.param_types)):
                with contextlib.suppress(NeedsContext):
                    return self._build(types, None)
            from tensorweld.frontends.dynamic.context import import_dynamic

            try:
                return import_dynamic(guards, functools.partial(self._build, types))
            except NeedsValues as error:
                names = ", ".join(f"%{self.param_names[at]}" for at in error.positions)
                cause = f"the values of {names}" if names else "what it computes at run time"
                place = f"{self.main.location}: @{self.main.name}"
                error.args = (f"{place}: its shapes depend on {cause}",)
                raise

    def _build(self, types: Sequence[TensorType], context: ImportContext | None) -> Imported:
        *params, order = parameters((*types, ORDER))
        if context:
            params = [*context.parameters(types, self._axis_name, self._writable)]
            for at, param in enumerate(params):  # This gives each bounded size its bound.
                self.checked_type(at, param.type)
        importer = Importer(self.module.functions, translate, context, False, bool(context), order)
        importer.has_platform_index = self._has_platform_branches
        arguments = list[Value](params)
        if importer.has_platform_index and _takes_platform_index(self.main):
            arguments[0] = ops.constant(importer.context.known(params[0]))
        results = leaves(
            importer.run(self.body, as_declared(self.body.param_types, iter(arguments)))
        )
        destinations = self._destinations(params, results)
        tokens = [] if importer.order is order else [order]
        results += [importer.order] * len(tokens)
        name = self.main.name
        if context:
            return context.finish(results, *tokens, name=name, destinations=destinations)
        main = Region((*params, *tokens), tuple(results))
        return Imported(Graph(main, name, destinations=destinations))

    @cached_property
    def _has_platform_branches(self) -> bool:
        """Whether JAX exported it for several platforms, and it may differ among them."""
        functions = self.module.functions.values()
        return any(map(_takes_platform_index, functions)) and any(
            op.name == "stablehlo.case" for function in functions for op, _ in _walk(function)
        )

    def _axis_name(self, at: int, axis: int) -> str:
        return f"%{self.param_names[at]}.shape[{axis}]"

    @cached_property
    def _writable(self) -> list[int]:
        """The arguments that are marked `bufferization.writable = true`."""
        marks = (
            self.main.attributes["arg_attrs"].parts if "arg_attrs" in self.main.attributes else []
        )
        if len(marks) != len(self.param_types):
            return []
        return [at for at, mark in enumerate(marks) if _WRITABLE.search(mark)]

    def _destinations(
        self, params: Sequence[Value], results: Sequence[Value]
    ) -> tuple[Destination, ...]:
        """A writable argument may become any result of its type."""
        return tuple(
            Destination(result, at)
            for at in self._writable
            for result, x in enumerate(results)
            if x.dtype is params[at].dtype and dims.same(x.shape, params[at].shape)
        )

    def _check_calls(self) -> None:
        """Refuse recursion, and programs that inlining would take past a limit."""
        functions = self.module.functions
        calls = {name: set(_callees(function)) for name, function in functions.items()}
        reached, pending = {self.main.name}, [self.main.name]
        while pending:
            new = calls.get(pending.pop(), set()) - reached
            reached |= new
            pending += new
        try:
            ordered = list(TopologicalSorter({n: calls.get(n, ()) for n in reached}).static_order())
        except CycleError as error:
            cycle = " calls ".join(f"@{name}" for name in reversed(error.args[1]))
            start = functions[error.args[1][0]].location
            raise UnsupportedError(f"{start}: recursion is not supported: {cycle}") from None
        place = f"{self.main.location}: @{self.main.name}"
        limits.check_inlined(
            self.main.name, lambda name: (op.callee for op, _ in _walk(functions.get(name))), place
        )
        depths: dict[str | None, int] = {}
        for function in (functions[name] for name in ordered if name in functions):
            walked = [(op.callee, depth + bool(op.regions)) for op, depth in _walk(function)]
            depths[function.name] = max((d + depths.get(f, 0) for f, d in walked), default=0)
            limits.allow_nesting(depths[function.name], function.location)


def _takes_platform_index(function: Function) -> bool:
    marks = function.attributes.get("arg_attrs")
    return marks is not None and marks.text.startswith(_PLATFORM_INDEX)


def _parameter_names(function: Function, source: object, file: str) -> list[str]:
    """MLIR forgets the names in the text, but knows where they stand."""
    written = [place for place in function.param_locations if place.file == file]
    last = max((place.line for place in written), default=0)
    lines = source.split(b"\n", last)[:last] if last and isinstance(source, bytes) else []

    def name(place: Location) -> str:
        if place.name or place.file != file or not 0 < place.line <= len(lines):
            return place.name
        found = _VALUE_NAME.match(lines[place.line - 1], place.column - 1)
        return found[1].decode() if found else ""

    return list(map(name, function.param_locations))


def _walk(function: Function | None) -> Iterator[tuple[Operation, int]]:
    return function.body.walk() if function and function.body else iter(())


def _callees(function: Function) -> Iterator[str]:
    for op, _ in _walk(function):
        if op.callee:
            yield op.callee
        yield from op.get("called_computations", ())


def _entry(module: MlirModule, name: str | None) -> Function | None:
    if not module.functions and not any(map(is_module_text, module.declarations)):
        raise ParseError(f"{module.file}: the program has no function")
    return choose_entry(module.functions, name, module.file, _callees)


def is_module_text(declaration: str) -> bool:
    return declaration.startswith("module")
