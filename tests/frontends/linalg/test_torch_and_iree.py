"""What torch-mlir and IREE write around linalg: globals, the HAL's convention and their own ops."""

import numpy as np
import pytest
from scipy.special import softmax

import tensorweld as tw
from support.linalg import check, check_text, floats, function, generic

X = floats(3, 4)
VIEW, FENCE = "!hal.buffer_view", "!hal.fence"
IREE = f"""!t = tensor<?x4xf32>
module @module {{
  util.global private @w = dense_resource<w> : tensor<4xf32>
  util.global private @elsewhere = #flow.parameter.named<"model"::"b"> : tensor<4xf32>
  util.global private @twice : tensor<4xf32>
  util.initializer {{
    %w = util.global.load immutable @w : tensor<4xf32>
    %s = arith.addf %w, %w : tensor<4xf32>
    util.global.store %s, @twice : tensor<4xf32>
    util.return
  }}
  util.func public @main$async(%x: {VIEW}, %unread: {VIEW}, %wait: {FENCE}, %done: {FENCE})
      -> {VIEW} attributes {{inlining_policy = #util.inline.never, iree.abi.stub}} {{
    %d = hal.buffer_view.dim<%x : {VIEW}>[0] : index
    %n = util.assume.int %d<umin = 1, umax = 99> : index
    %t = hal.tensor.import wait(%wait) => %x "x" : {VIEW} -> !t {{%n}}
    %w = util.global.load @twice : tensor<4xf32>
    %y = linalg.broadcast ins(%w : tensor<4xf32>) outs(%t : !t) dimensions = [0]
    %z = arith.mulf %t, %y : !t
    %b = hal.tensor.barrier join(%z : !t) => %done : {FENCE}
    %v = hal.tensor.export %b : tensor<?x4xf32>{{%n}} -> {VIEW}
    util.return %v : {VIEW}
  }}
  util.func public @main(%x: {VIEW}, %unread: {VIEW}) -> {VIEW} attributes {{iree.abi.stub}} {{
    %none = util.null : {FENCE}
    %c0 = arith.constant 0 : index
    %forever = arith.constant -1 : i32
    %device = hal.devices.get %c0 : !hal.device
    %f = hal.fence.create device(%device : !hal.device) flags("None") : {FENCE}
    %r = util.call @main$async(%x, %unread, %none, %f)
      : ({VIEW}, {VIEW}, {FENCE}, {FENCE}) -> {VIEW}
    %status = hal.fence.await until([%f]) timeout_millis(%forever) flags("None") : i32
    util.return %r : {VIEW}
  }}
}}
{{-#
  dialect_resources: {{ builtin: {{ w: "0x04000000{np.float32([1, 2, 3, 4]).tobytes().hex()}" }} }}
#-}}"""


def test_the_calling_convention_of_iree_is_stripped():
    check_text(IREE, [X, X], [X * [2, 4, 6, 8]])
    with pytest.raises(tw.UnsupportedError, match=r":4:.*a constant must be"):
        tw.parse(IREE.replace("load @twice", "load @elsewhere"))


BESIDE = """module {
  ml_program.global private mutable @seed(dense<0> : tensor<i64>) : tensor<i64>
  memref.global "private" constant @table : memref<2xf32> = dense<[1.0, 2.0]>
  func.func private @helper(%a: tensor<3x4xf32>) -> tensor<3x4xf32> {
    %r = arith.negf %a : tensor<3x4xf32>
    return %r : tensor<3x4xf32>
  }
  func.func private @print(%m: memref<?xf32>) {
    vector.print str "} {"  // }
    return
  }
  func.func @forward(%a: tensor<3x4xf32>) -> tensor<3x4xf32> {
    %r = call @helper(%a) : (tensor<3x4xf32>) -> tensor<3x4xf32>
    return %r : tensor<3x4xf32>
  }
  module attributes {transform.with_named_sequence} {
    transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
      %m = transform.structured.match ops{["linalg.matmul"]} in %root
        : (!transform.any_op) -> !transform.any_op
      transform.yield
    }
  }
}"""


