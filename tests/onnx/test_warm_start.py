"""A model that is in the disk cache is run with no import."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import tensorweld as tw
from tensorweld.frontends.onnx import contents
from tensorweld.frontends.onnx.program import OnnxProgram

LAYER = """g (float[n, 130] x) => (float[n, 130] y) { y = MatMul(x, w) }"""
COUNTED = """g (float[n, 130] x, int64[1] at) => (float[m, 130] y) {
    zero = Constant <value_ints = [0]> ()
    h = MatMul(x, w)
    row = Gather(x, at)
    most = ReduceMax <keepdims = 0> (row)
    count = Cast <to = 7> (most)
    stop = Unsqueeze(count, zero)
    y = Slice(h, zero, stop)
}"""
W = np.random.default_rng(0).integers(-4, 5, (130, 130)).astype(np.float32)


def saved(path, graph, w=W):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, path)
    return path


@pytest.fixture
def reads(monkeypatch):
    """Each time that a model's nodes are read. Files count as written long ago."""
    monkeypatch.setattr(contents.time, "time_ns", lambda: 2**62)
    seen, read = [], OnnxProgram.__init__
    monkeypatch.setattr(OnnxProgram, "__init__", lambda *xs: seen.append(1) or read(*xs))
    return seen


def test_only_a_new_bucket_reads_the_model_again(tmp_path, reads):
    path = saved(tmp_path / "m.onnx", LAYER)
    first = tw.onnx.InferenceSession(path)
    first.run(None, {"x": W[:5]})
    again = tw.onnx.InferenceSession(path)
    path.unlink()
    np.testing.assert_array_equal(again.run(None, {"x": W[:77]})[0], W[:77] @ W)
    assert (len(reads), again.stats) == (1, first.stats)
    assert again.get_inputs() == first.get_inputs()
    np.testing.assert_array_equal(again.run(None, {"x": W[:1]})[0], W[:1] @ W)
    assert len(reads) == 2


def test_a_new_process_loads_neither_onnx_nor_an_op(tmp_path):
    path = saved(tmp_path / "m.onnx", LAYER)
    script = f"""import sys, time, numpy, tensorweld as tw
time.time_ns = lambda: 2**62
tw.onnx.InferenceSession({str(path)!r}).run(None, dict(x=numpy.ones((5, 130), "f")))
print(*sys.modules)"""
    compiler = {"onnx", "ml_dtypes", "tensorweld.ir.ops", "tensorweld.rewrites"}
    for expected in compiler, set():
        loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        assert compiler.intersection(loaded) == expected


def test_graph_breaks_and_checks_come_from_the_cache(tmp_path, reads):
    path, x = saved(tmp_path / "m.onnx", COUNTED), np.full((9, 130), 4, np.float32)
    tw.onnx.InferenceSession(path).run(None, {"x": x, "at": [0]})
    again = tw.onnx.InferenceSession(path)
    np.testing.assert_array_equal(again.run(None, {"x": x + 2, "at": [1]})[0], (x[:6] + 2) @ W)
    with pytest.raises(tw.ArgumentError, match=r"Gather.* 12"):
        again.run(None, {"x": x, "at": [12]})
    assert len(reads) == 1


def test_outlined_scales_come_from_the_cache(tmp_path, reads):
    graph = "g (int8[3] x) => (float[3] y) { y = DequantizeLinear(x, w) }"
    path, x = saved(tmp_path / "m.onnx", graph, np.array(0.3, "f")), np.int8([1, -5, 127])
    for _ in range(2):
        (y,) = tw.onnx.InferenceSession(path).run(None, {"x": x})
        np.testing.assert_array_equal(y, x * np.float32(0.3))
    assert len(reads) == 1


def test_other_weights_in_the_same_file_are_imported_anew(tmp_path, reads):
    for w in W, W + 1:
        (tmp_path / "m.onnx").unlink(missing_ok=True)
        session = tw.onnx.InferenceSession(saved(tmp_path / "m.onnx", LAYER, w))
        np.testing.assert_array_equal(session.run(None, {"x": W[:5]})[0], W[:5] @ w)
    assert len(reads) == 2


def test_a_file_that_was_written_just_now_has_no_digest(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.onnx", LAYER)
    monkeypatch.setattr(contents.time, "time_ns", lambda: path.stat().st_ctime_ns + 1000)
    assert contents.Contents.load(path).digest() is None
