"""What a model declares of its inputs and outputs."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TypeProto, ValueInfoProto

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.onnx.tensors import element_name, element_type
from tensorweld.frontends.stablehlo.syntax import OPEN
from tensorweld.ir.types import TensorType


class Port(NamedTuple):
    """An input or an output: a tensor, or sequences and optionals around one."""

    name: str
    wrappers: tuple[str, ...]
    """"seq" or "optional", outermost first. Any other is a kind of value that has no support."""
    element: int
    dims: tuple[int | str | None, ...] | None
    """An extent, its name, or None if it has neither. None for them all if the rank is open."""

    @staticmethod
    def of(info: ValueInfoProto) -> Port:
        type_: TypeProto = info.type
        wrappers = []
        while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
            wrappers.append("seq" if kind == "sequence_type" else "optional")
            type_ = getattr(type_, kind).elem_type
        if kind not in ("tensor_type", None):
            wrappers.append(str(kind).removesuffix("_type"))
        tensor = type_.tensor_type
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        shaped = tensor.HasField("shape")
        return Port(info.name, tuple(wrappers), tensor.elem_type, dims if shaped else None)

    @property
    def spelled(self) -> str:
        """As ONNX's documents write a type, such as `seq(tensor(float))`."""
        opened = "".join(f"{wrapper}(" for wrapper in self.wrappers)
        return f"{opened}tensor({element_name(self.element)}){')' * len(self.wrappers)}"

    @property
    def type(self) -> TensorType:
        """Its tensors' type. A dimension may be `OPEN`, and an open rank counts as one such."""
        if others := set(self.wrappers) - {"seq", "optional"}:
            raise UnsupportedError(f"a {others.pop()} is not supported")
        dims = (None,) if self.dims is None else self.dims
        shape = tuple(dim if isinstance(dim, int) else OPEN for dim in dims)
        return TensorType(shape, element_type(self.element))
