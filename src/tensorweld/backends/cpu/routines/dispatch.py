"""From a `Routine` op to its driver."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.routines.code import Code
from tensorweld.backends.cpu.routines.views import View
from tensorweld.ir import ops
from tensorweld.ir.types import TensorType


class Buffers(NamedTuple):
    """An op's operands and then its results."""

    code: Code
    types: Sequence[TensorType]

    def split(self, *parts: int) -> list[View]:
        """As views of so many parts each."""
        code, starts = self.code, itertools.accumulate(parts, initial=0)
        return [
            View.of(code, code.pointers[at : at + n], self.types[at].dtype, *self.types[at].shape)
            for at, n in zip(starts, parts)
        ]


@functools.singledispatch
def emit(op: ops.Routine, code: Code, buffers: Buffers) -> None:
    raise NotImplementedError(op)


emits = emit.register
