import numpy as np
import pytest

import tensorweld as tw
from support.linalg import check, check_text, counts, floats, function

A = floats(6, 10)


def test_slices_step_and_drop_dimensions():
    body = """%r = tensor.extract_slice %a[%b, 1] [1, 3] [1, 4] : !a to !r
      %s = tensor.extract_slice %a[5, 0] [3, 2] [-2, %b] : !a to !s
      %t = tensor.insert_slice %r into %a[%c1, %b] [3, 1] [2, 1] : !r into !a
      %x = tensor.extract %a[%b, %c9] : !a
      %u = tensor.insert %x into %a[%c0, %b] : !a"""
    strided, single = A.copy(), A.copy()
    strided[1::2, 4], single[0, 4] = A[4, 1::4], A[4, 9]
    expected = A[4, 1::4], A[::-2, :5:4], strided, single
    check_text(function(body, [A, "index"], expected), [A, np.array(4)], expected)


def test_reshapes_pads_and_concats():
    body = """%x = tensor.expand_shape %a [[0], [1, 2]] output_shape [6, 2, 5]
        : !a into tensor<6x2x5xf32>
      %y = tensor.collapse_shape %x [[0, 1], [2]] : tensor<6x2x5xf32> into tensor<12x5xf32>
      %z = tensor.pad %y nofold low[0, %c2] high[0, 3] {
      ^bb0(%i: index, %j: index):
        tensor.yield %zero : f32
      } : tensor<12x5xf32> to tensor<12x?xf32>
      %w = tensor.cast %z : tensor<12x?xf32> to tensor<12x10xf32>
      %r = tensor.concat dim(0) %w, %a : (tensor<12x10xf32>, !a) -> !r
      %s = tensor.pad %a low[1, 0] high[0, 0] {
      ^bb0(%i: index, %j: index):
        %n = arith.index_cast %j : index to i32
        %v = arith.sitofp %n : i32 to f32
        tensor.yield %v : f32
      } : !a to !s
      %shape = tensor.from_elements %c4, %c5, %c3 : tensor<3xindex>
      %t = tensor.reshape %a(%shape) : (!a, tensor<3xindex>) -> !t"""
    joined = np.concatenate([np.pad(A.reshape(12, 5), [(0, 0), (2, 3)]), A])
    check(body, [A], joined, np.vstack([np.arange(10, dtype=np.float32), A]), A.reshape(4, 5, 3))


def test_pack_and_unpack():
    tiles = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, 2]"
    body = f"""%e = tensor.empty() : !r
      %r = linalg.pack %a padding_value(%zero : f32) {tiles} into %e : !a -> !r
      %s = linalg.unpack %r {tiles} into %a : !r -> !a"""
    check(body, [A], np.pad(A, [(0, 0), (0, 2)]).reshape(3, 2, 3, 4).transpose(2, 0, 3, 1), A)


TILED_MATMUL = """
#rest = affine_map<(i)[n, tile] -> (n - i, tile)>
!m = tensor<?x?xf32>
func.func @tiled(%a: !m, %b: !m, %c: !m {bufferization.writable = true}) -> !m {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %m = tensor.dim %a, %c0 : !m
  %k = tensor.dim %a, %c1 : !m
  %n = tensor.dim %b, %c1 : !m
  %r = scf.for %i = %c0 to %m step %c8 iter_args(%rows = %c) -> (!m) {
    %s = scf.for %j = %c0 to %n step %c8 iter_args(%out = %rows) -> (!m) {
      %h = affine.min #rest(%i)[%m, %c8]
      %w = affine.min #rest(%j)[%n, %c8]
      %x = tensor.extract_slice %a[%i, 0] [%h, %k] [1, 1] : !m to !m
      %y = tensor.extract_slice %b[0, %j] [%k, %w] [1, 1] : !m to !m
      %z = tensor.extract_slice %out[%i, %j] [%h, %w] [1, 1] : !m to !m
      %p = linalg.matmul ins(%x, %y : !m, !m) outs(%z : !m) -> !m
      %next = tensor.insert_slice %p into %out[%i, %j] [%h, %w] [1, 1] : !m into !m
      scf.yield %next : !m
    }
    scf.yield %s : !m
  }
  return %r : !m
}
"""


def test_ragged_tiles_on_dynamic_dimensions_stay_in_place():
    executable = tw.compile(tw.parse(TILED_MATMUL))
    for m, n in [(83, 70), (80, 96), (3, 5), (0, 9)]:
        a, b, c = floats(m, 6), floats(6, n), floats(m, n)
        expected = c + a @ b
        (result,) = executable(a, b, c)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        assert np.shares_memory(result, c) or not m
        assert executable.stats.copies == 0
    with pytest.raises(tw.ArgumentError, match=r"do not fit.*:17:"):
        executable(floats(9, 6), floats(6, 9), floats(2, 9))