def test_only_what_the_entry_reaches_must_be_readable():
    np.testing.assert_array_equal(tw.compile(tw.parse(BESIDE), "reference")(X)[0], -X)
    with pytest.raises(tw.UnsupportedError, match=r":8:.*memref<\?xf32>"):
        tw.parse(BESIDE, function="print")
    for op in "arith.negf %a", "call @helper(%a)":  # The helper must not become the entry.
        with pytest.raises(tw.UnsupportedError, match=r"vector\.step is not"):
            tw.parse(BESIDE.replace(op, f"vector.step %r = {op}"))


STATE = """ml_program.global private mutable @total(dense<1.0> : tensor<3x4xf32>) : tensor<3x4xf32>
""" + function(
    """%old = ml_program.global_load @total : !a
    %r = arith.addf %old, %a : !a
    ml_program.global_store @total = %r : !a
    %n = arith.negf %a : !a
    %stored = hal.tensor.alias %n : !a to %a : !a""",
    [X],
    [X],
)


def test_each_executable_keeps_its_own_globals_from_call_to_call():
    module = tw.parse(STATE)
    for target in "cpu", "reference":
        executable, x = tw.compile(module, target), X.copy()
        np.testing.assert_array_equal(executable(x)[0], 1 + X)
        np.testing.assert_array_equal(x, -X)
        np.testing.assert_array_equal(executable(x)[0], 1 + X - X)
    with pytest.raises(tw.UnsupportedError, match="writes to a global"):
        tw.optimize(module)
    store = "ml_program.global_store @total = %r : !a"
    with pytest.raises(tw.UnsupportedError, match="in a loop or a branch"):
        tw.parse(STATE.replace(store, f"scf.for %i = %c0 to %c2 step %c1 {{ {store} }}"))


@pytest.mark.parametrize(
    ("inclusive", "combine", "wanted"),
    [
        ("true", "addf", X.cumsum(1)),
        ("false", "mulf", np.c_[X[:, 0], X[:, :3]].cumprod(1)),
        ("true", "subf", np.subtract.accumulate(X, 1)),
    ],
)
def test_scans(inclusive, combine, wanted):
    body = f"""%r, %s = tm_tensor.scan dimension(1) inclusive({inclusive})
      ins(%a : !a) outs(%a, %b : !a, !b) {{ ^bb0(%x: f32, %y: f32):
        %z = arith.{combine} %x, %y : f32  tm_tensor.yield %z : f32 }} -> !a, !b"""
    check(body, [X, X[:, 0].copy()], wanted, wanted[:, -1])


def test_sorts_keep_ties_in_order_and_selections_take_the_first():
    x, places = np.float32([[1, 3, 1, 3], [2, 2, 0, 2]]), np.int32([[0, 1, 2, 3]] * 2)
    order = np.argsort(-x, 1, kind="stable").astype(np.int32)

    def region(dialect, predicate, more=""):
        return f"""{{ ^bb0(%x: f32, %y: f32 {more}):
          %p = arith.cmpf {predicate}, %x, %y : f32  {dialect}.yield %p : i1 }}"""

    body = f"""%v, %r = tm_tensor.sort dimension(1) outs(%a, %b : !a, !b)
      {region("tm_tensor", "oge", ", %i: i32, %j: i32")} -> !a, !b
    %low = arith.constant dense<0xFF800000> : tensor<2x2xf32>
    %none = arith.constant dense<0> : !s
    %w, %s = iree_linalg_ext.topk dimension(1) ins(%a : !a) outs(%low, %none : tensor<2x2xf32>, !s)
      {region("iree_linalg_ext", "ogt")} -> tensor<2x2xf32>, !s
    %least = arith.constant dense<0xFF800000> : tensor<2xf32>
    %first = arith.constant dense<0> : !t
    %u, %t = iree_linalg_ext.arg_compare dimension(1) ins(%a : !a)
      outs(%least, %first : tensor<2xf32>, !t) index_base(%c5 : index)
      {region("iree_linalg_ext", "ogt")} -> tensor<2xf32>, !t"""
    check(body, [x, places], order, order[:, :2], order[:, 0] + 5)


