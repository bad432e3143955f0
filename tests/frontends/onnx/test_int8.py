"""Quantized models run on their bytes, and all that ONNX Runtime's quantizer writes is read."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tensorweld as tw
from support.contrib import Draft, integers, normal, oracle
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.frontends import onnx as frontend
from tensorweld.ir import ops
from tensorweld.ir.types import F32


def operand_types(proto):
    nodes = frontend.parse(proto).graph().main.all_nodes()
    products = (x for x in nodes if isinstance(x, ops.Dot | ops.Convolution | ops.QuantizedDot))
    return {x.dtype for product in products for x in product.inputs[:2]}


def extremes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).choice([limits.min, limits.max], shape).astype(dtype)


def dequantized(draft, codes, dtype, channels=(), axis=0):
    """Scales are powers of two, so that the float model is exact too."""
    scales = np.asarray(2.0 ** integers(-3, 1, *channels, dtype=np.int8), np.float32)
    zeros = np.asarray(integers(1, 127, *channels, dtype=dtype))
    return draft.node("DequantizeLinear", codes, scales, zeros, axis=axis)


@pytest.mark.parametrize(
    ("op", "left", "right", "kernel", "axis", "attributes"),
    [
        ("Conv", "u1", "i1", (20, 6, 3, 3), 0, {"pads": [1, 0, 2, 1], "strides": [1, 2]}),
        ("Conv", "i1", "u1", (4, 3, 3, 2), 0, {"group": 2, "pads": [2] * 4, "dilations": [2, 1]}),
        ("ConvTranspose", "u1", "i1", (6, 4, 3, 4), 1, {"group": 2, "strides": [2, 2]}),
        ("MatMul", "u1", "u1", (2, 6, 9, 17), 3, {}),
        ("MatMul", "i1", "i1", (9, 17), 1, {}),
    ],
)
def test_dequantized_bytes_are_multiplied_exactly(op, left, right, kernel, axis, attributes):
    draft = Draft()
    x = dequantized(draft, draft.input(extremes(left, 2, 6, 7, 9)), left)
    w = dequantized(draft, extremes(right, *kernel), right, kernel[axis : axis + 1], axis)
    y = draft.node(op, x, w, **attributes)
    assert F32 not in operand_types(draft.model(y))
    draft.assert_agrees(y, "cpu", tolerance=0)


def test_a_depthwise_convolution_of_bytes_is_exact():
    draft = Draft()
    x, w = draft.input(extremes("u1", 1, 16, 7, 9)), extremes("u1", 16, 1, 5, 5)
    y = draft.node(
        "ConvInteger", x, w, np.array(255, "u1"), np.array(3, "u1"), group=16, pads=[2] * 4
    )
    draft.assert_agrees(y, "cpu", tolerance=0)


def test_bytes_are_followed_through_views_and_pools():
    draft, step, origin = Draft(), np.array(0.37, np.float32), np.array(7, np.uint8)
    x = draft.node("DequantizeLinear", draft.input(extremes("u1", 3, 2, 6, 6)), step, origin)
    x = draft.node("Flatten", draft.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4))
    again = draft.node("QuantizeLinear", x, step, origin)
    nodes = frontend.parse(draft.model(again)).graph().main.all_nodes()
    assert all(type_.dtype is not F32 for node in nodes for type_ in node.types)
    w = draft.node("Transpose", dequantized(draft, extremes("i1", 72, 5), "i1", (5,), 1))
    y = draft.node("Gemm", x, w, normal(5), transB=1, alpha=0.5)
    assert F32 not in operand_types(draft.model(y))
    draft.assert_agrees([again, y, draft.node("QuantizeLinear", x, np.array(2 * step), origin)])


@pytest.mark.parametrize(
    ("length", "channels", "scale"), [(8, (8,), 1), (8, (), -1), (40000, (), 1)]
)
def test_scales_along_the_sum_and_sums_that_could_overflow_stay_floats(length, channels, scale):
    draft, scales = Draft(), np.full(channels, scale, np.float32)
    a, b = (
        draft.node(
            "DequantizeLinear", draft.input(np.full(shape, 255, np.uint8)), scales, axis=axis
        )
        for shape, axis in (((2, length), 1), ((length, 3), 0))
    )
    y = draft.node("MatMul", a, b)
    assert operand_types(draft.model(y)) == {F32}
    np.testing.assert_allclose(draft.ours(y)[0], length * 255.0**2, rtol=1e-6)


def image_network(draft):
    x = draft.node("Conv", draft.input(normal(2, 3, 12, 12)), normal(16, 3, 3, 3), normal(16))
    x = draft.node("MaxPool", draft.node("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    y = draft.node("Conv", x, normal(16, 16, 3, 3) / 12, pads=[1] * 4)
    x = draft.node("Add", draft.node("LeakyRelu", y), x)
    y = draft.node("Mul", x, draft.node("Sigmoid", y))
    x = draft.node("Where", draft.input(normal(2, 16, 5, 5) > 0), x, y)
    x = draft.node("Pad", x, np.array([0, 0, 1, 0, 0, 0, 0, 1]))
    x = draft.node("Resize", x, None, np.array([1, 1, 2, 2], np.float32))
    x = draft.node("AveragePool", x, kernel_shape=[3, 3], strides=[3, 3])
    x = draft.node(
        "Concat", *draft.node("Split", x, outputs=2, axis=1, num_outputs=2)[::-1], axis=1
    )
    x = draft.node("Flatten", draft.node("GlobalAveragePool", x))
    x = draft.node("MatMul", draft.node("Gemm", x, normal(16, 9) / 8, normal(9)), normal(9, 5) / 8)
    return [x, draft.node("Softmax", x)]


def text_network(draft):
    ids, mask = draft.input(integers(0, 20, 2, 5, dtype="i4")), draft.input(np.ones((2, 5), "i4"))
    tables = normal(20, 8), normal(6, 8), normal(20, 8, seed=1), normal(8), normal(8, seed=1)
    x, ends = draft.node("ms.EmbedLayerNormalization", ids, ids, *tables, mask, outputs=2)
    operands = x, normal(8, 24) / 3, normal(24), ends, draft.input(normal(2, 2, 2, 0, 4))
    x, present = draft.node("ms.Attention", *operands, outputs=2, num_heads=2, unidirectional=1)
    weights = normal(2, 16, 8), normal(2, 16, 4), normal(2, 32)
    x = draft.node("Cast", x, to=TensorProto.FLOAT)  # The quantizer must know its type.
    y = draft.node("LSTM", x, *weights, outputs=3, hidden_size=4, direction="bidirectional")
    return [present, *y, draft.node("Conv", y[0], normal(3, 2, 2, 2), pads=[1] * 4)]


def quantized_by_onnxruntime(network, form, folder, **options):
    """Weights have 7 bits, with which ONNX Runtime's sums cannot saturate on AVX2."""
    from onnxruntime import quantization

    draft, source, result = Draft(), folder / "float.onnx", folder / "bytes.onnx"
    proto = draft.model(network(draft), opset=21)
    for output in proto.graph.output:
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
    onnx.save(proto, source)

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([draft.feed])

        def get_next(self):
            return next(self.feeds, None)

    extra = {"ForceQuantizeNoInputCheck": True, "DefaultTensorType": TensorProto.FLOAT}
    options |= {"reduce_range": True, "extra_options": extra}
    if form == "dynamic":
        quantization.quantize_dynamic(source, result, **options)
    else:
        quantization.quantize_static(
            source, result, Reader(), quantization.QuantFormat[form], **options
        )
    return onnx.load(result), draft.feed


