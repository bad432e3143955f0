"""Sparse arguments and results, as SciPy's CSR matrices. SciPy loads only for such a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tensorweld.errors import ArgumentError
from tensorweld.frontends.arguments import as_array
from tensorweld.frontends.declared import admits, describe
from tensorweld.frontends.protocol import Binding, Imported, SourceProgram
from tensorweld.ir.types import Array, Shape, TensorType, dtype_of


class SparseShape(NamedTuple):
    shape: Shape
    columns: TensorType


def bind(program: SourceProgram, arguments: Sequence[Any]) -> Binding:
    """A sparse tensor's values stand in its place. Its rows, columns and row starts come last."""
    arrays, patterns, matrices = [], list[Array](), {}
    signature: list[Shape | SparseShape] = []
    for at, given in enumerate(arguments):
        if at not in program.sparse_params:
            arrays.append(program.as_array(at, given))
            signature.append(arrays[-1].shape)
            continue
        matrices[at] = matrix = _as_csr(given, program.param_types[at], program.describe_param(at))
        arrays.append(np.require(matrix.data[: matrix.nnz], requirements=("C", "A")))
        indices = matrix.indices[: matrix.nnz], matrix.indptr
        columns, starts = (np.require(x, matrix.indices.dtype, ("C", "A")) for x in indices)
        patterns += columns, columns, starts  # The first stands in for rows that nothing reads.
        signature.append(
            SparseShape(matrix.shape, TensorType(columns.shape, dtype_of(columns.dtype)))
        )
    return Binding(tuple(signature), arrays + patterns, matrices)


@dataclass(frozen=True, eq=False)
class SparseImported(Imported):
    sparse_results: Mapping[int, tuple[Shape, int | None]] = field(default_factory=dict)
    """The shape of each, and the argument whose pattern it has. Without one, its rows and columns
    are extra results."""

    def arguments(self, binding: Binding) -> Sequence[Array]:
        arrays, main = binding.arrays, self.graph.main
        for at, matrix in zip(
            range(len(binding.signature), len(arrays), 3), binding.matrices.values()
        ):
            if main.params[at] in main.nodes:
                arrays[at] = matrix.tocoo(copy=False).row.astype(arrays[at].dtype, copy=False)
        return arrays

    def results(self, arrays: tuple[Array, ...], binding: Binding) -> tuple[Any, ...]:
        sparse = self.sparse_results
        count = len(arrays) - 2 * sum(like is None for _, like in sparse.values())
        results, coordinates = list(arrays[:count]), iter(arrays[count:])
        for at, (shape, like) in sparse.items():
            values = results[at]
            if like is None:
                entries = values, (next(coordinates), next(coordinates))
                results[at] = scipy.sparse.csr_array(entries, shape)
                continue
            matrix = binding.matrices[like]
            # SciPy sorts and prunes in place, so only a matrix that took another's place shares.
            is_own = not np.may_share_memory(values, matrix.data)
            pattern = (x.copy() if is_own else x for x in (matrix.indices, matrix.indptr))
            results[at] = type(matrix)((values, *pattern), shape)
        return tuple(results)


def _as_csr(given: Any, declared: TensorType, name: str) -> Any:
    """A matrix with each entry once and in order. The caller's own is never put in order."""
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
    matrix = given.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
