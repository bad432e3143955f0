"""A model whose ops are all known, from which graphs are made."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import printer

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.arguments import as_constant, checked_position
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.dynamic.context import ImportContext, import_dynamic
from tensorweld.frontends.onnx import ops as _registered  # noqa: F401
from tensorweld.frontends.onnx.importer import Importer
from tensorweld.frontends.onnx.items import Strings, leaves, map_leaves, with_leaves
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.results import Nested
from tensorweld.frontends.onnx.signature import Port, with_shapes
from tensorweld.frontends.onnx.support import unsupported_error, unsupported_nodes
from tensorweld.frontends.onnx.syntax import Body
from tensorweld.frontends.protocol import (
    Binding,
    Guards,
    Imported,
    NeedsValues,
    TensorProgram,
)
from tensorweld.ir import ops
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array, Shape, TensorType, dtype_of


class OnnxProgram(TensorProgram):
    """Its parameters are the inputs that have no initializer."""

    module: Model
    is_mlir = False
    _is_as_read = True

    def __init__(self, model: Model) -> None:
        self.module = model
        graph = model.proto.graph
        self.ports = {info.name: Port.of(info) for info in graph.input}
        """Every input, and so also the initializers that a call may override."""
        self.inputs = [port for port in self.ports.values() if port.name not in model.initializers]
        self.outputs = [Port.of(info) for info in graph.output]
        self.result_names = [port.name for port in self.outputs]
        with model.naming_errors():
            for port in self.inputs:
                limits.check_rank(len(port.dims or ()), f"input {port.name!r}")
            self._body = Body(graph)
            if self._body.free:
                raise ParseError(f"nothing defines {self._body.free[0]!r}")
            if problems := [*unsupported_nodes(model, self._body), *self._unsupported_inputs()]:
                raise unsupported_error(problems)
        self._constants: dict[str, Value] = {}
        self._take(self.inputs)

    def __str__(self) -> str:
        """In ONNX's text form, without the large weights."""
        return printer.to_text(self.module.proto)

    @property
    def digest(self) -> str | None:
        return self.module.digest if self._is_as_read else None

    @property
    def binds_by_type(self) -> bool:
        return not self.module.weights.stamps  # Each call checks that mapped files are unchanged.

    def weight(self, name: str) -> Array:
        return self.module.weight(name).data

    def describe_model(self) -> dict[str, Any]:
        def described(ports: Iterable[Port]) -> list[Any]:
            return [[port.name, port.type_name, list(port.dims or ())] for port in ports]

        model, graph = self.module.proto, self.module.proto.graph
        return {
            "inputs": described(self.inputs),
            "outputs": described(self.outputs),
            "overridable": described(x for x in self.ports.values() if x not in self.inputs),
            "metadata": {
                "producer_name": model.producer_name,
                "graph_name": graph.name,
                "domain": model.domain,
                "description": model.doc_string,
                "graph_description": graph.doc_string,
                "version": model.model_version,
                "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
            },
        }

    def special_kind(self, at: int) -> str | None:
        port = self.inputs[at]
        return (
            port.type_name
            if port.wrappers or port.has_strings
            else "unranked"
            if port.dims is None
            else None
        )

    def dim_name(self, at: int, axis: int) -> str:
        return self.inputs[at].dim_name(axis)

    def _take(self, inputs: list[Port]) -> None:
        self.inputs, self.ports = inputs, self.ports | {port.name: port for port in inputs}
        self.param_names = tuple(port.name for port in inputs)
        self.param_types = tuple(port.type for port in inputs)
        self.takes_sequences = any(port.wrappers for port in inputs)
        self._takes_strings = any(port.has_strings for port in inputs)
        for derived in "_static", "_dtypes", "_dynamic_params":
            vars(self).pop(derived, None)

    def with_inputs(self, inputs: Iterable[Port]) -> OnnxProgram:
        program = copy.copy(self)
        program._take(list(inputs))
        program._is_as_read = False
        return program

    def specialized(
        self, shapes: Mapping[str, Shape], values: Mapping[int, ArrayLike]
    ) -> tuple[OnnxProgram, Mapping[int, ArrayLike]]:
        constants = {}
        for position, value in values.items():
            port = self.inputs[checked_position(position, len(self.inputs))]
            type_ = port.type.with_shape(np.shape(value)) if port.dims is None else port.type
            constants[port.name] = ops.constant(as_constant(value, type_, position))
        with self.module.naming_errors():
            fixed = {**shapes, **{name: x.shape for name, x in constants.items()}}
            inputs = with_shapes(self.inputs, fixed)
        program = self.with_inputs(port for port in inputs if port.name not in constants)
        program._constants = self._constants | constants
        return program, {}

    def types_with(self, shapes: Mapping[str, Shape]) -> tuple[TensorType, ...]:
        return self.specialized(shapes, {})[0].param_types

    def graph(
        self, types: Sequence[TensorType] | None = None, numerics: Numerics = Numerics.DEFAULT
    ) -> Graph:
        for port in *self.inputs, *self.outputs:
            if port.has_strings and "map" not in port.wrappers[1:]:
                raise UnsupportedError(
                    f"{self.module.file}: {port.name!r} has strings, and so no StableHLO form"
                )
        return super().graph(types, numerics)

    def describe_param(self, at: int) -> str:
        return f"input {self.param_names[at]!r}"

    def bind(self, arguments: Sequence[Any]) -> Binding:
        self.module.weights.check_unchanged()
        if not self.takes_sequences and not self._takes_strings:
            return super().bind(arguments)
        self.check_count(len(arguments))
        others: dict[str, int] = {}

        def arrays_of(port: Port, x: Any) -> Any:
            def encode(strings: Any) -> Array:
                return self.module.vocabulary.encode(strings, others, f"input {port.name!r}")

            if port.key:
                return port.as_map(x, encode)
            if not port.has_strings:
                return port.as_arrays(x)
            port.check(port.type.with_shape((codes := encode(x)).shape))
            return codes

        given = tuple(map(arrays_of, self.inputs, arguments))
        types = map_leaves(given, lambda x: TensorType(x.shape, dtype_of(x.dtype)))
        signature = (
            port.masked(x) if port.wrappers else self.masked_shape(at, x.shape)
            for at, (port, x) in enumerate(zip(self.inputs, types))
        )
        return Binding(tuple(signature), leaves(given), strings=others)

    def as_array(self, at: int, argument: Any) -> Array:
        array: Array = self.inputs[at].as_arrays(argument)
        return array

    def masked_shape(self, at: int, shape: Shape) -> Shape:
        return (
            (DYNAMIC,) * len(shape)
            if self.inputs[at].dims is None
            else super().masked_shape(at, shape)
        )

    def checked_type(self, at: int, type_: TensorType) -> TensorType:
        self.inputs[at].check(type_)
        return type_

    def type_for(self, at: int, shape: Any) -> Any:
        """A sequence's part of the signature has its types already."""
        return shape if self.inputs[at].wrappers else super().type_for(at, shape)

    @gc_paused()
    def _import(self, types: tuple[Any, ...], guards: Guards | None) -> Imported:
        """`types` has a `TensorType` for each input; for a sequence, a tuple of them."""
        self.module.weights.check_unchanged()
        ports = [port for port, type_ in zip(self.inputs, types) for _ in leaves(type_)]

        def build(context: ImportContext) -> Imported:
            params = context.parameters(leaves(types), lambda at, axis: ports[at].dim_name(axis))
            importer = Importer(self.module, self._body, context)
            context.live = importer.live
            inputs = {
                port.name: Strings(x) if port.has_strings and not port.wrappers else x
                for port, x in zip(self.inputs, with_leaves(types, params))
            }
            outputs = tuple(importer.run_main(inputs | self._constants))
            imported = context.finish(leaves(outputs))
            if all(isinstance(output, Value) for output in outputs):
                return imported
            nesting = map_leaves(outputs, lambda _: True)
            words = self.module.vocabulary if Strings in map(type, outputs) else None
            nested = Nested(**vars(imported.convention), outputs=nesting, vocabulary=words)
            return Imported(imported.graph, nested)

        with self.module.naming_errors():
            try:
                return import_dynamic(guards, build)
            except NeedsValues as error:
                listed = ", ".join(dict.fromkeys(repr(ports[at].name) for at in error.positions))
                cause = f"the values of the input {listed}" if listed else "random numbers"
                error.args = (f"its shapes depend on {cause}",)
                raise

    def _unsupported_inputs(self) -> Iterator[str]:
        for port in self.inputs:
            try:
                _ = port.type
            except UnsupportedError as error:
                readers = [str(node) for node in self._body.nodes if port.name in node.reads]
                read_by = f", which {readers[0]} reads" if readers else ""
                yield f"input {port.name!r}{read_by}: {error}"
