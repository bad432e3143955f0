"""The ops that move elements, against ONNX Runtime, where onnx's node tests stop."""

import itertools

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import Draft, normal, oracle
from support.onnx_text import assert_same, model

X = normal(3, 4, 5)
BIG = np.iinfo(np.int64).max


def longs(*numbers):
    return np.array(numbers, np.int64)


def agrees(op, *inputs, fed=1, target="reference", opset=21, outputs=1, **attributes):
    draft = Draft()
    names = [draft.input(x) if at < fed else x for at, x in enumerate(inputs)]
    results = draft.node(op, *names, outputs=outputs, **attributes)
    data = draft.model(results, opset).SerializeToString()
    ours = tw.onnx.InferenceSession(data, target=target).run(None, draft.feed)
    assert_same(ours, oracle(data).run(None, draft.feed))


def test_slices_clamp_as_onnx_says():
    bounds = -BIG, -7, -5, -1, 0, 2, 5, 7
    draft = Draft()
    x = draft.input(X[0])
    spans = itertools.product((*bounds, BIG), (*bounds, BIG), (-3, -1, 1, 2))
    parts = [draft.node("Slice", x, *map(longs, (a, b, -1, step))) for a, b, step in spans]
    assert_same(draft.ours(parts), draft.theirs(parts))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(0, 1, 2, 0, 3, 1), (2, 0, 1, 1, 0, 4), (0, -1, 1, 0, 2, 0)])
def test_pads(mode, pads):
    kept = X[:, max(-pads[1], 0) :]
    expected = np.pad(kept, np.maximum(pads, 0).reshape(2, 3).T, mode)
    proto = model(
        f'(float[3,4,5] x) => (y) {{ y = Pad<mode="{mode}">(x, pads) }}', pads=longs(*pads)
    )
    assert_same(tw.onnx.InferenceSession(proto, target="reference").run(None, {"x": X}), [expected])


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("extent", [1, 2, 3])
def test_pads_wider_than_the_axis(mode, extent):
    x = normal(extent)
    proto = model(f'(float[n] x) => (y) {{ y = Pad<mode="{mode}">(x, pads) }}', pads=longs(7, 5))
    (y,) = tw.onnx.InferenceSession(proto, target="reference").run(None, {"x": x})
    assert_same(y, np.pad(x, (7, 5), mode))


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Slice", [X], {"opset": 9, "starts": [1, -3], "ends": [9, -1], "axes": [0, 2]}),
        ("Pad", [X], {"opset": 7, "pads": [0, 1, 0, 2, 0, -1], "value": 1.5}),
        ("Split", [X], {"opset": 11, "split": [1, 0, 3], "axis": -2, "outputs": 3}),
        ("Squeeze", [X[:1, :, :1]], {"opset": 11, "axes": [-1]}),
        ("Squeeze", [X[:1, :, :1]], {}),
        ("Unsqueeze", [X], {"opset": 11, "axes": [4, 0]}),
        ("Reshape", [X[:0], longs(-1, 2)], {}),
        ("Reshape", [X[:1, :1, :1], longs()], {}),
        ("Expand", [X[:, :1], longs(2, 1, 0, 1)], {}),
        ("Tile", [X, longs(2, 0, 3)], {}),
        ("Tile", [X, longs(2, 1, 3)], {}),
        ("Concat", [X, X[:, :0], X], {"axis": 1}),
        ("Gather", [X, np.array(-2)], {"axis": 1}),
        ("Gather", [X, longs()], {"axis": 1}),
        ("Gather", [X, np.int32([[-1, 0], [2, -4]])], {"axis": -2, "fed": 2}),
        ("GatherElements", [X, longs(-1, 0, 2, -4).reshape(2, 2, 1)], {"axis": 1, "fed": 2}),
        ("GatherND", [X, longs(-1, 0, 2).reshape(3, 1)], {"batch_dims": 1, "fed": 2}),
        ("GatherND", [X, longs(-1, -4)], {"fed": 2}),
        ("ScatterElements", [X, longs(-1, 0, 2, -4).reshape(2, 2, 1), normal(2, 2, 1)],
         {"axis": 1, "fed": 3, "target": "cpu"}),
        ("ScatterND", [X, longs(-1, -4, 2, 0, 1, 3).reshape(3, 2), normal(3, 5)],
         {"reduction": "add", "fed": 3}),
        ("OneHot", [np.float32([[1, -2, 9]]), np.float32(4), np.float32([2, 5])], {"axis": 0}),
        ("Trilu", [X, np.array(-1)], {"upper": 0}),
        ("ReverseSequence", [X, longs(4, 0, 2)], {"batch_axis": 0, "time_axis": 1, "fed": 2}),
        ("NonZero", [X > 0], {"target": "cpu"}),
        ("NonZero", [X * 0], {}),
        ("NonZero", [X[:0]], {}),
        ("Compress", [X, np.array([False, True, True])], {"axis": 2, "fed": 2}),
        ("Unique", [np.round(X)], {"outputs": 4, "sorted": 0, "target": "cpu"}),
        ("Unique", [(X[0, :, :2] > 0).astype(np.int64)], {"outputs": 4, "axis": 0}),
        ("Range", [np.float32(1.5), np.float32(-2), np.float32(-0.75)], {"fed": 3}),
        ("Range", [np.int32(7), np.int32(2), np.int32(3)], {"fed": 3}),
    ],
)  # fmt: skip
def test_one_node(op, inputs, options):
    agrees(op, *map(np.asarray, inputs), **options)


def test_an_integer_mean_does_not_overflow():
    text = (
        '(int64[2] x, int64[3,1] i, int64[3] u) => (y) { y = ScatterND<reduction="mean">(x, i, u) }'
    )
    feed = {"x": longs(BIG, -BIG), "i": longs(0, 1, 1)[:, None], "u": longs(BIG - 3, -BIG, -5)}
    (y,) = tw.onnx.InferenceSession(model(text, 29)).run(None, feed)
    assert y.tolist() == [(2 * BIG - 3) // 2, (-2 * BIG - 5) // 3]


def test_a_constant_index_out_of_range_is_an_error():
    proto = model("(float[3] x) => (y) { [pick] y = Gather(x, i) }", i=longs(0, 3))
    with pytest.raises(tw.ShapeError, match=r"node 'pick' \(Gather\): the index 3 is out of range"):
        tw.onnx.InferenceSession(proto)
