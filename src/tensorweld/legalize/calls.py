"""Custom calls: JAX's own become graph code or LAPACK calls, and the rest are host calls."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.random import threefry
from tensorweld.ir.types import F32, F64, I32, I64, ORDER, U32
from tensorweld.legalize import host
from tensorweld.legalize.linalg import routines
from tensorweld.legalize.linalg.tridiagonal import solve_perturbed
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, lowers, refusal

Native = Callable[[ops.CustomCall, Context], Sequence[Value]]
_F = TypeVar("_F", bound=Native)
_NATIVE: list[tuple[re.Pattern[str], Native]] = [(routines.TARGET, routines.lower_lapack_call)]


def _native(targets: str, operands: int | None = None) -> Callable[[_F], _F]:
    """Register graph code for the targets that match a regular expression."""

    def register(lowering: _F) -> _F:
        def checked(op: ops.CustomCall, context: Context) -> Sequence[Value]:
            op.require(operands in (None, len(op.xs)), f"{op.target} takes {operands} operands")
            return lowering(op, context)

        _NATIVE.append((re.compile(targets), checked))
        return lowering

    return register


def is_third_party(op: ops.CustomCall) -> bool:
    """Whether only XLA can run it."""
    return op.target not in host.CALLBACKS and not any(x.fullmatch(op.target) for x, _ in _NATIVE)


@lowers(ops.CustomCall, table=BEFORE_SPLITTING)
def lower_custom_call(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    lowering = next((found for targets, found in _NATIVE if targets.fullmatch(op.target)), None)
    if lowering is None:
        return host.host_call(op, context).results
    # None of these has an effect, whatever the call declares, so the order passes straight through.
    order = op.xs[-1:] if op.types[-1:] == (ORDER,) else ()
    if order:
        op = op.replace(xs=op.xs[:-1], result_types=op.types[:-1])
    results = lowering(op, context)
    made = [result.type for result in results]
    op.require(tuple(made) == op.types, f"{op.target} returns {made}, not {list(op.types)}")
    return (*results, *order)


@_native("Sharding|LayoutConstraint|annotate_device_placement|xla.sdy.FuncResultSharding")
@_native("SPMD(FullToShard|ShardToFull)Shape|xla.sdy.(GlobalToLocal|LocalToGlobal)Shape")
def _annotation(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    if tuple(x.type for x in op.xs) != op.types:
        raise refusal(op, f"custom call {op.target!r} needs more than one device")
    return op.xs


@_native("dce_sink|InspectSharding|shape_assertion|xla.sdy.ShardingGroup")
def _remark(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    """Hints to a compiler. The importer has already checked the shape assertions."""
    return ()


@_native("AllocateBuffer", operands=0)
def _allocate(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    return [ops.splat(0, type_) for type_ in op.types]


@_native("(cpu|cu|hip)_(lgamma|digamma)_ffi", operands=1)
def _gamma(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    return [(ops.Lgamma if "lgamma" in op.target else ops.Digamma)(op.xs[0])]


@_native("(cu|hip)_threefry2x32_ffi", operands=4)
def _threefry(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    op.require(all(x.dtype is U32 for x in op.xs), "Threefry works on ui32 words")
    return threefry(op.xs[:2], op.xs[2:])


@_native("(cu|hip)_lu_pivots_to_permutation", operands=1)
def _pivots_to_permutation(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    """Each position is traced back through the swaps, all positions at once."""
    (pivots,) = op.xs
    op.require(pivots.rank and len(op.types) == 1, "it makes one permutation from a list of swaps")
    shape, count = op.types[0].shape, pivots.shape[-1]

    def undo(iteration: Value, rows: Sequence[Value], swaps: Sequence[Value]) -> Sequence[Value]:
        at = count - 1 - iteration
        starts = (*[ops.scalar(0, I32)] * (pivots.rank - 1), at)
        other = ops.broadcast_leading(ops.DynamicSlice(swaps[0], starts, (*shape[:-1], 1)), shape)
        own = ops.broadcast(at, shape)
        return [ops.where(rows[0].eq(own), other, ops.where(rows[0].eq(other), own, rows[0]))]

    return ops.fori_loop(count, [ops.iota(shape, -1)], [pivots], undo)


@_native("tridiagonal_solve_perturbed_ffi", operands=4)
def _tridiagonal_solve(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    *bands, b = op.xs
    fits = b.rank >= 2 and all(band.type == b.type.with_shape(b.shape[:-1]) for band in bands)
    op.require(fits, "the diagonals do not fit the right-hand side")
    op.require(b.dtype.real in (F32, F64), "it needs single or double precision")
    return ops.map_loop(solve_perturbed, b.shape[:-2], *op.xs) if b.size else [b]


@_native("cpu_csr_sparse_dense_ffi", operands=4)
def _sparse_times_dense(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    values, row_starts, columns, dense = op.xs
    fits = values.rank == row_starts.rank == 1 and columns.shape == values.shape
    fits = fits and row_starts.size > 0 and dense.rank in (1, 2)
    op.require(fits, "it multiplies one CSR matrix by one dense matrix")
    product = ops.full((row_starts.size - 1, *dense.shape[1:]), 0, values.dtype)
    if not (values.size and dense.size):
        return [product]
    starts = ops.convert(row_starts, I32 if row_starts.dtype is I32 else I64)
    rows, terms = ops.SegmentIds(starts, values.size), ops.take(dense, columns)
    return [ops.add_to_rows(product, rows, ops.broadcast_leading(values, terms.shape) * terms)]
