from support.quantized import Matrix
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir.ops import DynamicSlice, reshape, slice_axis

MATRIX, X, AT = Matrix(12, 40), arg("f32[1,6,40]"), arg("i32[]")


def test_rows_are_taken_before_the_product():
    before = slice_axis(MATRIX.times(X), 1, 2, 4)
    assert_rewrites("slice_quantized_rows", before, to=MATRIX.times(slice_axis(X, 1, 2, 4)))
    before = DynamicSlice(reshape(MATRIX.times(X), (6, 12)), (AT, AT), (1, 12))
    row = DynamicSlice(reshape(X, (6, 40)), (AT, AT), (1, 40))
    assert_rewrites("slice_quantized_rows", before, to=MATRIX.times(row))


def test_columns_and_shared_products_stay():
    product = MATRIX.times(X)
    assert_unchanged("slice_quantized_rows", slice_axis(product, 2, 0, 6))
    assert_unchanged("slice_quantized_rows", slice_axis(reshape(product, (12, 6)), 0, 0, 3))
    assert_unchanged("slice_quantized_rows", [slice_axis(product, 1, 0, 3), product])
