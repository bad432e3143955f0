import numpy as np
import pytest
import scipy.sparse

import tensorweld as tw
from support.linalg import check, counts, floats, function, generic


def csr(rows, columns, seed=0, density=0.3):
    return scipy.sparse.random_array(
        (rows, columns), density=density, format="csr", dtype=np.float32, rng=seed
    )


A, B = csr(7, 9), csr(7, 9, seed=1)
MATVEC = "%r = linalg.matvec ins(%a, %b : !a, !b) outs(%c : !c) -> !c"


def binary(name):
    return f"%v = arith.{name} %x, %y : f32 linalg.yield %v : f32"


def test_a_matrix_far_too_large_to_be_dense():
    n = 500_000
    matrix = scipy.sparse.diags_array(
        [2, -1], offsets=[0, 3], shape=(n, n), dtype=np.float32
    ).tocsr()
    x, y = floats(n), floats(n, seed=1)
    executable = tw.compile(tw.parse(function(MATVEC, [matrix, x, y], [y], writable="c")))
    np.testing.assert_allclose(executable(matrix, x, y.copy())[0], y + matrix @ x, atol=1e-5)
    stats = executable.stats
    assert counts(stats) == (1, 0, 0)
    assert stats.temp_bytes < 1000


@pytest.mark.parametrize("matrix", [A, csr(7, 9, density=0)], ids=["some", "none"])
def test_products_with_dense_matrices(matrix):
    body = "%r = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c"
    check(body, [matrix, floats(9, 5), floats(7, 5)], floats(7, 5) + matrix @ floats(9, 5))
    check(body, [floats(4, 7), matrix, floats(4, 9)], floats(4, 9) + floats(4, 7) @ matrix)
    check(body, [B.T.tocsr(), matrix, floats(9, 9)], floats(9, 9) + (B.T @ matrix).toarray())


def test_many_rows_are_summed_one_by_one():
    matrix, other = csr(90, 70, density=0.04), csr(90, 70, seed=1)
    body = "%r = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c"
    x, y = floats(70, 5), floats(90, 5)
    assert check(body, [matrix, x, y], y + matrix @ x, writable="c").copies == 0
    product = "%m = arith.mulf %x, %y : f32 %v = arith.addf %o, %m : f32 linalg.yield %v : f32"
    body = generic("i, j | i, j | i", "a b", "c", product)
    check(body, [matrix, other, floats(90)], floats(90) + (matrix * other).sum(1))


def test_large_matrices_of_many_sizes():
    """The first few have code of their own, and the rest are padded."""
    types = ["tensor<?x?xf32, #csr>", "tensor<?xf32>", "tensor<?xf32>"]
    executable = tw.compile(tw.parse(function(MATVEC, types, types[2:])))
    for rows in (*range(300, 305), 300):
        matrix, x, y = csr(rows, 200), floats(200), floats(rows)
        np.testing.assert_allclose(executable(matrix, x, y)[0], y + matrix @ x, atol=1e-4)


def test_sums():
    body = "%r = linalg.reduce { arith.addf } ins(%a : !a) outs(%b : !b) dimensions = "
    check(body + "[0]", [A, floats(9)], floats(9) + A.sum(0))
    check(body + "[0, 1]", [A, floats()], np.asarray(floats() + A.sum()))


@pytest.mark.parametrize(("name", "expected"), [("addf", A + B), ("mulf", A * B), ("subf", A - B)])
def test_two_patterns_meet(name, expected):
    body = "%e = tensor.empty() : !r " + generic("i, j | i, j | i, j", "a b", "e:r", binary(name))
    check(body, [A, B], expected)
    check(body, [A, B], expected.toarray())
    square = generic("i, j | i, j | i, j", "r r", "e:r", binary("mulf"), "%s")
    check(body + square, [A, B], expected, expected * expected)


def test_a_dense_result_has_values_where_nothing_is_stored():
    body = generic("i, j | j | i, j", "a b", "c", binary("addf"))
    check(body, [A, floats(9), floats(7, 9)], A.toarray() + floats(9))


def test_a_transpose_is_assembled_anew():
    body = """%e = tensor.empty() : !r
      %r = linalg.transpose ins(%a : !a) outs(%e : !r) permutation = [1, 0]"""
    check(body, [A], A.T.tocsr())


def test_a_sampled_product():
    body = """%m = arith.mulf %y, %z : f32 %n = arith.mulf %x, %m : f32
      %v = arith.addf %o, %n : f32 linalg.yield %v : f32"""
    x, y = floats(7, 6), floats(6, 9)
    for out, start in (("e:r", 0), ("d", B)):
        text = "%e = tensor.empty() : !r " + generic(
            "i, j | i, k | k, j | i, j", "a b c", out, body
        )
        check(text, [A, x, y, B], (A * (x @ y)).tocsr() + start)


def test_a_read_only_matrix_keeps_its_values_and_lends_nothing():
    body = generic("i, j | j | i, j", "a b", "a", binary("mulf"))
    given = A.copy()
    (result,) = tw.compile(tw.parse(function(body, [A, floats(9)], [A])))(given, floats(9))
    np.testing.assert_array_equal(given.data, A.data)
    assert not np.shares_memory(result.indices, given.indices)


def test_repeated_and_unsorted_entries_are_summed_first():
    parts = np.float32([1, 2, 3]), np.int32([2, 0, 2]), np.int32([0, 3, 3])
    given = scipy.sparse.csr_matrix(parts, (2, 3))
    body = generic("i, j | i, j | i, j", "a a", "a", binary("mulf"))
    check(body, [given], scipy.sparse.csr_matrix(np.float32([[4, 0, 16], [0, 0, 0]])))


@pytest.mark.parametrize(
    ("body", "result", "message"),
    [
        ("%r = linalg.exp ins(%a : !a) outs(%a : !a) -> !a", A, "entries where"),
        (
            "%r = linalg.reduce { arith.maximumf } ins(%a : !a) outs(%b : !b) dimensions = [0]",
            floats(9),
            "absent entries count",
        ),
        ("%r = tensor.extract_slice %a[0, 0] [1, 9] [1, 1] : !a to !b", floats(9), "extract_slice"),
    ],
)
def test_what_would_be_dense_is_refused(body, result, message):
    with pytest.raises(tw.UnsupportedError, match=rf"<input>:8:.*{message}"):
        tw.compile(tw.parse(function(body, [A, floats(9)], [result])))(A, floats(9))


def test_a_matrix_of_another_type_is_refused():
    executable = tw.compile(tw.parse(function(MATVEC, [A, floats(9), floats(7)], [floats(7)])))
    with pytest.raises(tw.ArgumentError, match=r"argument 0 \(a\).*f32\[7,9\], not float64"):
        executable(A.astype(np.float64), floats(9), floats(7))
