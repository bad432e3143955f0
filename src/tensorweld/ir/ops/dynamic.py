"""Ops on dynamic dimensions. Like those, they exist only during import."""

from __future__ import annotations

from tensorweld.ir.dims import Symbol
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, TensorType


class Extent(Value):
    """A size, as an i64."""

    of: int

    def infer(self) -> TensorType:
        return TensorType((), I64)


class BindSymbol(Value):
    """x. Within its region, the symbol stands for `count`."""

    x: Value
    count: Value
    symbol: Symbol

    def infer(self) -> TensorType:
        self.require(self.count.dtype.is_integer and not self.count.rank, "a size is one integer")
        return self.x.type
