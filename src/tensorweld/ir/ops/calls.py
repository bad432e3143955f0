"""Ops whose work is done by code outside the program.

One with an effect has an `ORDER` token as its last operand and as its last result.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.external import ForeignFunction, HostFunction
from tensorweld.ir.node import MultiOp, Value
from tensorweld.ir.types import Array, TensorType, reinterpret


class AfterAll(Value):
    """A token that is ready once its operands are."""

    tokens: tuple[Value, ...]
    type: TensorType

    def infer(self) -> TensorType:
        self.require(self.type.is_token, "it returns a token")
        return self.type

    def evaluate(self, *tokens: Array) -> Array:
        return np.zeros(self.shape, bool)


class CustomCall(MultiOp):
    """StableHLO's `custom_call`."""

    target: str
    xs: tuple[Value, ...]
    result_types: tuple[TensorType, ...]
    config: tuple[tuple[str, int | float | str], ...] = ()
    """The scalar entries of the backend configuration, as Python values."""
    attributes: tuple[tuple[str, str], ...] = ()
    """Every attribute but the target, as MLIR text, so that the call prints as it came."""

    def infer(self) -> Iterable[TensorType]:
        return self.result_types

    @property
    def is_column_major(self) -> bool:
        """With another layout, jaxlib's LAPACK calls would see other matrices than the operands."""
        for key in ("operand_layouts", "result_layouts"):
            found = re.findall(r"<\[([\d, ]+)\]>", dict(self.attributes).get(key, ""))
            layouts = [list(map(int, axes.split(","))) for axes in found]
            rank = max(map(len, layouts), default=0)
            wanted = [rank - 2, rank - 1, *reversed(range(rank - 2))]
            if rank < 2 or any(layout != wanted for layout in layouts if len(layout) == rank):
                return False
        return True

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        raise UnsupportedError(
            f"{self.location}: custom call {self.target!r} has no implementation"
        )


class HostCall(MultiOp):
    """A call into Python. The function may see the same bytes as another type (complex)."""

    function: HostFunction
    xs: tuple[Value, ...]
    result_types: tuple[TensorType, ...]

    def infer(self) -> Iterable[TensorType]:
        return self.result_types

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        copies = (np.array(x) for x in xs)  # the function may keep them or write to them
        results = self.function.call(*map(reinterpret, copies, self.function.operand_types))
        return list(map(reinterpret, results, self.result_types))


class Routine(MultiOp):
    """An op that the CPU back end has an algorithm for."""

    @property
    def updated(self) -> int:
        """So many of its first results start as its first operands, and may take their place."""
        return 0


class ForeignCall(MultiOp):
    """Passes each operand as a pointer. The results are the `written` operands afterwards."""

    function: ForeignFunction
    xs: tuple[Value, ...]
    written: tuple[int, ...]
    workspaces: tuple[int, ...] = ()
    """Written operands whose contents mean nothing, before or after."""
    batch: int = 1
    stacked: tuple[int, ...] = ()
    """Operands that hold one part for each call of the batch. The calls are independent."""

    def infer(self) -> Iterable[TensorType]:
        return (self.xs[index].type for index in self.written)

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        arrays = [np.array(x, order="C") for x in xs]
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(self.function.address)
        steps = [x.nbytes // self.batch * (at in self.stacked) for at, x in enumerate(arrays)]
        for item in range(self.batch):
            function(*[x.ctypes.data + item * step for x, step in zip(arrays, steps)])
        return [arrays[index] for index in self.written]
