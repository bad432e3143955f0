"""Model files and weight files: whole, damaged, and where they should not be."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_same, model
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.frontends.onnx.model import Model
from tensorweld.ir import ops

W, X = normal(200, 100) / 64, normal(2, 200)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 80000\n"


def product():
    return model("(float[2,200] x) => (y) { y = MatMul(x, w) }", w=W)


def external(folder, location="w.bin", **entries):
    """Saves a model that names this file for its weight, and writes only `w.bin`."""
    proto = product()
    folder.mkdir(exist_ok=True)
    (tensor,) = proto.graph.initializer
    (folder / "w.bin").write_bytes(bytes(int(entries.get("offset", 0))) + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def run(source):
    return tw.onnx.InferenceSession(source, target="reference").run(None, {"x": X})[0]


def test_a_model_is_told_by_its_content(tmp_path):
    data = product().SerializeToString()
    (tmp_path / "model.bin").write_bytes(data)
    for module in tw.load(tmp_path / "model.bin"), tw.parse(data), tw.parse(product()):
        assert_same(tw.compile(module, "reference")(X)[0], X @ W)


def test_a_large_weight_is_held_once():
    loaded = Model(Contents.parse(product()))
    assert loaded.proto.ByteSize() < 1000
    np.testing.assert_array_equal(loaded.weight("w").array(), W)
    (weight,) = (x for x in tw.parse(product()).graph().main.nodes if isinstance(x, ops.Weight))
    assert weight.name == "w"


@pytest.mark.parametrize("offset", [0, 4096, 3])
def test_external_data_is_mapped_where_it_is_aligned(tmp_path, offset):
    path = external(tmp_path, offset=offset, length=W.nbytes)
    assert Model(Contents.load(path)).weight("w").data.flags.owndata == (offset == 3)
    assert_same(run(path), X @ W)


def test_a_changed_weight_is_not_taken_from_the_cache(tmp_path):
    first = tw.onnx.InferenceSession(external(tmp_path / "a")).run(None, {"x": X})
    path = external(tmp_path / "b")
    (tmp_path / "b" / "w.bin").write_bytes((-W).tobytes())
    second = tw.onnx.InferenceSession(path).run(None, {"x": X})
    assert_same([*first, *second], [X @ W, X @ -W])


def test_weights_come_only_from_under_the_folder(tmp_path):
    external(tmp_path / "other")
    folder = external(tmp_path / "model").parent
    os.symlink(tmp_path / "other" / "w.bin", folder / "link.bin")
    os.symlink(tmp_path / "other", folder / "linked")
    for location in "../other/w.bin", tmp_path / "other" / "w.bin", "link.bin", "linked/w.bin":
        with pytest.raises(tw.ParseError, match=r"tensor 'w' .* outside the model's folder"):
            run(external(folder, location))


def test_a_model_and_its_weights_may_both_be_links_into_one_folder(tmp_path):
    """As the Hugging Face cache keeps them."""
    external(tmp_path / "blobs", "weights.data")
    (tmp_path / "snapshot").mkdir()
    os.symlink("../blobs/m.onnx", tmp_path / "snapshot" / "model.onnx")
    os.symlink("../blobs/w.bin", tmp_path / "snapshot" / "weights.data")
    assert_same(run(tmp_path / "snapshot" / "model.onnx"), X @ W)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, r"w\.bin is missing"),
        (lambda path: os.truncate(path, 100), r"w\.bin is too short: it has 100 bytes.*'w'"),
        (lambda path: os.truncate(path, 0), r"w\.bin is too short"),
        (lambda path: path.write_text(POINTER), r"w\.bin is a Git LFS pointer"),
        (lambda path: path.unlink() or os.mkfifo(path), r"w\.bin is not a regular file"),
    ],
)
def test_a_damaged_weight_file_is_named(tmp_path, damage, message):
    path = external(tmp_path)
    damage(tmp_path / "w.bin")
    with pytest.raises(tw.Error, match=message):
        tw.load(path)


def test_bytes_have_no_folder(tmp_path):
    with pytest.raises(tw.ArgumentError, match="pass the model's path"):
        run(external(tmp_path).read_bytes())


@pytest.mark.parametrize("read", [tw.load, tw.onnx.InferenceSession])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER.encode(), "is a Git LFS pointer"),
        (product().SerializeToString()[:5000], "not a whole ONNX model: it is cut short"),
        (b"", "not a whole ONNX model: it has no graph"),
        (b"<html>404</html>", "not a whole ONNX model"),
    ],
    ids=["pointer", "cut", "empty", "page"],
)
def test_a_damaged_model_file_is_named(tmp_path, read, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tw.ParseError, match=rf"m\.onnx.*{message}"):
        read(tmp_path / "m.onnx")


def test_every_changed_byte_gives_a_result_or_an_error_of_ours():
    text = "(float[2,n] x) => (y) { h = Transpose<perm=[1,0]>(x) y = Reshape(h, s) }"
    data, errors = model(text, s=np.int64([-1, 2])).SerializeToString(), 0
    for at, change in np.ndindex(len(data), 3):
        try:
            run(data[:at] + bytes([data[at] ^ (1, 2, 128)[change]]) + data[at + 1 :])
        except tw.Error:
            errors += 1
    assert len(data) < errors < 3 * len(data)


@pytest.mark.parametrize("count", [5, 200_001])
def test_four_bit_weights_stay_packed(count):
    w = np.random.default_rng(0).integers(-8, 8, count).astype(ml_dtypes.int4)
    proto = model("(float x) => (y) { f = Cast<to=1>(w) y = Mul(f, x) }", w=w)
    assert Model(Contents.parse(proto)).weight("w").data.nbytes == (count + 1) // 2
    (y,) = tw.onnx.InferenceSession(proto).run(None, {"x": np.float32(2)})
    assert_same(y, w.astype(np.float32) * 2)


def test_a_sparse_initializer():
    proto = model("(float[2,2] x) => (y) { y = Add(x, w) }")
    parts = (
        numpy_helper.from_array(np.float32([5, 7]), "w"),
        numpy_helper.from_array(np.int64([1, 2])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    (y,) = tw.compile(tw.parse(proto), "reference")(np.ones((2, 2), np.float32))
    assert y.tolist() == [[1, 6], [8, 1]]


@pytest.mark.parametrize("data", [(2 * W).tobytes(), b""], ids=["other weights", "cut off"])
def test_a_session_outlives_a_replaced_weight_file_and_names_an_overwritten_one(data, tmp_path):
    replaced, overwritten = (
        tw.onnx.InferenceSession(external(tmp_path / name), target="reference") for name in "ab"
    )
    (tmp_path / "new").write_bytes(data)
    (tmp_path / "new").replace(tmp_path / "a/w.bin")
    (tmp_path / "b/w.bin").write_bytes(data)
    assert_same(replaced.run(None, {"x": X}), [X @ W])
    with pytest.raises(tw.ArgumentError, match=r"w\.bin has been overwritten"):
        overwritten.run(None, {"x": X})
