"""One piece of code serves a bucket of sizes, and its padding reaches no result."""

import numpy as np
import pytest
import scipy.sparse

import tensorweld as tw
from support.linalg import dense, floats, function, generic
from support.onnx_text import count_compiles

VECTOR, MATRIX, SPARSE = "tensor<?xf32>", "tensor<?x?xf32>", "tensor<?x?xf32, #csr>"
LENGTH = "%n = tensor.dim %a, %c0 : !a\n"


@pytest.fixture
def sweep(monkeypatch):
    """Checks calls that must share one compile, and then any others."""
    compiles = count_compiles(monkeypatch)

    def run(text, expected, shared, others=()):
        executable = tw.compile(tw.parse(text), checked=True)
        for at, arguments in enumerate([*shared, *others]):
            wanted = expected(*arguments)
            (result,) = executable(*arguments)
            assert result.shape == wanted.shape
            np.testing.assert_allclose(dense(result), dense(wanted), rtol=1e-4, atol=1e-4)
            assert at >= len(shared) or len(compiles) == 1
        return executable

    return run


def test_a_matmul_with_three_dynamic_loops(sweep):
    body = f"""{LENGTH} %m = tensor.dim %b, %c1 : !b
      %e = tensor.empty(%n, %m) : !r
      %o = linalg.fill ins(%zero : f32) outs(%e : !r) -> !r
      %r = linalg.matmul ins(%a, %b : !a, !b) outs(%o : !r) -> !r"""
    shapes = [(2, 3, 4), (64, 2, 63), (5, 64, 2), (7, 7, 7), (65, 1, 2), (3, 0, 2)]
    calls = [(floats(m, k), floats(k, n, seed=1)) for m, k, n in shapes]
    executable = sweep(function(body, [MATRIX] * 2, [MATRIX]), np.matmul, calls[:4], calls[4:])
    with pytest.raises(tw.ArgumentError, match=r"<input>:\d+:.*operand 1 is f32\[5,6\].* 4 trips"):
        executable(floats(3, 4), floats(5, 6))


def test_sizes_from_an_integer_argument(sweep):
    body = f"""{LENGTH} %half = arith.ceildivui %b, %c2 : index
      %part = tensor.extract_slice %a[1] [%half] [2] : !a to !r
      %r = tensor.pad %part low[%b] high[1] {{ ^bb0(%i: index): tensor.yield %zero : f32 }}
        : !r to !r"""
    calls = [(floats(n), k) for n, k in [(30, 8), (64, 40), (50, 10), (9, 0), (2, 1), (99, 65)]]

    def expected(x, k):
        return np.pad(x[1 : k + 1 : 2], (k, 1))

    executable = sweep(function(body, [VECTOR, "index"], [VECTOR]), expected, calls[:3], calls[3:])
    with pytest.raises(tw.ArgumentError, match=r"positions 1 to 9 are outside axis 0 of f32\[7\]"):
        executable(floats(7), 10)


TILE = """%size = affine.min affine_map<(i)[n, t] -> (t, n - i)>(%i)[%n, %tile]
  %x = tensor.extract_slice %a[%i] [%size] [1] : !a to !a
  %old = tensor.extract_slice %all[%i] [%size] [1] : !a to !a
  %y = linalg.softmax dimension(0) ins(%x : !a) outs(%old : !a) -> !a
"""


def by_tiles(x, tile):
    parts = [np.exp(x[at : at + tile]) for at in range(0, len(x), tile)]
    return np.concatenate([x[:0], *(part / part.sum() for part in parts)])


def test_a_loop_has_a_ragged_last_tile(sweep):
    body = f"""{LENGTH} %tile = arith.constant 5 : index
      %r = scf.for %i = %c0 to %n step %tile iter_args(%all = %a) -> !a {{ {TILE}
        %new = tensor.insert_slice %y into %all[%i] [%size] [1] : !a into !a
        scf.yield %new : !a }}"""
    calls = [(floats(n),) for n in (7, 2, 5, 60, 61, 64, 0, 1, 65, 512)]
    sweep(function(body, [VECTOR], [VECTOR]), lambda x: by_tiles(x, 5), calls[:6], calls[6:])


