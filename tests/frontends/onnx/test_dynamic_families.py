"""Each family of ops serves many sizes with few compiles, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_compiles, model

CONSTANTS = {
    "twice": np.float32([1, 1, 2, 2]),
    "mixed": np.float32([1, 1, 1.5, 0.5]),
    "factors": np.int64([1, 1, 3, 2]),
    "kernel": normal(4, 4, 4, 4) / 8,
    "margins": np.int64([0, 0, 1, 2, 0, 0, 3, 1]),
    "gain": normal(4),
    "levels": np.float32([0.5, 2]),
    "step": np.float32(1 / 16),
    "origin": np.uint8(128),
    "codes": np.arange(16, dtype=np.uint8).reshape(1, 4, 2, 2),
    "ones": np.int64([1]),
    "rows": np.int64([0, 4, -1]),
    "hop": np.int64(2),
    "window": normal(4),
    "inputs": normal(2, 12, 4) / 2,
    "states": normal(2, 12, 4, seed=1) / 2,
}
_LIKE_X = "s = Shape(x)  t = Mul(s, factors)  y = Resize<{}>(x, , , t)"
_STEPS = "r = Reshape(x, rows)  t = Transpose<perm=[2,0,1]>(r)"
_BYTES = "q = QuantizeLinear(x, step, origin)"

FAMILIES = [
    'y = Resize<mode="nearest">(x, , twice)',
    "c = Conv<pads=[1,1,2,2]>(x, kernel)  "
    'e = Resize<mode="nearest">(c, , twice)  y = Conv<pads=[1,1,2,2]>(e, kernel)',
    'y = Resize<mode="linear">(x, , mixed)',
    'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , twice)',
    _LIKE_X.format('mode="nearest", coordinate_transformation_mode="asymmetric"'),
    _LIKE_X.format('mode="linear"'),
    'p = MaxPool<kernel_shape=[2,3]>(x)  s = Shape(x)  y = Resize<mode="linear">(p, , , s)',
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    'y = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x)',
    'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, kernel)',
    "y = ConvTranspose<strides=[2,3], pads=[1,1,1,1]>(x, kernel)",
    'y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, kernel)',
    "n = Neg(x)  y = Pad(n, margins)",
    'y = Pad<mode="reflect">(x, margins)',
    'y = Pad<mode="edge">(x, margins)',
    'y = Pad<mode="wrap">(x, margins)',
    "a, y = Split<axis=3, num_outputs=2>(x)",
    "s = Shape<start=3>(x)  k = Sub(s, ones)  y, i = TopK(x, k)",
    "i = ArgMax<axis=3, keepdims=0>(x)  s = Shape<start=3>(x)  y = OneHot(i, s, levels)",
    'y = Einsum<equation="bchw,bdhw->bcd">(x, x)',
    "y = Tile(x, factors)",
    "y = GroupNormalization<num_groups=2>(x, gain, gain)",
    "y = MeanVarianceNormalization(x)",
    "r = Flatten(x)  s = Unsqueeze(r, hop)  t = Mul(s, step)  y = STFT(t, hop, window)",
    f'{_STEPS}  y = GRU<hidden_size=4, direction="bidirectional">(t, inputs, states)',
    f"{_BYTES}  y = ConvInteger<pads=[1,1,1,1]>(q, codes, origin)",
    f"{_BYTES}  t = Transpose<perm=[0,1,3,2]>(q)  y = MatMulInteger(q, t, origin, origin)",
    "q, y, z = DynamicQuantizeLinear(x)",
    "y = Attention<is_causal=1>(x, x, x)",
]


@pytest.mark.parametrize("nodes", FAMILIES)
def test_a_family_stays_dynamic(nodes):
    constants = {name: x for name, x in CONSTANTS.items() if name in nodes}
    proto = model(f"(float[1,4,h,w] x) => (y) {{ {nodes} }}", opset=23, **constants)
    sizes = (5, 6), (8, 7), (64, 9), (6, 64)
    # ONNX Runtime's coordinates are in single precision, and so less exact than the static code's.
    static = tw.onnx.InferenceSession(proto, target="reference") if "Resize" in nodes else None
    assert_compiles(1, proto, *({"x": normal(1, 4, *n) / 2} for n in sizes), theirs=static)


def suppression(centred=0, least=", least"):
    return model(
        f"""(float[i,n,4] b, float[i,c,n] s, int64[1] most, float least) => (y) {{
            y = NonMaxSuppression<center_point_box={centred}>(b, s, most, overlap{least})
        }}""",
        overlap=np.float32(0.3),
    )


@pytest.mark.parametrize(("centred", "least"), [(0, ", least"), (1, "")])
def test_suppression_takes_any_number_of_boxes(centred, least):
    cases = (2, 3, 65, 4, 0), (3, 2, 300, 50, -9), (2, 2, 512, 64, 2), (2, 5, 129, 9, 9)
    feeds = [
        {
            "b": np.abs(normal(images, boxes, 4)),
            "s": np.round(normal(images, classes, boxes, seed=1), 1),  # with ties, and -0
            "most": [most],
            "least": np.float32(threshold),
        }
        for images, classes, boxes, most, threshold in cases
    ]
    assert_compiles(
        1, suppression(centred, least), *({**x, "most": np.int64(x["most"])} for x in feeds)
    )


def test_a_size_that_is_looked_up_guards_on_no_other_data():
    proto = model(
        "(int64[n] table, int64[1] at) => (y) { s = Gather(table, at)  y = ConstantOfShape(s) }"
    )
    feeds = [{"table": np.arange(2, n), "at": np.int64([n - 5])} for n in (7, 20, 33)]
    assert_compiles(2, proto, *feeds)
