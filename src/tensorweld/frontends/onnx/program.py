"""A model whose ops are all known, from which graphs are made."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from onnx import printer

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.onnx import ops as _registered  # noqa: F401
from tensorweld.frontends.onnx.folding import Folder
from tensorweld.frontends.onnx.importer import Importer
from tensorweld.frontends.onnx.items import Bounded, leaves, map_leaves, with_leaves
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.signature import Port, with_shapes
from tensorweld.frontends.onnx.support import refusal, unsupported_nodes
from tensorweld.frontends.onnx.syntax import Body
from tensorweld.frontends.stablehlo.syntax import describe, is_static
from tensorweld.frontends.stages import Ask, Stages
from tensorweld.ir import ops
from tensorweld.ir.collector import collector_paused
from tensorweld.ir.location import Location, located
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I32, Array, Shape, TensorType
from tensorweld.ir.walk import topological


class NeedsValues(ArgumentError):
    """The values of some inputs decide a shape, so there is no graph without them."""


class Lowered(NamedTuple):
    graph: Graph
    """Its parameters and results are the tensors of the inputs and outputs, in order."""
    operands: tuple[int, ...]
    """As in a `Stage`: if questions were asked, some of their results are further parameters."""
    outputs: tuple[Any, ...]
    """The structure of the outputs, as `items.with_leaves` takes it."""


class Entry(NamedTuple):
    name: str
    location: Location


class Program:
    """Its parameters are the inputs that have no initializer."""

    format: Literal["onnx"] = "onnx"
    sparse_params: tuple[int, ...] = ()

    def __init__(self, model: Model) -> None:
        self.module = model
        self.main = self.entry = Entry("main", Location(name=model.file))
        graph = model.proto.graph
        self.ports = {info.name: Port.of(info) for info in graph.input}
        """Every input, and so also the initializers that a call may override."""
        self.inputs = [port for port in self.ports.values() if port.name not in model.initializers]
        self.outputs = [Port.of(info) for info in graph.output]
        with model.naming_errors():
            for port in self.inputs:
                limits.check_rank(len(port.dims or ()), f"input {port.name!r}")
            self._body = Body(graph)
            if self._body.free:
                raise ParseError(f"nothing defines {self._body.free[0]!r}")
            if problems := [*unsupported_nodes(model, self._body), *self._unsupported_inputs()]:
                raise refusal(problems)
        self._constants: dict[str, Value] = {}
        self._take(self.inputs)

    def __str__(self) -> str:
        """In ONNX's text form, without the large weights."""
        return printer.to_text(self.module.proto)

    def _take(self, inputs: list[Port]) -> None:
        self.inputs, self.ports = inputs, self.ports | {port.name: port for port in inputs}
        self.param_names = tuple(port.name for port in inputs)
        self.param_types = tuple(port.type for port in inputs)
        vars(self).pop("static", None)

    def narrowed(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None = None
    ) -> Program:
        """The model for these shapes, as `with_shapes` takes them, with these inputs constant."""
        constants = {name: ops.constant(array) for name, array in (values or {}).items()}
        with self.module.naming_errors():
            inputs = with_shapes(
                self.inputs, {**shapes, **{k: x.shape for k, x in constants.items()}}
            )
        program = copy.copy(self)
        program._constants = self._constants | constants
        program._take([port for port in inputs if port.name not in constants])
        return program

    @cached_property
    def static(self) -> Lowered | None:
        """The one graph that serves every call, if there is one."""
        if any(port.wrappers or not is_static(port.type) for port in self.inputs):
            return None
        try:
            return self.lower(dict(zip(self.param_names, self.param_types)))
        except NeedsValues:
            return None

    @property
    def is_static(self) -> bool:
        return self.static is not None

    def graph(self, argument_types: Sequence[TensorType] | None = None) -> Graph:
        """The model for inputs of these types, which only open dimensions make necessary."""
        types = self.param_types if argument_types is None else tuple(argument_types)
        with self.module.naming_errors():
            if len(types) != len(self.inputs):
                raise ArgumentError(f"the model takes {len(self.inputs)} inputs, not {len(types)}")
            for port, type_ in zip(self.inputs, types):
                if not is_static(type_):
                    problem = f"has the open shape {describe(type_)}, so its size must be given"
                    raise ArgumentError(f"input {port.name!r} {problem}")
                port.check(type_)
        static = self.static if types == self.param_types else None
        return (static or self.lower(dict(zip(self.param_names, types)))).graph

    @collector_paused()
    def lower(
        self, types: Mapping[str, Any], ask: Ask | None = None, is_staged: bool = True
    ) -> Lowered:
        """`types` has a `TensorType` for each input by name; for a sequence, a tuple of them."""
        self.module.weights.check_unchanged()
        structure = tuple(types.values())
        params = parameters(leaves(structure))
        names = [name for name, type_ in types.items() for _ in leaves(type_)]

        def oracle(value: Value, live: Sequence[Value]) -> Array:
            if ask:
                return ask(stages.question(value, [*live, *importer.live()]))
            read = (node for node in topological([value]) if isinstance(node, Parameter))
            listed = ", ".join(dict.fromkeys(repr(names[param.index]) for param in read))
            cause = f"the values of the input {listed}" if listed else "random numbers"
            raise NeedsValues(f"its shapes depend on {cause}")

        folder = Folder(params, oracle)
        importer, stages = Importer(self.module, self._body, folder), Stages(params, folder.sources)
        inputs = dict(zip(types, with_leaves(structure, params))) | self._constants
        with self.module.naming_errors():
            outputs = tuple(importer.run_main(inputs))
        results = tuple(map(_result, leaves(outputs)))
        main, operands = (stages if is_staged else Stages(params, folder.sources)).last(results)
        return Lowered(Graph(main), operands, map_leaves(outputs, lambda _: True))

    def _unsupported_inputs(self) -> Iterator[str]:
        for port in self.inputs:
            try:
                _ = port.type
            except UnsupportedError as error:
                readers = [str(node) for node in self._body.nodes if port.name in node.reads]
                read_by = f", which {readers[0]} reads" if readers else ""
                yield f"input {port.name!r}{read_by}: {error}"


def _result(item: Value | Bounded) -> Value:
    if isinstance(item, Value):
        return item
    with located(item.count.location):
        return ops.SetDimensionSize(item.padded, ops.convert(item.count, I32), item.axis)
