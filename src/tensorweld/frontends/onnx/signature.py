"""What a model declares of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.arguments import as_array
from tensorweld.frontends.declared import DYNAMIC, admits, describe
from tensorweld.frontends.onnx.items import Map, Stack, Strings, map_leaves
from tensorweld.frontends.onnx.tensors import element_name, element_type
from tensorweld.ir.types import I32, Array, Shape, TensorType


class Port(NamedTuple):
    """An input or an output: a tensor, or sequences and optionals around one."""

    name: str
    wrappers: tuple[str, ...]
    """"seq", "optional" or "map", outermost first. Any other kind of value has no support."""
    element: int
    dims: tuple[int | str | None, ...] | None
    """For each axis an extent, a symbolic name or None. None for an unranked tensor."""
    key: int = 0
    """The element type of a map's keys."""

    @staticmethod
    def of(info: ValueInfoProto) -> Port:
        type_: TypeProto = info.type
        wrappers = []
        while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
            wrappers.append("seq" if kind == "sequence_type" else "optional")
            type_ = getattr(type_, kind).elem_type
        key = type_.map_type.key_type
        if kind not in ("tensor_type", None):
            wrappers.append(str(kind).removesuffix("_type"))
        tensor = (type_.map_type.value_type if key else type_).tensor_type
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        shaped = tensor.HasField("shape")
        return Port(info.name, tuple(wrappers), tensor.elem_type, dims if shaped else None, key)

    @property
    def type_name(self) -> str:
        """As ONNX's documents write a type, such as `seq(tensor(float))`."""
        opened = "".join(f"{wrapper}(" for wrapper in self.wrappers)
        opened += f"{element_name(self.key)}," if self.key else ""
        return f"{opened}tensor({element_name(self.element)}){')' * len(self.wrappers)}"

    @property
    def type(self) -> TensorType:
        """Its tensors' type. A dimension may be `DYNAMIC`, and an unranked tensor has one such."""
        is_plain = set(self.wrappers) <= {"seq", "optional"} and not self.has_strings
        if not is_plain and self.wrappers not in ((), ("map",)):
            raise UnsupportedError(f"the type {self.type_name} is not supported")
        dims = (None,) if self.dims is None else self.dims
        shape = tuple(dim if isinstance(dim, int) else DYNAMIC for dim in dims)
        return TensorType(
            shape, I32 if self.element == TensorProto.STRING else element_type(self.element)
        )

    @property
    def has_strings(self) -> bool:
        return TensorProto.STRING in (self.element, self.key)

    def as_map(self, given: Any, encode: Callable[[Any], Array]) -> Map:
        if not isinstance(given, Mapping):
            problem = f"is {self.type_name}: pass a dict, not {type(given).__name__}"
            raise ArgumentError(f"input {self.name!r} {problem}")
        keys, values = (
            Strings(encode([*x]))
            if code == TensorProto.STRING
            else Port(self.name, (), code, (None,)).as_arrays([*x])
            for code, x in ((self.key, given.keys()), (self.element, given.values()))
        )
        return Map(keys, values)

    def dim_name(self, axis: int) -> str:
        name = self.dims and not self.wrappers and self.dims[axis]
        return name if isinstance(name, str) else f"{self.name}.shape[{axis}]"

    def masked(self, types: Any) -> Any:
        """The types of a sequence or an optional, with the dimensions that may be dynamic so."""
        if isinstance(types, Map):
            return map_leaves(types, lambda type_: type_.with_shape([DYNAMIC]))
        type_ = types.rows if isinstance(types, Stack) else types
        if not isinstance(type_, TensorType):
            return types
        declared = (None,) * (type_ is not types) + (self.dims or ())
        if len(declared) != len(type_.shape):
            declared = (None,) * len(type_.shape)
        type_ = type_.with_shape(n if n == d else DYNAMIC for n, d in zip(type_.shape, declared))
        return Stack(type_) if isinstance(types, Stack) else type_

    def check(self, type_: TensorType) -> None:
        declared = self.type.with_shape(type_.shape) if self.dims is None else self.type
        if self.wrappers or not admits(declared, type_):
            wanted = self.type_name if self.wrappers else describe(declared)
            if self.has_strings:
                wanted = f"strings of the shape {list(self.dims or ())}"
                raise ArgumentError(
                    f"input {self.name!r} must be {wanted}, not {list(type_.shape)}"
                )
            raise ArgumentError(f"input {self.name!r} must be {wanted}, not {type_}")

    def as_arrays(self, given: Any, depth: int = 0) -> Any:
        """An argument as an array, or as a stack or tuples of them, or None."""
        name = f"input {self.name!r}"
        if depth == len(self.wrappers):
            if self.dims is not None:
                return as_array(given, self.type, name)
            rank = getattr(given, "ndim", None)
            rank = np.array(given, object).ndim if rank is None else rank
            return as_array(given, self.type.with_shape([DYNAMIC] * rank), name)
        if self.wrappers[depth] == "optional":
            return None if given is None else self.as_arrays(given, depth + 1)
        if not isinstance(given, list | tuple):
            raise ArgumentError(
                f"{name} is {self.type_name}: pass a list, not {type(given).__name__}"
            )
        # The shape that a sequence declares binds none of its elements in ONNX Runtime.
        parts = tuple(self._replace(dims=None).as_arrays(part, depth + 1) for part in given)
        is_uniform = depth + 1 == len(self.wrappers) and len({x.shape for x in parts}) == 1
        return Stack(np.stack(parts)) if is_uniform else parts


def with_shapes(ports: Sequence[Port], shapes: Mapping[str, Shape]) -> list[Port]:
    """`shapes` are those of inputs, or the extents of named dimensions, each as a shape of one.

    The shape of one input also fixes its named dimensions in the others.
    """
    inputs = {port.name: port for port in ports}
    named = dict.fromkeys(dim for port in ports for dim in port.dims or () if isinstance(dim, str))
    implied: dict[object, int] = {}
    stated: dict[object, int] = {}
    for name, shape in shapes.items():
        if name in inputs:
            inputs[name].check(inputs[name].type.with_shape(shape))
            implied |= {dim: n for dim, n in zip(inputs[name].dims or (), shape) if dim in named}
        elif name in named and len(shape) == 1:
            stated[name] = shape[0]
        elif name in named:
            raise ArgumentError(f"the dimension {name!r} takes one extent, not {list(shape)}")
        else:
            listed = ", ".join([*inputs, *named]) or "none"
            raise ArgumentError(f"there is no input or dimension {name!r}; the model has {listed}")
    extents = implied | stated
    return [
        port._replace(
            dims=shapes.get(port.name, port.dims and tuple(extents.get(d, d) for d in port.dims))
        )
        for port in ports
    ]