def test_a_tile_loop_is_one_kernel_and_no_buffer():
    body = """%n = tensor.dim %a, %c0 : !a
      %r = scf.for %i = %c0 to %n step %c2 iter_args(%out = %b) -> !b {
        %x = tensor.extract_slice %a[%i, 0] [2, 40] [1, 1] : !a to tensor<2x40xf32>
        %y = tensor.extract_slice %out[%i, 0] [2, 40] [1, 1] : !b to tensor<2x40xf32>
        %z = linalg.mul ins(%x, %y : tensor<2x40xf32>, tensor<2x40xf32>)
          outs(%y : tensor<2x40xf32>) -> tensor<2x40xf32>
        %next = tensor.insert_slice %z into %out[%i, 0] [2, 40] [1, 1] : tensor<2x40xf32> into !b
        scf.yield %next : !b
      }"""
    x, y = floats(400, 40), floats(400, 40, seed=1)
    for patterns in (None, []):
        assert counts(check(body, [x, y], x * y, writable="b", patterns=patterns)) == (1, 0, 0)


def test_a_triangle_has_another_size_on_each_trip():
    body = """%r = scf.for %i = %c0 to %c6 step %c1 iter_args(%out = %a) -> !a {
        %e = tensor.empty(%i) : tensor<?xf32>
        %z = linalg.fill ins(%zero : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
        %next = tensor.insert_slice %z into %out[%i, 0] [1, %i] [1, 1] : tensor<?xf32> into !a
        scf.yield %next : !a
      }"""
    check(body, [A], np.triu(A))


def test_forall():
    body = """%r = scf.forall (%i, %j) = (0, 0) to (6, 10) step (3, 4)
        shared_outs(%out = %a) -> (!a) {
        %w = affine.min affine_map<(j) -> (10 - j, 4)>(%j)
        %x = tensor.extract_slice %a[%i, %j] [3, %w] [1, 1] : !a to tensor<3x?xf32>
        %y = linalg.exp ins(%x : tensor<3x?xf32>) outs(%x : tensor<3x?xf32>) -> tensor<3x?xf32>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %y into %out[%i, %j] [3, %w] [1, 1]
            : tensor<3x?xf32> into !a
        }
      }"""
    check(body, [A], np.exp(A))


def test_a_size_may_be_an_argument_but_a_trip_count_need_not_be_known():
    body = """%r = tensor.extract_slice %a[0, 0] [%b, 10] [1, 1] : !a to !r
      %s = scf.for %i = %c0 to %c step %c1 iter_args(%x = %a) -> !a {
        %y = arith.addf %x, %a : !a
        scf.yield %y : !a
      }"""
    executable = tw.compile(
        tw.parse(function(body, [A, "index", "index"], ["tensor<?x10xf32>", A]))
    )
    for rows, trips in [(2, 3), (5, 0), (2, 1)]:
        part, total = executable(A, rows, trips)
        np.testing.assert_array_equal(part, A[:rows])
        np.testing.assert_allclose(total, A * (trips + 1), rtol=1e-6)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_and_calls_write_in_place(condition):
    text = function(
        """%r = scf.if %b -> (!a) {
          %x = func.call @double(%a) : (!a) -> !a
          scf.yield %x : !a
        } else { scf.yield %a : !a }""",
        [A, "i1"], [A], writable="a",
    ) + """func.func private @double(%x: !a) -> !a {
        %y = linalg.add ins(%x, %x : !a, !a) outs(%x : !a) -> !a
        return %y : !a
      }"""  # fmt: skip
    assert counts(check_text(text, [A, np.array(condition)], [A * (1 + condition)])) == (1, 0, 0)


def test_while():
    body = """%n, %r = scf.while (%i = %c1, %x = %a) : (index, !a) -> (index, !a) {
        %more = arith.cmpi slt, %i, %c9 : index
        %y = arith.addf %x, %a : !a
        scf.condition(%more) %i, %y : index, !a
      } do {
      ^bb0(%j: index, %z: !a):
        %k = arith.muli %j, %c2 : index
        scf.yield %k, %z : index, !a
      }"""
    check(body, [A], A * 6)


@pytest.mark.parametrize("writable", ["a", ""])
def test_a_required_destination_is_copied_to_if_need_be(writable):
    x = floats(20, 20)
    body = """%e = tensor.empty() : !a
      %t = linalg.transpose ins(%a : !a) outs(%e : !a) permutation = [1, 0]
      %r = bufferization.materialize_in_destination %t in %a : (!a, !a) -> !a
      %s = tensor.cast %a : !a to !a"""
    given = x.copy()
    new, old = tw.compile(tw.parse(function(body, [x], [x, x], writable)))(given)
    np.testing.assert_array_equal([new, old, given], [x.T, x, x.T if writable else x])
    assert np.shares_memory(new, given) == bool(writable)
