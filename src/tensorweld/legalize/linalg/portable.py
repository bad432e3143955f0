"""The CPU's factorization routines for a GPU: as library calls, or else as graph code."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.region import Region
from tensorweld.legalize.linalg import columnwise, rotations, vendor
from tensorweld.legalize.linalg.columnwise import Values, whole


def without_factorizations(main: Region, has_solver: bool = False) -> Region:
    """The result has complex numbers again, if a matrix is complex."""

    def visit(op: Node) -> Node | None:
        if not isinstance(op, ops.Factorization):
            return None
        decomposed = vendor.decomposed if has_solver and vendor.suits(op) else _decomposed
        parts = [part for x in decomposed(op) for part in ops.complex_parts(x)]
        parts.append(ops.splat(0, op.workspace))
        return Forward(tuple(ops.reshape(x, t.shape) for x, t in zip(parts, op.types, strict=True)))

    return main.transform(visit)


def _decomposed(op: ops.Factorization) -> Values:
    a = whole(op.a)
    match op:
        case ops.Lu():
            return columnwise.lu(a)
        case ops.CholeskyFactor():
            return columnwise.cholesky(a, op.lower)
        case ops.Substitution():
            return [_solved(op, ops.conjugate(a) if op.transpose == "ADJOINT" else a)]
        case ops.CholeskyPullback():
            return [columnwise.cholesky_pullback(a, op.b, columnwise.substitute)]
        case ops.Reflectors():
            return columnwise.reflectors(a)
        case ops.ReflectorProduct():
            return [columnwise.reflector_product(a, whole(op.taus), op.columns)]
        case ops.Eigh():
            values, vectors = rotations.eigh(a, op.lower)
            return values, ops.slice_axis(vectors, 2, 0, op.rows * op.has_vectors)
    assert isinstance(op, ops.Svd), op
    return rotations.svd(a, op.left_vectors)


def _solved(op: ops.Substitution, a: Value) -> Value:
    """x a = b is the transpose of a' x' = b'."""
    flipped, b = (op.transpose != "NO_TRANSPOSE") == op.left_side, whole(op.b)
    a, b = ops.matrix_transpose(a) if flipped else a, b if op.left_side else ops.matrix_transpose(b)
    x = columnwise.substitute(a, b, op.lower != flipped, op.unit_diagonal)
    return x if op.left_side else ops.matrix_transpose(x)