def assert_agrees_within(steps, proto, feed, target):
    ours = tw.onnx.InferenceSession(proto, target=target).run(None, feed)
    for got, wanted in zip(ours, oracle(proto.SerializeToString()).run(None, feed), strict=True):
        span = max(wanted.max(), 1) - min(wanted.min(), 0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=steps * span / 255, strict=True)


@pytest.mark.parametrize(
    ("form", "activations", "target", "expected"),
    [
        ("QDQ", "QInt8", "cpu", "DequantizeLinear"),
        ("QOperator", "QUInt8", "cpu", "QLinearSoftmax QLinearWhere QLinearConv QGemm"),
        ("QOperator", "QInt8", "reference", "QLinearSoftmax QLinearAveragePool QLinearMul"),
    ],
)
def test_statically_quantized_models(form, activations, target, expected, tmp_path):
    from onnxruntime.quantization import QuantType

    options = {"activation_type": QuantType[activations], "per_channel": True}
    proto, feed = quantized_by_onnxruntime(image_network, form, tmp_path, **options)
    assert set(expected.split()) <= {node.op_type for node in proto.graph.node}
    assert F32 not in operand_types(proto)
    assert_agrees_within(1.01, proto, feed, target)


@pytest.mark.parametrize(("per_channel", "target"), [(False, "reference"), (True, "cpu")])
def test_dynamically_quantized_models(per_channel, target, tmp_path):
    proto, feed = quantized_by_onnxruntime(
        text_network, "dynamic", tmp_path, per_channel=per_channel
    )
    expected = {"QEmbedLayerNormalization", "QAttention", "DynamicQuantizeLSTM", "ConvInteger"}
    assert expected <= {node.op_type for node in proto.graph.node}
    assert_agrees_within(0.01, proto, feed, target)


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, 1), (13, -1)])
def test_a_quantized_softmax_takes_the_axes_of_its_opset(opset, axis):
    draft, zero = Draft(), np.array(0, np.uint8)
    scales = np.array(0.02, np.float32), zero, np.array(1 / 256, np.float32), zero
    x = draft.input(integers(0, 256, 2, 3, 4))
    y = draft.node("ms.QLinearSoftmax", x, *scales, axis=axis, opset=opset)
    assert np.abs(draft.ours(y)[0].astype(int) - draft.theirs(y)[0]).max() <= 1


def test_attention_takes_a_past():
    draft = Draft()
    operands = draft.input(normal(2, 3, 8)), normal(8, 24) / 3, normal(24), None
    past = draft.input(normal(2, 2, 2, 5, 4))
    draft.assert_agrees(
        draft.node("ms.Attention", *operands, past, outputs=2, num_heads=2, unidirectional=1)
    )


def requantizing_layers(count):
    draft, rng = Draft(), np.random.default_rng(0)
    x = draft.input(extremes("u1", 288, 288))
    for at in range(count):
        steps = [np.array(n, np.float32) for n in (0.5 + at, 0.003 + at / 999, 140.5 + at)]
        zeros = np.array(9 + at, "u1"), np.array(0, "i1"), np.array(99 + at, "u1")
        w = rng.integers(-64, 64, (288, 288), "i1")
        a, b, y = zip(steps, zeros)
        x = draft.node("Transpose", draft.node("QLinearMatMul", x, *a, w, *b, *y))
    return draft, x


def test_layers_that_differ_only_in_their_scales_and_zero_points_share_code():
    def lines(count):
        draft, y = requantizing_layers(count)
        return lower(frontend.parse(draft.model(y)).graph(), Options()).llvm.count("\n")

    assert lines(8) < 1.3 * lines(4)
    draft, y = requantizing_layers(3)
    draft.assert_agrees(y, "cpu", tolerance=0)