@pytest.mark.parametrize(
    ("op", "updates", "indices"),
    [
        ("tm_tensor.scatter {dimension_map = array<i64: 0>}", (3, 1, 4), (3, 1)),
        ("iree_linalg_ext.scatter dimension_map = [0]", (3, 4), (3, 1)),
        ("iree_linalg_ext.scatter dimension_map = [0]", (3, 4), (3,)),
    ],
)
def test_a_scatters_body_takes_the_update_first(op, updates, indices):
    new, at = floats(3, 4, seed=1), np.int64([2, 0, 2])
    body = f"""%r = {op} unique_indices(false) ins(%b, %c : !b, !c) outs(%a : !a) {{
      ^bb0(%x: f32, %o: f32): %z = arith.subf %o, %x : f32  tm_tensor.yield %z : f32 }} -> !a
    %s = iree_linalg_ext.gather dimension_map = [0] ins(%a, %c : !a, !c) outs(%a : !a) -> !a"""
    wanted = X.copy()
    np.subtract.at(wanted, at, new)
    check(body, [X, new.reshape(updates), at.reshape(indices)], wanted, X[at])


def test_attention():
    q, k, v, mask = floats(2, 3, 4), floats(2, 5, 4), floats(2, 5, 4, seed=1), floats(3, 5) > -1
    maps = ", ".join(
        f"affine_map<(b, m, n, c, k) -> ({x})>"
        for x in ("b, m, c", "b, k, c", "b, k, n", "", "m, k", "b, m, n")
    )
    body = f"""%r = tm_tensor.attention ins(%a, %b, %c : !a, !b, !c) outs(%a : !a) -> !a
    %scale = arith.constant 0.25 : f32
    %s = iree_linalg_ext.attention <indexing_maps = [{maps}]>
      ins(%a, %b, %c, %scale, %d : !a, !b, !c, f32, !d) outs(%a : !a) {{
      ^bb0(%x: f32): %y = math.tanh %x : f32  iree_linalg_ext.yield %y : f32 }} -> !a"""
    scores = q @ k.swapaxes(1, 2)
    masked = np.where(mask, np.tanh(scores / 4), -np.inf)
    check(body, [q, k, v, mask], softmax(scores / 2, 2) @ v, softmax(masked, 2) @ v)


def test_complex_numbers():
    z = (X + 1j * floats(3, 4, seed=1)).astype(np.complex64)
    scalar = """%k = complex.constant [0.0 : f32, 2.0 : f32] : complex<f32>
      %m = complex.mul %x, %k : complex<f32>  %j = complex.conj %m : complex<f32>
      %v = complex.im %j : complex<f32>  linalg.yield %v : f32"""
    body = generic("i, j | i, j", "a", "b", scalar, elements=["complex<f32>", "f32"])
    body += """%w = arith.constant dense<[(1.0, 0.0), (0.0, 1.0), (2.0, -1.0), (0.5, 0.5)]>
      : tensor<4xcomplex<f32>>
    %o = arith.constant dense<(1.0, 0.0)> : tensor<3xcomplex<f32>>
    %p = linalg.matvec ins(%a, %w : !a, tensor<4xcomplex<f32>>) outs(%o : tensor<3xcomplex<f32>>)
      -> tensor<3xcomplex<f32>>
    %s = iree_tensor_ext.bitcast %p : tensor<3xcomplex<f32>> -> !s
    %u:2 = iree_linalg_ext.fft ins(%c1 : index) outs(%b, %b : !b, !b) : !b, !b
    %t = tensor.cast %u#0 : !b to !b"""
    product = (z @ [1, 1j, 2 - 1j, 0.5 + 0.5j] + 1).astype(np.complex64)
    pairs = X.reshape(3, 2, 2) @ np.float32([[1, 1], [1, -1]])
    check(body, [z, X], -2 * X, product.view(np.float32).reshape(3, 2), pairs.reshape(3, 4))
