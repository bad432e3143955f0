"""Single nodes against ONNX Runtime, in the forms that onnx's own node tests leave out."""

import os

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensorweld as tw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1):
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


def integers(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(*numbers):
    return np.array(numbers, np.float32)


def longs(*numbers):
    return np.array(numbers, np.int64)


def model_of(op_type, inputs, outputs=1, opset=21, fed=1, domain="", **attributes):
    """The first `fed` inputs are the model's, the others initializers, and None is absent."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    given = [(name, np.asarray(x)) for name, x in zip(names, inputs) if name]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given[:fed]
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in given[fed:]],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model.SerializeToString(), dict(given[:fed])


def run(op_type, *inputs, **settings):
    model, feeds = model_of(op_type, inputs, **settings)
    return tw.onnx.InferenceSession(model).run(None, feeds)


def case(op_type, *inputs, **settings):
    return pytest.param(op_type, inputs, settings, id=op_type)


def recurrent(op_type, gates, **settings):
    x, lengths = normal(5, 3, 4), np.array([5, 2, 4], np.int32)
    weights = normal(2, gates * 6, 4), normal(2, gates * 6, 6, scale=0.4), normal(2, gates * 12)
    states = [normal(2, 3, 6), normal(2, 3, 6), normal(2, 18)] if gates == 4 else [normal(2, 3, 6)]
    settings |= {"direction": "bidirectional", "hidden_size": 6, "outputs": 2 + (gates == 4)}
    return case(op_type, x, *weights, lengths, *states, **settings)


def quantized(dtype, *shape, channels=()):
    scale = np.asarray(RANDOM.uniform(0.01, 0.02, channels), np.float32)
    return integers(dtype, *shape), scale, integers(dtype, *channels) // 8


IMAGE = normal(2, 4, 9, 11)
WIDE = floats(-1e30, -89.2, -30, -1, -0.6, -1e-6, 0, 1e-20, 0.3, 1, 1.0001, 7, 89.2, 3e38, np.inf)
BOXES = np.sort(RANDOM.uniform(0, 8, (2, 40, 2, 2)), axis=2).reshape(2, 40, 4).astype(np.float32)
REGIONS = floats([0.3, 1, 7.7, 8.2], [-3, 2, 14, 5], [4, 4, 4.2, 4.1])
LENGTHS, WORDS = np.array([9, 4, 1, 6], np.int32), np.array([[1, 4, 8], [3, 7, 5]], np.int32)
RESULT = np.float32(0.031), np.uint8(20)
CONTRIB = {"domain": "com.microsoft"}

CASES = [
    *(case(name, WIDE) for name in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh")),
    *(case(name, WIDE[1:-2]) for name in ("Atanh", "Softplus", "Mish", "Selu", "Gelu")),
    case("Clip", IMAGE, opset=7, min=-0.5),
    case("Pow", np.arange(-3, 9, dtype=np.int32), floats(3), fed=2),
    case("Mod", integers(np.int16, 40), np.array([[7], [-5]], np.int16), fed=2),
    case("Cast", floats(-3.9, 200.5, 300), to=2),
    *(case(name, IMAGE, normal(11), **CONTRIB) for name in ("BiasGelu", "FastGelu")),
    case("QuickGelu", IMAGE, alpha=1.5, **CONTRIB),
    case("FusedMatMul", IMAGE, normal(2, 4, 5, 11), transB=1, alpha=0.3, **CONTRIB),
    case("FusedMatMul", normal(5, 2, 3), normal(2, 3, 4), transBatchA=1, fed=2, **CONTRIB),
    case("MatMul", normal(3, 1, 5, 7), normal(4, 7, 2), fed=2),
    case("MatMul", normal(7), normal(1, 3, 7, 2), fed=2),
    case("MatMul", normal(37, 150), normal(150, 139)),
    case("Gemm", normal(150, 9), normal(139, 150), normal(9, 1), transA=1, transB=1, beta=0.5),
    case("Einsum", normal(3, 4, 3), normal(1, 5), normal(5, 2), equation="iji,jk,kl->li", fed=3),
    case("Einsum", normal(2, 1, 3, 4), normal(1, 5, 4, 2), equation="...aB, ...Bc", fed=2),
    case("Det", normal(3, 6, 6)),
    case("Det", floats([0, 1, 2], [0, 3, 4], [0, 5, 7])),
    case("Softmax", IMAGE, opset=11, axis=2),
    case("Hardmax", IMAGE, opset=11),
    case("Clip", floats(np.inf, -np.inf, 1), opset=10, min=0.0),
    case("Clip", floats(np.inf, -np.inf, 1), None, np.float32(0)),
    case("Clip", np.float16([np.inf, -np.inf, 1])),
    case("Pow", floats(-1, -1, -2, 0), longs(2**24 + 1, -(2**31) - 1, 3, 0)),
    case("Pow", floats(-1, -1, -2, 0), longs(2**24 + 1, 2**24 + 2, -3, 0), fed=2),
    case("Pow", floats(-1, -2, 3), np.float64([2**24 + 1, 2 + 1e-10, 0.5])),
    case("Pow", np.int32([0, -1, 3]), longs(2**32, 2**32 + 1, 4), fed=2),
    case("ReduceMean", np.int32([2**30, 2**30, 2**30 + 3])),
    *(
        case(
            "Resize",
            IMAGE,
            floats(),
            floats(1, 1, 1, 2),
            opset=11,
            coordinate_transformation_mode="tf_half_pixel_for_nn",
            **mode,
        )
        for mode in ({"mode": "linear"}, {"nearest_mode": "ceil"})
    ),
    case("ReduceMean", integers(np.int16, 3, 7).astype(np.int32), opset=11, axes=[-1]),
    case("ReduceLogSumExp", IMAGE * 200, longs(1, 3), keepdims=0),
    case("ArgMin", integers(np.int8, 50, 3) // 64, select_last_index=1),
    case("TopK", np.round(IMAGE), longs(3), outputs=2, axis=2, largest=0),
    case("TopK", IMAGE, outputs=2, opset=9, k=2),
    case("CumSum", IMAGE, np.int32(-2), exclusive=1, reverse=1),
    case("BatchNormalization", IMAGE, *np.abs(normal(4, 4, 9, 11)), opset=7, spatial=0),
    case("GroupNormalization", IMAGE, normal(4), normal(4), num_groups=2),
    case("LRN", IMAGE, size=3, alpha=0.4, beta=0.6),
    case(
        "Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, dilations=[2, 3], pads=[1, 0, 2, 3]
    ),
    case("Conv", IMAGE, normal(4, 1, 4, 3), group=4, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("Conv", normal(1, 3, 40), normal(5, 3, 6), strides=[3], auto_pad="VALID"),
    case("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, strides=[2, 3]),
    case("ConvTranspose", IMAGE, normal(4, 1, 4, 3), strides=[2, 2], output_shape=[17, 22]),
    case("ConvTranspose", IMAGE, normal(4, 2, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, normal(4, 3, 4, 6), group=2, strides=[2, 3], pads=[1, 2, 0, 1]),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1, outputs=2),
    case("MaxPool", IMAGE, kernel_shape=[2, 3], pads=[1, 1, 0, 1], storage_order=1, outputs=2),
    case("AveragePool", IMAGE, kernel_shape=[4, 3], strides=[3, 3], pads=[1, 1, 1, 0], ceil_mode=1),
    case("LpPool", IMAGE, kernel_shape=[2, 3], p=3, auto_pad="SAME_UPPER"),
    case("Col2Im", normal(2, 12, 20), longs(8, 7), longs(2, 3), strides=[2, 1], pads=[1, 0, 0, 0]),
    case("Upsample", IMAGE, opset=7, scales=[1, 1, 2.0, 1.5]),
    case("Upsample", IMAGE, floats(1, 1, 2, 3), opset=9, mode="linear"),
    case("Resize", IMAGE, floats(1, 1, 0.6, 0.4), opset=10),
    case("Resize", IMAGE, floats(), floats(), longs(2, 4, 20, 5), opset=11, mode="cubic"),
    case("Resize", IMAGE, None, floats(0.3, 1.7), axes=[3, 2], mode="linear", antialias=1),
    case("Upsample", IMAGE, floats(1, 1, 1.2, 2.4), opset=9),
    case("Resize", IMAGE, None, floats(1, 1, 5 / 3, 1 / 3), nearest_mode="ceil"),
    case("Sum", *np.float16([[2048], [1], [1], [-2048]]), fed=4),
    case("RoiAlign", IMAGE, floats([7, 8, 1, 2]), longs(1), opset=16, mode="max"),
    case("GridSample", IMAGE, normal(2, 5, 6, 2), fed=2, padding_mode="reflection"),
    case("GridSample", IMAGE, normal(2, 5, 6, 2), fed=2, opset=16, mode="bicubic"),
    case("RoiAlign", IMAGE, REGIONS, longs(1, 0, 1), fed=3, output_height=2, output_width=3),
    case("RoiAlign", IMAGE, REGIONS, longs(1, 0, 1), opset=10, mode="max", sampling_ratio=2),
    case("NonMaxSuppression", BOXES, normal(2, 3, 40), longs(2**62), floats(0.2), floats(0), fed=2),
    recurrent("RNN", 1, activations=["LeakyRelu", "Tanh"], activation_alpha=[0.2]),
    recurrent("GRU", 3),
    recurrent("GRU", 3, linear_before_reset=1),
    recurrent("LSTM", 4, clip=1.5),
    recurrent("LSTM", 4, input_forget=1),
    case("DFT", normal(2, 10, 3, 2), np.int64(12), opset=17, inverse=1),
    case("STFT", normal(2, 50, 1), np.int64(7), normal(12)),
    case("QuantizeLinear", IMAGE, np.abs(normal(2, 4, 3, 11)) / 50, axis=2, block_size=4),
    case("DequantizeLinear", *quantized(np.int8, 3, 5, 4, channels=(4,)), axis=-1),
    case("DynamicQuantizeLinear", IMAGE, outputs=3),
    case(
        "MatMulInteger", integers(np.uint8, 2, 19, 70), integers(np.int8, 70, 37) // 2, np.uint8(9)
    ),
    case("MatMulInteger", *integers(np.uint8, 2, 33, 33), None, integers(np.uint8, 33), fed=2),
    case(
        "QLinearConv",
        *quantized(np.uint8, 2, 4, 6, 7),
        *quantized(np.uint8, 6, 2, 3, 3, channels=(6,))[:2],
        np.full(6, 120, np.uint8),
        *(np.float32(0.11), np.uint8(128), integers(np.int16, 6).astype(np.int32)),
        group=2,
        pads=[1, 1, 1, 1],
    ),
    case("QLinearAdd", *quantized(np.uint8, 3, 9), *quantized(np.uint8, 9), *RESULT, **CONTRIB),
    case("QLinearGlobalAveragePool", *quantized(np.uint8, 2, 5, 3, 3), *RESULT, **CONTRIB),
    case("QLinearLeakyRelu", *quantized(np.uint8, 30), *RESULT, alpha=0.3, **CONTRIB),
    case(
        "QLinearConcat",
        *RESULT,
        *quantized(np.uint8, 4),
        *quantized(np.uint8, 3),
        axis=0,
        fed=0,
        **CONTRIB,
    ),
    case("QGemm", *quantized(np.uint8, 3, 70), *quantized(np.uint8, 9, 70), transB=1, **CONTRIB),
    case(
        "DynamicQuantizeMatMul",
        IMAGE,
        *quantized(np.uint8, 11, 5, channels=(5,)),
        normal(5),
        **CONTRIB,
    ),
    case(
        "FusedGemm",
        normal(3, 4),
        normal(4, 5),
        activation="LeakyRelu",
        activation_alpha=0.2,
        **CONTRIB,
    ),
    case(
        "FusedConv",
        IMAGE,
        normal(3, 4, 2, 2),
        normal(3),
        activation="Clip",
        activation_params=[0.0, 2.0],
        **CONTRIB,
    ),
    case(
        "Attention",
        IMAGE[0],
        normal(11, 20, scale=0.3),
        normal(20),
        LENGTHS,
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 8],
        **CONTRIB,
    ),
    case(
        "EmbedLayerNormalization",
        WORDS,
        WORDS % 2,
        *normal(3, 9, 8),
        *normal(2, 8),
        (WORDS < 5).astype(np.int32),
        outputs=3,
        **CONTRIB,
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "settings"), CASES)
def test_a_node_agrees_with_onnx_runtime(op_type, inputs, settings):
    model, feeds = model_of(op_type, inputs, **settings)
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    for got, wanted in zip(run(op_type, *inputs, **settings), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=3e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_attention_of_opset_23_broadcasts_a_mask_over_the_keys():
    operands, mask = normal(3, 1, 2, 5, 4), normal(5, 1)
    (whole,) = run("Attention", *operands, mask.repeat(5, 1), opset=23)
    np.testing.assert_allclose(run("Attention", *operands, mask, opset=23)[0], whole, atol=1e-6)


def test_random_tensors_have_their_distributions():
    like = np.zeros(20_000, np.float32)
    (drawn,) = run("RandomNormalLike", like, mean=3.0, scale=2.0, seed=1.0)
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [3, 2], atol=0.05)
    (hits,) = run("Bernoulli", like + np.float32(0.3), seed=1.0)
    assert hits.mean() == pytest.approx(0.3, abs=0.02)
    (chosen,) = run("Multinomial", np.log(floats([0.1, 0.6, 0.3])), sample_size=like.size, seed=1.0)
    np.testing.assert_allclose(np.bincount(chosen[0]) / like.size, [0.1, 0.6, 0.3], atol=0.02)


def test_a_seed_chooses_the_stream():
    first, again, other = (run("RandomUniform", shape=[9], seed=s)[0] for s in (1.0, 1.0, 2.0))
    assert (first == again).all() and (first != other).all()


def test_dropout_in_training_is_refused():
    with pytest.raises(tw.UnsupportedError, match=r"Dropout.*training mode"):
        run("Dropout", IMAGE, np.float32(0.5), np.True_)


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        case("MatMul", normal(3, 1), normal(4, 2)),
        case("Conv", IMAGE, normal(2, 3, 3, 3)),
        case("Conv", IMAGE, normal(2, 4, 3, 3), strides=[0, 1]),
        case("Einsum", normal(2, 3), equation="ij->ik"),
        case("BatchNormalization", IMAGE, *normal(4, 5)),
        case("DequantizeLinear", integers(np.int8, 2, 3), normal(2)),
        case("TopK", IMAGE, longs(12), outputs=2),
        case("Resize", IMAGE),
    ],
)
def test_a_node_that_does_not_fit_its_inputs_is_named(op_type, inputs, settings):
    with pytest.raises(tw.Error, match=op_type):
        run(op_type, *inputs, **settings)


@pytest.mark.parametrize("length", [6, 70_000])
def test_a_half_softmax_rounds_each_step_but_its_sum_does_not_overflow(length):
    x = normal(2, length, scale=0.01 if length > 6 else 1).astype(np.float16)
    model, feed = model_of("Softmax", [x])
    (y,) = tw.onnx.InferenceSession(model).run(None, feed)
    terms = np.exp((x - x.max(1, keepdims=True)).astype(float)).astype(np.float16).astype(float)
    total = (terms.sum(1, keepdims=True) / 4).astype(np.float16).astype(float) * 4
    np.testing.assert_array_equal(y, (terms / total).astype(np.float16), strict=True)
