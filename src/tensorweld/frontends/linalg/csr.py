"""Sparse arguments and results, as SciPy's matrices. SciPy loads only for such a program.

The code takes CSR. A CSC matrix is that of its transpose, and other formats are converted.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tensorweld.errors import ArgumentError
from tensorweld.frontends.arguments import as_array, contiguous
from tensorweld.frontends.declared import DYNAMIC, admits, describe
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.linalg.sparse import Pattern
from tensorweld.frontends.linalg.syntax import Type
from tensorweld.frontends.protocol import Binding, Convention, SourceProgram
from tensorweld.frontends.terms import Term, term
from tensorweld.ir.node import Parameter
from tensorweld.ir.types import I64, Array, DType, Shape, TensorType, dtype_of

_EXACT_FROM_ENTRIES, _MOST_EXACT = 1 << 14, 3
"""Padding copies a matrix, which takes longer than a product with it. So a program is compiled for
the exact sizes of its first few large ones."""


class SparseShape(NamedTuple):
    shape: Shape
    index_dtype: DType
    is_exact: bool


def bind(
    program: SourceProgram, arguments: Sequence[Any], exact: set[Shape], by_columns: Container[int]
) -> Binding:
    """A sparse tensor's values stand in its place. Its columns, row starts and shape come last.

    `exact` has the sizes that the program is specialized on, and this may add to it.
    """
    arrays, patterns, matrices = [], list[Array](), {}
    signature: list[Shape | SparseShape] = []
    for at, given in enumerate(arguments):
        if at not in program.sparse_params:
            arrays.append(program.as_array(at, given))
            signature.append(program.masked_shape(at, arrays[-1].shape))
            continue
        given = _checked(given, program.param_types[at], program.describe_param(at))
        matrices[at] = matrix = _as_csr(given.T if at in by_columns else given)
        arrays.append(contiguous(matrix.data[: (count := matrix.nnz)]))
        columns = contiguous(matrix.indices[:count])
        starts = contiguous(matrix.indptr.astype(columns.dtype, copy=False))
        patterns += columns, starts, np.array(matrix.shape, np.int64)
        shape = program.masked_shape(at, given.shape)
        sizes = *matrix.shape, columns.size
        if columns.size >= _EXACT_FROM_ENTRIES and len(exact) < _MOST_EXACT:
            exact.add(sizes)
        signature.append(SparseShape(shape, dtype_of(columns.dtype), sizes in exact))
    return Binding(tuple(signature), arrays + patterns, matrices)


def stored_types(declared: TensorType, index_dtype: DType) -> list[TensorType]:
    """Of the arrays that `bind` puts last."""
    rows = declared.shape[0]
    starts = TensorType((DYNAMIC if rows == DYNAMIC else rows + 1,), index_dtype)
    return [TensorType((DYNAMIC,), index_dtype), starts, TensorType((2,), I64)]


def pattern_of(
    context: ImportContext, declared: Shape, stored: Sequence[Parameter], is_exact: bool
) -> Pattern:
    """The host works out each entry's row, and only for code that reads it."""
    columns, starts, sizes = stored
    shape = tuple(
        context.sizes(sizes)[axis] if n == DYNAMIC else n for axis, n in enumerate(declared)
    )
    shape = tuple(map(context.environment.specialize, shape)) if is_exact else shape
    if starts.size != shape[0] + 1:
        raise ArgumentError("a sparse argument's row starts do not fit its shape")
    rows = context.host_value(columns.type, term("rows", term("array", starts.index)))
    return Pattern(rows, columns, shape, starts=starts)


@dataclass(frozen=True, eq=False)
class SparseConvention(Convention):
    sparse_results: Mapping[int, int | Sequence[Term]] = field(default_factory=dict)
    """For each, the argument whose pattern it has. Or else its shape, and then its rows and columns
    are extra results."""
    formats: Mapping[int, tuple[Type, bool]] = field(default_factory=dict)
    """The declared type of each, and whether the code gives its transpose."""

    def results(self, arrays: tuple[Array, ...], binding: Binding) -> tuple[Any, ...]:
        sparse, arrays = self.sparse_results, super().results(arrays, binding)
        count = len(arrays) - 2 * sum(not isinstance(like, int) for like in sparse.values())
        results, coordinates = list(arrays[:count]), iter(arrays[count:])
        for at, like in sparse.items():
            values = results[at]
            if not isinstance(like, int):
                entries = values, (next(coordinates), next(coordinates))
                shape = tuple(read(binding.arrays) for read in like)
                results[at] = scipy.sparse.csr_array(entries, shape)
                continue
            matrix = binding.matrices[like]
            # SciPy sorts and prunes in place, so only a matrix that took another's place shares.
            is_own = not np.may_share_memory(values, matrix.data)
            pattern = (x.copy() if is_own else x for x in (matrix.indices, matrix.indptr))
            results[at] = type(matrix)((values, *pattern), matrix.shape)
        for at, (declared, by_columns) in self.formats.items():
            made: Any = results[at].T if by_columns else results[at]
            if declared.block and np.remainder(made.shape, declared.block).any():
                problem = f"{list(made.shape)} is no multiple of its block {list(declared.block)}"
                raise ArgumentError(f"the shape of result {at} does not fit: {problem}")
            is_blocked = bool(declared.block)
            results[at] = (
                made.tobsr(declared.block) if is_blocked else made.asformat(declared.format)
            )
        return tuple(results)


def _checked(given: Any, declared: TensorType, name: str) -> Any:
    if not scipy.sparse.issparse(given):
        given = as_array(given, declared, name)
        try:
            return scipy.sparse.csr_array(given)
        except ValueError as error:
            raise ArgumentError(f"{name} cannot be made sparse: {error}") from None
    if given.dtype != declared.dtype.numpy or not admits(
        declared, declared.with_shape(given.shape)
    ):
        found = f"{given.dtype}[{','.join(map(str, given.shape))}]"
        raise ArgumentError(f"{name} must be a sparse {describe(declared)}, not {found}")
    return given


def _as_csr(given: Any) -> Any:
    """A matrix with each entry once and in order. The caller's own is never put in order."""
    matrix = given.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
