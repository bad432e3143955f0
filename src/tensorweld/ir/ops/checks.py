"""The run-time check."""

from __future__ import annotations

from tensorweld.errors import ArgumentError
from tensorweld.ir.node import Value
from tensorweld.ir.types import Array, TensorType


class Check(Value):
    """x, if every element of `holds` is true. Otherwise the call fails.

    The error is the message, and then the element of `shown` at the first place that is false.
    No rewrite sees a check: `legalize.checks` first turns them all into a status result.
    """

    x: Value
    holds: Value
    shown: Value
    message: str

    def infer(self) -> TensorType:
        self.require(self.holds.dtype.is_bool, "the condition is not boolean")
        self.require(self.shown.shape == self.holds.shape, "it needs a value for each condition")
        self.require(not self.shown.dtype.is_complex, "it cannot show a complex number")
        return self.x.type

    def evaluate(self, x: Array, holds: Array, shown: Array) -> Array:
        if not holds.all():
            raise ArgumentError(f"{self.message} {shown[~holds][0]!s}")
        return x
