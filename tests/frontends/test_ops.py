"""Ops and spellings that no conformance case has, against NumPy and SciPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import tensorweld as tw
from support.stablehlo_text import assert_gives, main, numbers, on_both_targets, one_op, run
from tensorweld.ir import ops

f32, i32, i64 = np.float32, np.int32, np.int64
X, Y = numbers(2, 3), numbers(2, 3, seed=1)
CUBE = numbers(2, 3, 4)
SPD = np.array([[4, 2], [2, 10]], f32)

EXACT = {
    "broadcast": (
        one_op("broadcast", "f32[2,3]", "f32[4,2,3]", "broadcast_sizes = array<i64: 4>"),
        [X],
        [np.broadcast_to(X, (4, 2, 3))],
    ),
    "select on a scalar": (
        one_op("select", "i1[] f32[2,3] f32[2,3]", "f32[2,3]"),
        [False, X, Y],
        [Y],
    ),
    "clamp by scalars": (
        one_op("clamp", "f32[] f32[2,3] f32[]", "f32[2,3]"),
        [2, X, 4],
        [X.clip(2, 4)],
    ),
    "dot of matrices": (one_op("dot", "f32[2,3] f32[3,2]", "f32[2,2]"), [X, Y.T], [X @ Y.T]),
    "dot of vectors": (one_op("dot", "f32[3] f32[3]", "f32[]"), [X[0], Y[0]], [X[0] @ Y[0]]),
    "dot to a wider type": (
        one_op("dot", "i8[2] i8[2,1]", "i32[1]"),
        [[100, 100], [[100], [1]]],
        [i32([10100])],
    ),
    "cholesky lower": (
        one_op("cholesky", "f32[2,2]", "f32[2,2]", "lower = true"),
        [SPD],
        [f32([[2, 0], [1, 3]])],
    ),
    "cholesky upper": (one_op("cholesky", "f32[2,2]", "f32[2,2]"), [SPD], [f32([[2, 1], [0, 3]])]),
    "get_dimension_size": (
        one_op("get_dimension_size", "f32[2,3]", "i32[]", "dimension = 1"),
        [X],
        [i32(3)],
    ),
    "replica_id": (one_op("replica_id", "", "ui32[]"), [], [np.uint32(0)]),
    "partition_id": (one_op("partition_id", "", "ui32[]"), [], [np.uint32(0)]),
    "optimization_barrier": (
        one_op("optimization_barrier", "f32[2,3] i32[]", "f32[2,3] i32[]"),
        [X, 7],
        [X, i32(7)],
    ),
    "bitcast to narrower": (
        one_op("bitcast_convert", "f32[2,3]", "ui8[2,3,4]"),
        [X],
        [X.view(np.uint8).reshape(2, 3, 4)],
    ),
    "torch_index_select": (
        one_op(
            "torch_index_select", "f32[2,3,4] i32[2,1]", "f32[2,2,1,4]", "dim = 1, batch_dims = 0"
        ),
        [CUBE, [[2], [0]]],
        [CUBE[:, [[2], [0]]]],
    ),
    "batched torch_index_select": (
        one_op(
            "torch_index_select", "f32[2,3,4] i32[2,1]", "f32[2,3,1]", "dim = 2, batch_dims = 1"
        ),
        [CUBE, [[3], [1]]],
        [np.stack([CUBE[0, :, 3:], CUBE[1, :, 1:2]])],
    ),
    "dynamic_reshape": (
        one_op("dynamic_reshape", "f32[2,3] i64[2]", "f32[3,2]"),
        [X, [3, 2]],
        [X.reshape(3, 2)],
    ),
    "dynamic_iota": (
        one_op("dynamic_iota", "i64[1]", "i32[3]", "iota_dimension = 0"),
        [[3]],
        [i32([0, 1, 2])],
    ),
    "real_dynamic_slice": (
        one_op("real_dynamic_slice", "f32[2,3,4] i32[3] i32[3] i32[3]", "f32[1,2,2]"),
        [CUBE, [1, 0, 1], [2, 3, 3], [1, 2, 1]],
        [CUBE[1:, ::2, 1:3]],
    ),
    "dynamic_pad": (
        one_op("dynamic_pad", "f32[2,3] f32[] i64[2] i64[2] i64[2]", "f32[4,3]"),
        [X, -1, [1, -1], [0, 1], [1, 0]],
        [f32([[-1] * 3, [*X[0, 1:], -1], [-1] * 3, [*X[1, 1:], -1]])],
    ),
    "dynamic_gather": (
        one_op(
            "dynamic_gather",
            "f32[2,3] i32[3] i64[2]",
            "f32[3,2]",
            "dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0],"
            " start_index_map = [0], index_vector_dim = 1>",
        ),
        [X, [1, 0, 1], [1, 2]],
        [X[[1, 0, 1], :2]],
    ),
    "reversed window": (
        one_op(
            "convolution",
            "f32[1,1,3] f32[1,1,2]",
            "f32[1,1,2]",
            "dimension_numbers = #stablehlo.conv<[b, f, 0]x[o, i, 0]->[b, f, 0]>, window_reversal ="
            " array<i1: true>, feature_group_count = 1, batch_group_count = 1",
        ),
        [[[[1, 2, 3]]], [[[1, 10]]]],
        [f32([[[12, 23]]])],
    ),
    "reduce in a wider type": (
        one_op(
            "reduce",
            "i8[1,2,2] i8[]",
            "i32[1]",
            "dimensions = array<i64: 2, 1>",
            "{^bb0(%a: i32[], %b: i32[]): %c = stablehlo.add %a, %b : i32[]\n"
            "stablehlo.return %c : i32[]}",
        ),
        [[[[100, 100], [100, 100]]], 0],
        [i32([400])],
    ),
    "chlo.broadcast_subtract": (
        one_op("chlo.broadcast_subtract", "f32[2,1] f32[3]", "f32[2,3]"),
        [X[:, :1], Y[0]],
        [X[:, :1] - Y[0]],
    ),
    "chlo.broadcast_compare": (
        one_op(
            "chlo.broadcast_compare",
            "f32[2,3] f32[3]",
            "i1[2,3]",
            "comparison_direction = #chlo<comparison_direction LT>,"
            " broadcast_dimensions = array<i64: 1>",
        ),
        [X, Y[0]],
        [np.less(X, Y[0])],
    ),
    "chlo.constant_like": (
        one_op("chlo.constant_like", "f32[2,3]", "f32[2,3]", "value = 2.5 : f32"),
        [X],
        [np.full_like(X, 2.5)],
    ),
    "chlo.constant_like, complex and infinite": (
        one_op(
            "chlo.constant_like",
            "f32[2,3]",
            "c64[2,3]",
            "value = #complex.number<:f32 0x7FF0000000000000, 0.1> : complex<f32>",
        ),
        [X],
        [np.full(X.shape, complex(np.inf, 0.1), np.complex64)],
    ),
    "chlo.is_neg_inf": (
        one_op("chlo.is_neg_inf", "f32[3]", "i1[3]"),
        [[np.inf, -np.inf, np.nan]],
        [[False, True, False]],
    ),
    "chlo.scan": (
        one_op(
            "chlo.scan",
            "f32[2,3] f32[2]",
            "f32[2,3] f32[2]",
            "dimension = 1, is_reverse = true, operandSegmentSizes = array<i32: 1, 1>,"
            " resultSegmentSizes = array<i32: 1, 1>",
            "{^bb0(%x: f32[2], %sum: f32[2]): %c = stablehlo.subtract %sum, %x : f32[2]\n"
            "stablehlo.return %c, %c : f32[2], f32[2]}",
        ),
        [X, [0, 0]],
        [-X[:, ::-1].cumsum(1)[:, ::-1], -X.sum(1)],
    ),
    "chlo.mulhi": (one_op("chlo.mulhi", "i32[] i32[]", "i32[]"), [-(2**30), 20], [i32(-5)]),
    "chlo.ragged_dot": (
        one_op(
            "chlo.ragged_dot",
            "f32[3,3] f32[2,3,4] i32[2]",
            "f32[3,4]",
            "ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_contracting_dimensions = [1],"
            " rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0],"
            " rhs_group_dimensions = [0]>",
        ),
        [numbers(3, 3), CUBE, [1, 2]],
        [np.concatenate([numbers(3, 3)[:1] @ CUBE[0], numbers(3, 3)[1:] @ CUBE[1]])],
    ),
    "chlo.conj": (one_op("chlo.conj", "c64[]", "c64[]"), [1 + 2j], [np.complex64(1 - 2j)]),
    "chlo.square": (one_op("chlo.square", "f32[2,3]", "f32[2,3]"), [X], [X * X]),
}

ROUNDED = {
    "logistic": (one_op("logistic", "f32[2,3]", "f32[2,3]"), [X], [scipy.special.expit(X)]),
    "tan": (one_op("tan", "f32[2,3]", "f32[2,3]"), [X], [np.tan(X)]),
    "chlo.acos": (one_op("chlo.acos", "f32[2,3]", "f32[2,3]"), [X / 8], [np.arccos(X / 8)]),
    "chlo.broadcast_zeta": (
        one_op("chlo.broadcast_zeta", "f32[] f32[2,3]", "f32[2,3]"),
        [3, X],
        [scipy.special.zeta(f32(3), X)],
    ),
}


@on_both_targets
@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_op(name, target):
    assert_gives(*(EXACT | ROUNDED)[name], target, exact=name in EXACT)


@pytest.mark.parametrize(
    "config",
    ["abc,cb->ba", "abc,db", "...c,dc->d...", "abc,de->e", "aab,bc->ac", "abc->ca", "aba->b"],
)
def test_einsum(config):
    extent = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 2}
    terms = config.partition("->")[0].replace("...", "ab").split(",")
    xs = [numbers(*[extent[label] for label in term], seed=at) for at, term in enumerate(terms)]
    expected = np.einsum(config, *xs)
    types = [f"f32[{','.join(map(str, x.shape))}]" for x in (*xs, expected)]
    name = "einsum" if len(xs) == 2 else "unary_einsum"
    text = one_op(name, " ".join(types[:-1]), types[-1], f'einsum_config = "{config}"')
    assert_gives(text, xs, [expected], "reference")


def test_an_einsum_that_does_not_fit_is_refused():
    with pytest.raises(tw.ShapeError, match="'ab,bc->ac' does not fit"):
        run(one_op("einsum", "f32[2,3] f32[2,3]", "f32[2,3]", 'einsum_config = "ab,bc->ac"'), X, X)


@on_both_targets
def test_batch_normalization(target):
    x, gradient = CUBE.astype(float), numbers(2, 3, 4, dtype=float, seed=3)
    scale, offset = np.array([1.0, -2, 3]), np.array([0.5, 0, -1])
    attributes, cube = "epsilon = 0.25 : f32, feature_index = 1", "f64[2,3,4]"

    def normalize(x, scale=scale, offset=offset):
        deviation = np.sqrt(x.var((0, 2), keepdims=True) + 0.25)
        return (x - x.mean((0, 2), keepdims=True)) / deviation * scale[:, None] + offset[:, None]

    def slopes(function, at):
        steps = np.eye(at.size).reshape(-1, *at.shape) * 1e-4
        changes = [((function(at + h) - function(at - h)) * gradient).sum() for h in steps]
        return np.reshape(changes, at.shape) / 2e-4

    statistics = [x.mean((0, 2)), x.var((0, 2))]
    text = one_op("batch_norm_training", cube + " f64[3]" * 2, cube + " f64[3]" * 2, attributes)
    assert_gives(text, [x, scale, offset], [normalize(x), *statistics], target, exact=False)
    text = one_op("batch_norm_inference", cube + " f64[3]" * 4, cube, attributes)
    assert_gives(text, [x, scale, offset, *statistics], [normalize(x)], target, exact=False)
    operands = f"{cube} f64[3] f64[3] f64[3] {cube}"
    text = one_op("batch_norm_grad", operands, cube + " f64[3]" * 2, attributes)
    of_x, of_scale, of_offset = run(text, x, scale, *statistics, gradient, target=target)
    np.testing.assert_allclose(of_x, slopes(normalize, x), atol=1e-6)
    np.testing.assert_allclose(of_scale, slopes(lambda s: normalize(x, s), scale), atol=1e-6)
    np.testing.assert_allclose(of_offset, gradient.sum((0, 2)))


@on_both_targets
@pytest.mark.parametrize("through", ["%a", "%looped"])
def test_map(through, target):
    body = f"""
      %y = "stablehlo.map"(%x, %x) ({{
      ^bb0(%a: f32[], %b: f32[]):
        %two = stablehlo.constant dense<2.0> : f32[]
        %looped = stablehlo.optimization_barrier %a : f32[]
        %c = stablehlo.multiply {through}, %two : f32[]
        %d = stablehlo.add %c, %s : f32[]
        %e = stablehlo.multiply %d, %b : f32[]
        stablehlo.return %e : f32[]
      }}) {{dimensions = array<i64: 0, 1>}} : (f32[2,3], f32[2,3]) -> f32[2,3]
      return %y : f32[2,3]"""
    assert_gives(
        main("%x: f32[2,3], %s: f32[]", "f32[2,3]", body), [X, 5], [(2 * X + 5) * X], target
    )


@on_both_targets
def test_scalar_bodies_may_use_outer_values(target):
    body = """
      %zero = stablehlo.constant dense<0.0> : f32[]
      %capped = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (f32[4], f32[]) -> f32[]
       reducer(%a: f32[], %b: f32[]) {
        %sum = stablehlo.add %a, %b : f32[]
        %c = stablehlo.minimum %sum, %s : f32[]
        stablehlo.return %c : f32[]
      }
      %sorted = "stablehlo.sort"(%x) ({
      ^bb0(%a: f32[], %b: f32[]):
        %left = stablehlo.remainder %a, %s : f32[]
        %right = stablehlo.remainder %b, %s : f32[]
        %less = stablehlo.compare LT, %left, %right : (f32[], f32[]) -> i1[]
        stablehlo.return %less : i1[]
      }) : (f32[4]) -> f32[4]
      return %capped, %sorted : f32[], f32[4]"""
    text = main("%x: f32[4], %s: f32[]", "f32[], f32[4]", body)
    assert_gives(text, [[4, 5, 2, 6], 5], [f32(5), f32([5, 6, 2, 4])], target)


@on_both_targets
def test_quantized_ops_become_arithmetic(target):
    quantized = "tensor<4x!quant.uniform<i8:f32, 0.5:3>>"
    body = f"""
      %q = stablehlo.uniform_quantize %x : (f32[4]) -> {quantized}
      %twice = stablehlo.add %q, %q : {quantized}
      %y = stablehlo.uniform_dequantize %twice : ({quantized}) -> f32[4]
      return %y, %q : f32[4], {quantized}"""
    expected = [f32([2, -3, 0, 62]), np.int8([5, 0, 3, 127])]
    text = main("%x: f32[4]", f"f32[4], {quantized}", body)
    assert_gives(text, [[1.1, -1.4, 0, 1000]], expected, target)


def test_chlo_ops_that_have_nodes_stay_whole():
    for name, node in [("erf", ops.Erf), ("lgamma", ops.Lgamma), ("digamma", ops.Digamma)]:
        region = tw.parse(one_op(f"chlo.{name}", "f32[3]", "f32[3]")).graph().main
        assert region.results == (node(region.params[0]),)


def test_shardings_mean_nothing_on_one_device():
    body = """
      %a = sdy.sharding_constraint %x <@mesh, [{"d"}, {}]> : f32[2,3]
      %b = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{replicated}"}
        : (f32[2,3]) -> f32[2,3]
      return %b : f32[2,3]"""
    text = main("%x: f32[2,3]", "f32[2,3]", body, 'sdy.mesh @mesh = <["d"=2]>')
    assert_gives(text, [X], [X], "reference")


ELEMENT_TYPES = {
    "i1": np.bool_,
    "i4": ml_dtypes.int4,
    "ui4": ml_dtypes.uint4,
    "ui64": np.uint64,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f64": np.float64,
    "c64": np.complex64,
    "c128": np.complex128,
}


@pytest.mark.parametrize("count", [1, 64, 300])
@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_constants_keep_every_bit(name, count):
    """Random bits include NaN payloads, subnormals and negative zero."""
    dtype = np.dtype(ELEMENT_TYPES[name])
    limit = {"i1": 2, "i4": 16, "ui4": 16, "f4E2M1FN": 16}.get(name, 256)
    data = np.random.default_rng(count).integers(0, limit, count * dtype.itemsize, np.uint8)
    elements = str(data.tolist()) if name == "i1" else f'"0x{data.tobytes().hex()}"'
    shape = f"{name}[{count}]"
    body = f"%c = stablehlo.constant dense<{elements}> : {shape}\nreturn %c : {shape}"
    (result,) = run(main("", shape, body))
    assert (result.dtype, result.tobytes()) == (dtype, data.tobytes())


def test_a_huge_splat_takes_no_memory():
    shape = "bf16[1000000,1000000]"
    text = main("", shape, f"%c = stablehlo.constant dense<1.5> : {shape}\nreturn %c : {shape}")
    (result,) = tw.parse(text).graph().main.results
    assert isinstance(result, ops.Splat)
    assert result.value == 1.5


def test_constants_in_resources():
    body = "%c = stablehlo.constant dense_resource<w> : f32[2,3]\nreturn %c : f32[2,3]"
    blob = f'{{-# dialect_resources: {{ builtin: {{ w: "0x04000000{X.tobytes().hex()}" }} }} #-}}'
    assert_gives(main("", "f32[2,3]", body, blob), [], [X], "reference")
    with pytest.raises(tw.UnsupportedError, match=r"<input>:2:\d+: .* no dense data.*__elided__"):
        run(main("", "f32[2,3]", body.replace("<w>", "<__elided__>")))
