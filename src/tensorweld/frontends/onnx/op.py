"""What an op's importer receives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Protocol

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from tensorweld.dataclass import dataclass
from tensorweld.errors import ParseError, ShapeError, UnsupportedError
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.onnx.items import Item, Map, Maps, Stack, Strings
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.schemas import attributes_of, schema_for
from tensorweld.frontends.onnx.strings import Vocabulary, decoded, strings_of
from tensorweld.frontends.onnx.syntax import Body, Node
from tensorweld.frontends.onnx.tensors import element_code, element_type
from tensorweld.ir import ops
from tensorweld.ir.dims import same
from tensorweld.ir.node import Value
from tensorweld.ir.types import Array, DType


class Walker(Protocol):
    """What an op needs of the importer that is walking the model."""

    model: Model
    context: ImportContext
    counters: list[Value]

    @property
    def vocabulary(self) -> Vocabulary: ...
    def place(self) -> str: ...
    def graph(self, op: Op, name: str) -> Body: ...
    def run_graph(self, op: Op, name: str, inputs: Sequence[Item]) -> list[Item]: ...
    def initializer(self, body: Body, name: str) -> Item: ...
    def weight_name(self, name: str) -> str: ...
    def outlined(self, x: ops.Splat, owner: Value) -> Value: ...
    def expand(self, op: Op) -> list[Item]: ...
    def apply(
        self, scope: Scope, op_type: str, inputs: Sequence[Item], attributes: Mapping[str, Any]
    ) -> Value: ...


@dataclass(eq=False)
class Scope:
    """The names of one graph or function, in one use of it."""

    importer: Walker
    body: Body
    opsets: Mapping[str, int]
    parent: Scope | None = None
    attributes: Mapping[str, AttributeProto] | None = None
    """In a function, those of the node that calls it."""
    caller: str = ""
    """In a standard op's function, the node whose name everything in it takes."""
    depth: int = 0
    items: dict[str, Item] = field(default_factory=dict)
    producers: dict[str, Op] = field(default_factory=dict)
    position: int = 0
    """That of the node being imported."""

    def _owner(self, name: str) -> Scope:
        scope: Scope | None = self
        while scope:
            if name in scope.items or name in scope.body.initializers:
                return scope
            scope = scope.parent
        raise ParseError(f"nothing defines {name!r}")

    def lookup(self, name: str) -> Item:
        if name in self.items:
            return self.items[name]
        owner = self._owner(name)
        if name not in owner.items:
            owner.items[name] = self.importer.initializer(owner.body, name)
        return owner.items[name]

    def producer(self, name: str) -> Op | None:
        return self._owner(name).producers.get(name) if name else None


