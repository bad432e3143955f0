"""Calls to the LAPACK and BLAS that SciPy ships, through their C function pointers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.external import lapack_routine
from tensorweld.ir.location import current_location
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import C64, C128, F32, F64, I32, U8, DType, Shape, TensorType
from tensorweld.rewrites.batching.batch import Batch, stacked
from tensorweld.rewrites.batching.vmap import batch_node

PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}


@dataclass(frozen=True)
class Out:
    """An argument that the routine overwrites, and whose new contents are returned."""

    initial: Value


@dataclass(frozen=True)
class Scratch:
    """An argument that the routine overwrites with nothing of interest."""

    initial: Value


@dataclass(frozen=True)
class Workspace:
    """Two arguments: an array of the length that the routine asks for, and that length."""

    dtype: DType


Argument = str | int | Value | Out | Scratch | Workspace


def out(dtype: DType, *shape: int) -> Out:
    return Out(ops.full(shape, 0, dtype))


def scratch(dtype: DType, length: int) -> Scratch:
    return Scratch(ops.Undefined(TensorType((max(length, 1),), dtype)))


def _scalar(function: ops.ForeignFunction, argument: str | int) -> ops.Splat:
    if isinstance(argument, str):
        return ops.scalar(ord(argument), U8)
    if argument > I32.limits[1]:
        raise LimitError(
            f"{current_location.get()}: {function.name} needs a length of {argument}, "
            f"past LAPACK's limit of {I32.limits[1]}"
        )
    return ops.scalar(argument, I32)


def _workspace_lengths(function: ops.ForeignFunction, arguments: Sequence[Argument]) -> list[int]:
    """Ask the routine now. Given lengths of -1, it reads only its scalar arguments."""
    probes: list[Value] = []
    written = []
    for argument in arguments:
        if isinstance(argument, Workspace):
            written.append(len(probes))
            probes += ops.scalar(0, argument.dtype), ops.scalar(-1, I32)
        elif isinstance(argument, str | int):
            probes.append(_scalar(function, argument))
        else:
            probes.append(ops.scalar(0, C128))
    if not written:
        return []
    query = ops.ForeignCall(function, tuple(probes), tuple(written))
    answers = [np.real(answer) for answer in query.evaluate(*(p.evaluate() for p in probes))]
    # A length past 2^24 may have been rounded down on its way through a float.
    return [max(math.ceil(float(answer) * (1 + 2.0**-22)), 1) for answer in answers]


def call(routine: str, dtype: DType, *arguments: Argument) -> list[Value]:
    """The `Out` arguments after the call. Strings and integers are passed as Fortran wants."""
    function = lapack_routine(PREFIXES[dtype] + routine)
    lengths = iter(_workspace_lengths(function, arguments))
    flat: list[Argument] = []
    for argument in arguments:
        if isinstance(argument, Workspace):
            length = next(lengths)
            flat += scratch(argument.dtype, length), length
        else:
            flat.append(argument)
    operands: list[Value] = []
    for argument in flat:
        assert not isinstance(argument, Workspace)
        if isinstance(argument, str | int):
            argument = _scalar(function, argument)
        operands.append(argument if isinstance(argument, Value) else argument.initial)
    written = tuple(at for at, argument in enumerate(flat) if isinstance(argument, Out | Scratch))
    workspaces = tuple(at for at in written if isinstance(operands[at], ops.Undefined))
    results = ops.ForeignCall(function, tuple(operands), written, workspaces).results
    return [result for at, result in zip(written, results) if isinstance(flat[at], Out)]


def for_each(function: Callable[..., Sequence[Value]], batch: Shape, *xs: Value) -> Sequence[Value]:
    """Map a function over the leading axes of its operands. Its calls become batches of calls."""
    count = math.prod(batch)
    single = Region.of(parameters(x.type.with_shape(x.shape[len(batch) :]) for x in xs), function)
    if count < 2 or not all(type_.size for node in single.nodes for type_ in node.types):
        return ops.map_loop(single.inline, batch, *xs)
    batched: dict[Node, Any] = {
        param: Batch.of(ops.reshape(x, (count, *param.shape)))
        for param, x in zip(single.params, xs)
    }
    for node in single.nodes:
        if node not in batched:
            batched[node] = batch_node(node, [batched[x] for x in node.operands], count)
    return [ops.reshape(stacked(batched[x], count), batch + x.shape) for x in single.results]
