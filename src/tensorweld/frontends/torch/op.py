"""What an operator's importer receives, besides the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import torch

from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.torch.sizes import Symbols
from tensorweld.frontends.torch.table import name_of
from tensorweld.frontends.torch.tensors import element_type
from tensorweld.ir import ops
from tensorweld.ir.location import current_location
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, DType, Shape

Scalar: TypeAlias = "Value | bool | int | float | complex"
"""A Python number, or a symbolic one as a value of rank 0."""

BAD_INDEX = "index out of range"
BAD_MATRIX = "the factorization failed"
"""The messages of the failed checks for which PyTorch has exceptions of its own."""


class Walker(Protocol):
    """What an op needs of the importer that is walking the graph."""

    context: ImportContext
    symbols: Symbols
    items: dict[Any, Any]
    checks: list[tuple[Value, Value, str]]

    def random_key(self) -> Value: ...
    def with_key(self, key: Value, node: Any, target: Any, arguments: Sequence[Any]) -> Any: ...
    def apply(self, node: Any, target: Any, given: Sequence[Any]) -> Any: ...
    def value(self, node: Any) -> Value: ...
    def checked(self, x: Value) -> Value: ...
    def call(self, module: Any, inputs: Sequence[Any]) -> list[Value]: ...


class Op:
    """A node of an FX graph. Errors that its importer raises are given its name."""

    def __init__(self, node: Any, target: Any, importer: Walker) -> None:
        self.node, self.importer, self.context = node, importer, importer.context
        self.name, _, self.overload = name_of(target).removeprefix("prims.").partition(".")
        example = node.meta.get("val")
        if target is not node.target and name_of(node.target) != "run_with_rng_state":
            parts = (x for x in node.users if x.args[1] == 1)  # It follows a state or a token.
            example = next((part.meta.get("val") for part in parts), None)
        self.examples = list(example) if isinstance(example, list | tuple) else [example]
        """A fake tensor for each result."""

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return element_type(next(x for x in self.examples if x is not None).dtype)

    @property
    def wide_dtype(self) -> DType:
        """What the result is computed in, before it is rounded once."""
        return wide(self.dtype)

    @property
    def shape(self) -> Shape:
        return self.shape_of(self.examples[0])

    def shape_of(self, example: Any) -> Shape:
        return tuple(map(self.importer.symbols.size, example.shape))

    def example(self, at: int) -> Any:
        """An argument as PyTorch saw it while tracing."""
        argument = self.node.args[at]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument

    def operand(self, x: Scalar, dtype: DType | None = None) -> Value:
        """In the result's shape, and by default in its wide type."""
        return ops.broadcast(as_value(x, dtype or self.wide_dtype), self.shape)

    def truncated(self, x: Value, count: Value, axis: int = 0) -> Value:
        """The first `count` elements of an axis, where the program computes that count."""
        return ops.slice_axis(x, axis, 0, self.context.size_from(count, x.shape[axis]))

    def check(self, holds: Value, shown: Value, problem: str) -> None:
        """A call fails unless all of `holds` is true. `shown` completes the message."""
        known = self.context.constant(holds)
        if known is None or not known.all():
            self.importer.checks.append((holds, shown, f"{current_location.get()}: {problem}"))


def wide(dtype: DType) -> DType:
    return F32 if dtype.is_float and dtype.is_narrow else dtype


def widened(x: Value) -> Value:
    return ops.convert(x, wide(x.dtype))


def as_value(x: Scalar, dtype: DType) -> Value:
    return ops.convert(x, dtype) if isinstance(x, Value) else ops.scalar(x, dtype)


def axis_of(x: Value, dim: int) -> int:
    """A scalar counts as a vector."""
    return dim % max(x.rank, 1)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> Shape:
    """With none given, all."""
    given = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(dim % x.rank for dim in given)) if x.rank else ()


def at_least_vector(x: Value) -> Value:
    return ops.reshape(x, x.shape or (1,))


def flattened(x: Value) -> Value:
    return ops.reshape(x, (x.size,))
