"""Sparse formats other than CSR, and conversions to and from dense."""

import numpy as np
import pytest
import scipy.sparse

import tensorweld as tw
from support.linalg import CSR, floats, function, generic

LEVELS = {
    "csc": "j : dense, i : compressed",
    "dcsr": "i : compressed, j : compressed",
    "coo": "i : compressed(nonunique), j : singleton(soa)",
    "bsr": "i floordiv 2 : dense, j floordiv 3 : compressed, i mod 2 : dense, j mod 3 : dense",
}
A, X = floats(4, 6) * (floats(4, 6, seed=1) > 0.3), floats(6)


def compiled(name, body, arguments, results, target="reference", **options):
    text = function(body, arguments, results, **options)
    encoding = f"#own = #sparse_tensor.encoding<{{map = (i, j) -> ({LEVELS[name]})}}>\n"
    return tw.compile(tw.parse(text.replace(CSR, CSR + encoding)), target)


@pytest.mark.parametrize("name", LEVELS)
def test_a_format_is_read_computed_on_and_returned(name):
    own, scipys = "tensor<?x6xf32, #own>", name.replace("dcsr", "csr")
    add = "%v = arith.addf %x, %y : f32 linalg.yield %v : f32"
    body = f"""%r = linalg.matvec ins(%a, %b : !a, !b) outs(%c : !c) -> !c
      %e = tensor.empty(%c4) : !a
      {generic("i, j | i, j | i, j", "a d", "e:a", add, "%s")}
      %t = sparse_tensor.convert %a : !a to !t
      %u = sparse_tensor.convert %a : !a to !u"""
    other, y = scipy.sparse.csr_array(A[::-1]), np.zeros(4, np.float32)
    target = "cpu" if name == "csc" else "reference"
    executable = compiled(name, body, [own, X, y, other], [y, own, A, other], target)
    for given in scipy.sparse.csr_array(A).asformat(scipys), A:
        product, total, dense, by_rows = executable(given, X, y, other)
        np.testing.assert_allclose(product, A @ X, rtol=1e-5)
        np.testing.assert_array_equal(total.toarray(), A + A[::-1])
        np.testing.assert_array_equal(dense, A)
        np.testing.assert_array_equal(by_rows.toarray(), A)
        assert (total.format, by_rows.format) == (scipys, "csr")
        assert name != "bsr" or total.blocksize == (2, 3)


def test_a_matrix_by_columns_is_updated_where_it_is():
    own, matrix = "tensor<4x6xf32, #own>", scipy.sparse.csc_array(A)
    body = generic("j | i, j", "b", "a", "%v = arith.mulf %x, %o : f32 linalg.yield %v : f32")
    (result,) = compiled("csc", body, [own, X], [own], "cpu", writable="a")(matrix, X)
    assert np.shares_memory(result.data, matrix.data)
    np.testing.assert_array_equal(result.toarray(), A * X)


def test_a_dense_matrix_keeps_only_what_is_not_zero():
    body = """%r = sparse_tensor.convert %a : !a to !r
      %s = linalg.matvec ins(%r, %b : !r, !b) outs(%c : !c) -> !c
      bufferization.dealloc_tensor %r : !r"""
    y = np.zeros(4, np.float32)
    executable = compiled("coo", body, [A, X, y], ["tensor<4x6xf32, #own>", y], "cpu")
    for a in A, A * 0:
        matrix, product = executable(a, X, y)
        assert (matrix.format, matrix.nnz) == ("coo", np.count_nonzero(a))
        np.testing.assert_array_equal(matrix.toarray(), a)
        np.testing.assert_allclose(product, a @ X, rtol=1e-5)