@pytest.mark.parametrize(
    ("loop", "tile"),
    [
        ("(%i) = (0) to (%n) step (%tile) shared_outs(%all = %a) -> !a {", "arith.constant 5"),
        (
            "(%t) in (3) shared_outs(%all = %a) -> !a { %i = arith.muli %t, %tile : index",
            "arith.ceildivsi %n, %c3",
        ),
    ],
    ids=["tile sizes", "threads"],
)
def test_a_forall_has_a_ragged_last_tile(sweep, loop, tile):
    body = f"""{LENGTH} %tile = {tile} : index
      %r = scf.forall {loop} {TILE}
        scf.forall.in_parallel {{
          tensor.parallel_insert_slice %y into %all[%i] [%size] [1] : !a into !a }} }}"""

    def expected(x):
        return by_tiles(x, 5 if "constant" in tile else -(-len(x) // 3))

    calls = [(floats(n),) for n in (20, 21, 22, 64, 5, 65)]
    sweep(function(body, [VECTOR], [VECTOR]), expected, calls[:4], calls[4:])


def test_a_convolution_and_a_merge(sweep):
    body = f"""{LENGTH} %w = tensor.dim %a, %c1 : !a
      %rows = arith.subi %n, %c2 : index  %columns = arith.subi %w, %c1 : index
      %o = tensor.splat %zero[%rows, %columns] : !a
      %y = linalg.conv_2d ins(%a, %b : !a, !b) outs(%o : !a) -> !a
      %r = tensor.collapse_shape %y [[0, 1]] : !a into !r"""

    def expected(x, kernel):
        windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape)
        return (windows * kernel).sum((2, 3)).ravel()

    calls = [(floats(*x), floats(3, 2)) for x in [(9, 7), (64, 64), (5, 33), (3, 2), (65, 4)]]
    sweep(function(body, [MATRIX, floats(3, 2)], [VECTOR]), expected, calls[:3], calls[3:])


def test_an_assertion_on_data_sees_no_padding(sweep):
    positive = """%ok = arith.cmpf ogt, %x, %zero : f32  cf.assert %ok, "positive"
      %v = math.sqrt %x : f32 linalg.yield %v : f32"""
    text = function(generic("i | i", "a", "a", positive), [VECTOR], [VECTOR])
    executable = sweep(text, np.sqrt, [(abs(floats(n)),) for n in (2, 9, 64)])
    with pytest.raises(tw.ArgumentError, match=r"fails: positive; the value tested is -2"):
        executable(np.float32([1, 4, -2]))


def test_a_writable_argument_stays_exact():
    body = "%r = linalg.add ins(%a, %b : !a, !b) outs(%a : !a) -> !a"
    executable = tw.compile(tw.parse(function(body, [VECTOR] * 2, [VECTOR], writable="a")))
    x = floats(9)
    assert np.shares_memory(executable(x, floats(9))[0], x)
    np.testing.assert_array_equal(x, 2 * floats(9))


def csr(rows, columns, entries, seed=0):
    density = entries / (rows * columns)
    return scipy.sparse.random_array(
        (rows, columns), density=density, format="csr", dtype=np.float32, rng=seed
    )


@pytest.mark.parametrize("rows", [9, 70], ids=["scattered", "by rows"])
def test_a_sparse_matrix_of_any_shape_and_entries(sweep, rows):
    body = "%r = linalg.matvec ins(%a, %b : !a, !b) outs(%c : !c) -> !c"
    sizes = [(rows, 8, 20), (rows + 3, 64, 64), (rows + 9, 2, 2), (rows, 8, 0), (1, 70, 65)]
    calls = [(csr(m, n, entries), floats(n), floats(m)) for m, n, entries in sizes]
    text = function(body, [SPARSE, VECTOR, VECTOR], [VECTOR])
    sweep(text, lambda a, x, y: y + a @ x, calls[:3], calls[3:])


def test_a_union_of_sparse_matrices(sweep):
    add = "%v = arith.addf %x, %y : f32 linalg.yield %v : f32"
    body = f"""{LENGTH} %m = tensor.dim %a, %c1 : !a  %e = tensor.empty(%n, %m) : !r
      {generic("i, j | i, j | i, j", "a b", "e:r", add)}"""
    sizes = [(7, 9, 20, 11), (30, 4, 2, 30), (5, 5, 9, 22), (9, 9, 0, 1), (20, 9, 64, 65)]
    calls = [(csr(m, n, first), csr(m, n, second, 1)) for m, n, first, second in sizes]
    sweep(function(body, [SPARSE] * 2, [SPARSE]), lambda a, b: a + b, calls[:3], calls[3:])