class Op:
    """A node, with its inputs imported. Errors that its importer raises are given its name."""

    def __init__(self, node: Node, items: Sequence[Item], scope: Scope) -> None:
        self.node, self.items, self.scope = node, items, scope
        self.type = node.op_type
        self.opset = scope.opsets.get(node.domain, 1)
        """The version of the op's own domain."""
        self.schema = schema_for(node.domain, node.op_type, self.opset)
        self.attributes = _bound(node.attributes, scope.attributes)
        """Those that the node sets."""

    # Inputs and outputs

    @property
    def inputs(self) -> list[Value]:
        """All of them, for an op that has no optional one."""
        return [self.input(at) for at in range(len(self.items))]

    def input(self, at: int) -> Value:
        if (value := self.optional(at)) is None:
            raise self.invalid(f"input {at} is missing")
        return value

    def optional(self, at: int) -> Value | None:
        item = self.item(at)
        if isinstance(item, tuple | Stack):
            raise self.invalid(f"input {at} is a sequence, not a tensor")
        if isinstance(item, Strings | Map | Maps):
            kind = "strings" if isinstance(item, Strings) else "maps"
            raise self.unsupported(f"the op is not supported on {kind}")
        return item

    def item(self, at: int) -> Item:
        """An input that may be a sequence."""
        return self.items[at] if at < len(self.items) else None

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def wants(self, at: int) -> bool:
        """Whether the node names this output."""
        return at < self.output_count and bool(self.node.outputs[at])

    # Inputs whose values decide shapes

    @property
    def context(self) -> ImportContext:
        return self.scope.importer.context

    def known(self, value: Value) -> Array:
        """Its elements. Unless they are constant, this installs a guard on them."""
        return self.context.known(value)

    def array(self, at: int) -> Array:
        return self.known(self.input(at))

    def sizes(self, at: int, attribute: str = "") -> list[int] | None:
        """An optional input's elements, or those of the attribute that it is in older opsets.

        They may be dynamic.
        """
        value = self.optional(at)
        if value is None:
            found = self.get(attribute)
            return None if found is None else list(found) if isinstance(found, tuple) else [found]
        return self.context.sizes(value)

    def ints(self, at: int, attribute: str = "") -> list[int] | None:
        """As `sizes`, but exact."""
        sizes = self.sizes(at, attribute)
        return sizes and [*map(int, sizes)]

    def truncated(self, x: Value, count: Value, axis: int = 0) -> Value:
        """The first `count` elements of an axis, where the program computes that count."""
        return ops.slice_axis(x, axis, 0, self.context.size_from(count, x.shape[axis]))

    def constant(self, value: Value) -> Array | None:
        """Its elements, if they are the same in every call. It installs no guard."""
        return self.context.constant(value)

    def folded(self, value: Value) -> Value:
        """A constant, if it is the same in every call."""
        return value if (known := self.constant(value)) is None else ops.constant(known)

    def outlined(self, value: Value, owner: Value | None = None) -> Value:
        """As `folded`, but one number is kept in memory, unless the node's input is constant.

        Equal numbers of different owners stay apart, or that accident would set their layer apart.
        """
        x = self.folded(value)
        if isinstance(x, ops.Splat) and same([x.size], [1]) and self.context.sources(self.input(0)):
            return self.scope.importer.outlined(x, owner or x)
        return x

    def producer(self, at: int) -> Op | None:
        """The node whose output this input is, if it is no input or initializer of a graph."""
        return self.scope.producer(self.node.inputs[at]) if at < len(self.node.inputs) else None

    # Attributes

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or else its schema's default, or else this default.

        A list is a tuple, text is a `str`, and a tensor is an array.
        """
        attribute = self.attributes.get(name)
        if attribute is None and self.schema and name:
            described = attributes_of(self.schema).get(name)
            attribute = described.default_value if described else None
        return self._decoded(attribute) if attribute is not None and attribute.type else default

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise ParseError(f"the attribute {name!r} is missing")
        return value

    def dtype(self, name: str, default: DType | None = None) -> DType:
        """An attribute that names an element type."""
        return default if default and not self.get(name) else element_type(self[name])

    def axis(self, axis: int, rank: int) -> int:
        """The axis, counted from the front."""
        if not -rank <= axis < rank:
            raise self.invalid(f"a tensor of rank {rank} has no axis {axis}")
        return axis % rank

    def _decoded(self, attribute: AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, bytes):
                return decoded(value)
            if getattr(value, "data_type", None) == TensorProto.STRING:
                return strings_of(value)
            is_tensor = hasattr(value, "dims")
            return self.scope.importer.model.weights.read(value).array() if is_tensor else value

        value = helper.get_attribute_value(attribute)
        if attribute.floats or attribute.ints:
            return tuple(value)
        return tuple(map(plain, value)) if isinstance(value, list) else plain(value)

    def elements(self, data: Any) -> Value | Strings:
        """An attribute's numbers or strings, as a constant."""
        if (array := np.asarray(data)).dtype.kind not in "OU":
            return ops.constant(array)
        return Strings(ops.constant(self.scope.importer.vocabulary.encode(data, {})))

    # Other ops

    def apply(self, op_type: str, *inputs: Item, **attributes: Any) -> Value:
        """The first output of a standard op, as the newest opset defines it."""
        given = {k: element_code(v) if isinstance(v, DType) else v for k, v in attributes.items()}
        return self.scope.importer.apply(self.scope, op_type, inputs, given)

    def expand(self) -> list[Item]:
        """The outputs of the function that ONNX defines this op by."""
        return self.scope.importer.expand(self)

    # Run-time checks

    def checked(self, x: Value, holds: Value, shown: Value, problem: str) -> Value:
        """x, but a call fails unless all of `holds` is true. `shown` completes the message."""
        if (known := self.constant(holds)) is not None and known.all():
            return x
        return ops.Check(x, holds, shown, f"{self.scope.importer.place()}: {problem}")

    def within(self, x: Value, low: int, high: int, role: str) -> Value:
        """These integers, each of which a call must keep from `low` to `high`."""
        self.require(x.dtype.is_integer, f"{role} must be an integer, not {x.dtype}")
        least, most = x.dtype.limits
        holds = (x >= max(low, least)) & (x <= min(high, most))
        return self.checked(x, holds, x, f"{role} must be from {low} to {high}, but is")

    # Refusals

    def unsupported(self, problem: str) -> UnsupportedError:
        """For a valid node that cannot be compiled."""
        return UnsupportedError(problem)

    def invalid(self, problem: str) -> ShapeError:
        return ShapeError(problem)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.invalid(problem)


def _bound(
    own: Mapping[str, AttributeProto], callers: Mapping[str, AttributeProto] | None
) -> Mapping[str, AttributeProto]:
    """In a function, an attribute may stand for one of the calling node's."""
    if callers is None:
        return own
    found = {k: callers.get(a.ref_attr_name) if a.ref_attr_name else a for k, a in own.items()}
    return {name: attribute for name, attribute in found.items() if attribute is not None}
