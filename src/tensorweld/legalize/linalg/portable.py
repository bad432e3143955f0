"""The CPU's factorization routines as graph code, which any back end compiles."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.region import Region
from tensorweld.legalize.linalg import columnwise, rotations
from tensorweld.legalize.linalg.columnwise import Values


def without_factorizations(main: Region) -> Region:
    """The result has complex numbers again, if a matrix is complex."""

    def visit(op: Node) -> Node | None:
        if not isinstance(op, ops.Factorization):
            return None
        parts = [part for x in _decomposed(op) for part in ops.complex_parts(x)]
        parts.append(ops.splat(0, op.workspace))
        return Forward(tuple(ops.reshape(x, t.shape) for x, t in zip(parts, op.types, strict=True)))

    return main.transform(visit)


def _whole(parts: Values) -> Value:
    return ops.Complex(*parts) if len(parts) == 2 else parts[0]


def _decomposed(op: ops.Factorization) -> Values:
    a = _whole(op.a)
    match op:
        case ops.Lu():
            return columnwise.lu(a)
        case ops.CholeskyFactor():
            return columnwise.cholesky(a, op.lower)
        case ops.Substitution():
            return [_solved(op, ops.conjugate(a) if op.transpose == "ADJOINT" else a)]
        case ops.CholeskyPullback():
            return [columnwise.cholesky_pullback(a, op.b)]
        case ops.Reflectors():
            return columnwise.reflectors(a)
        case ops.ReflectorProduct():
            return [columnwise.reflector_product(a, _whole(op.taus), op.columns)]
        case ops.Eigh():
            values, vectors = rotations.eigh(a, op.lower)
            return values, ops.slice_axis(vectors, 2, 0, op.rows * op.has_vectors)
    assert isinstance(op, ops.Svd), op
    return rotations.svd(a, op.left_vectors)


def _solved(op: ops.Substitution, a: Value) -> Value:
    """x a = b is the transpose of a' x' = b'."""
    flipped, b = (op.transpose != "NO_TRANSPOSE") == op.left_side, _whole(op.b)
    a, b = ops.matrix_transpose(a) if flipped else a, b if op.left_side else ops.matrix_transpose(b)
    x = columnwise.substitute(a, b, op.lower != flipped, op.unit_diagonal)
    return x if op.left_side else ops.matrix_transpose(x)
