"""What libraries such as fastembed and optimum call on a session besides `run`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_same, model
from tensorweld.frontends.onnx import contents

SUM = "(float[batch,3] x, float[3] b) => (s, d) { s = Add(x, b) d = Sub(x, b) }"
X, B = normal(2, 3), normal(3)
ENDLESS = """(float x, bool forever) => (y) { y = Loop("", forever, x) <body = trip
  (int64 i, bool on, float v) => (bool again, float w) { again = Identity(on) w = Cos(v) }> }"""


def test_options_and_providers_are_told_back(tmp_path):
    onnx.save(model(SUM), path := tmp_path / "sum.onnx")
    options = tw.onnx.SessionOptions()
    options.graph_optimization_level = tw.onnx.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = tw.onnx.InferenceSession(path, options, target="reference")
    assert session.get_session_options() is options
    assert session._model_path == str(path)
    session.set_providers(["CPUExecutionProvider"], provider_options=[{}])
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert_same(session.run(["s"], {"x": X, "b": B}, tw.onnx.RunOptions()), [X + B])
    assert tw.onnx.get_available_providers()[-1] == "CPUExecutionProvider"
    with pytest.raises(tw.UnsupportedError, match="set TENSORWELD_DEVICE=1"):
        session.set_providers([("CUDAExecutionProvider", {"device_id": 1})])


@pytest.mark.parametrize("package", [tw.onnx, ort], ids=["ours", "theirs"])
def test_bound_inputs_are_read_at_each_run_and_bound_buffers_are_filled(package):
    session = tw.onnx.InferenceSession(model(SUM), target="reference")
    binding, x, out = package.IOBinding(session), X.copy(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("b", package.OrtValue.ortvalue_from_numpy(B))
    binding.bind_output("d", "cpu", 0, np.float32, out.shape, out.ctypes.data)
    binding.bind_output("s")
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_same(out, x - B)
        assert_same(binding.copy_outputs_to_cpu(), [x - B, x + B])
        assert_same(binding.get_outputs()[1].numpy(), x + B)
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(tw.ArgumentError, match=r"'d' is float32\[1, 3\], but .* float32\[2, 3\]"):
        session.run_with_iobinding(binding)


def test_their_binding_works_once_their_session_class_is_ours(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", tw.onnx.InferenceSession)
    session = ort.InferenceSession(model(SUM), ort.SessionOptions(), target="reference")
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", X), binding.bind_cpu_input("b", B), binding.bind_output("s")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [X + B])


def layer(folder=None):
    """With a folder, `w` and `v` are in a file there."""
    zeros = np.zeros((3, 2000), np.float32)
    text = """(float[2,3] x, bool on) => (y) { wv = Add(w, v) h = MatMul(x, wv) y = If(on) <
      then_branch = yes () => (float[2,2000] a) <float b = {0}> { a = Add(h, b) },
      else_branch = no () => (float[2,2000] c) { c = Neg(h) }> }"""
    proto = model(text, w=zeros, v=zeros)
    if folder:
        onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="weights")
    return proto


@pytest.mark.parametrize("package", [tw.onnx, ort], ids=["ours", "theirs"])
def test_added_initializers_replace_those_of_the_model(package, tmp_path, monkeypatch):
    monkeypatch.setattr(contents.time, "time_ns", lambda: 2**62)  # so that the file is cached
    onnx.save(layer(), path := tmp_path / "m.onnx")
    feed, w, b = {"x": X, "on": np.array(True)}, normal(3, 2000), np.array(5, np.float32)
    options = package.SessionOptions()
    assert not tw.onnx.InferenceSession(path, options).run(None, feed)[0].any()
    values = [package.OrtValue.ortvalue_from_numpy(x) for x in (w, b)]
    options.add_initializer("w", values[0]), options.add_initializer("b", values[1])
    assert_same(tw.onnx.InferenceSession(path, options).run(None, feed), [X @ w + b])
    options.add_initializer("v", values[1])
    with pytest.raises(tw.ArgumentError, match=r"'v' is f32\[3,2000\], but .* give f32\[\]"):
        tw.onnx.InferenceSession(path, options)


@pytest.mark.parametrize("how", ["ours", "theirs", "files", "some"])
def test_external_initializers_stand_for_a_file(how, tmp_path):
    proto, feed, both = layer(tmp_path), {"x": X, "on": np.array(True)}, normal(2, 3, 2000)
    options = (tw.onnx if how == "ours" else ort).SessionOptions()
    values = [ort.OrtValue.ortvalue_from_numpy(x) for x in both]
    if how == "files":
        options.add_external_initializers_from_files_in_memory(["weights"], [both], [both.nbytes])
    elif how == "some":
        options.add_external_initializers(["w"], values[:1])
        with pytest.raises(tw.UnsupportedError, match=r"Add them to a tensorweld\.onnx\.Sess"):
            tw.onnx.InferenceSession(tmp_path / "m.onnx", options)
        return
    else:
        options.add_external_initializers(["w", "v"], values)
    for source in tmp_path / "m.onnx", proto.SerializeToString():
        session = tw.onnx.InferenceSession(source, options, target="reference")
        assert_same(session.run(None, feed), [X @ both.sum(0)])


def test_their_options_are_left_as_they_were_and_write_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling = "optimized.onnx", True
    tw.onnx.InferenceSession(layer(), options, target="reference")
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimized.onnx", True)
    assert not list(tmp_path.iterdir())
    with pytest.raises(tw.ArgumentError, match="compiled already, so it takes no initializers"):
        tw.onnx.InferenceSession(tmp_path, options)


def test_an_active_adapter_is_refused(tmp_path):
    written, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    written.set_parameters({"b": ort.OrtValue.ortvalue_from_numpy(B)})
    written.export_adapter(path := str(tmp_path / "b.onnx_adapter"))
    adapter.Load(path)
    session = tw.onnx.InferenceSession(model(SUM, b=B * 0), target="reference")
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_same(session.run(["s"], {"x": X}, options), [X])
    options.add_active_adapter(adapter)
    with pytest.raises(tw.UnsupportedError, match="active LoRA adapter"):
        session.run(None, {"x": X}, options)


def test_ort_values_go_in_and_out():
    session = tw.onnx.InferenceSession(model(SUM), target="reference")
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X), "b": tw.onnx.OrtValue.ortvalue_from_numpy(B)}
    assert_same(session.run_with_ort_values(["s"], feed)[0].numpy(), X + B)
    assert_same(session.run(["s"], feed), [X + B])
    with pytest.raises(tw.UnsupportedError, match="only 'cpu' memory can be bound, not 'cuda'"):
        session.io_binding().bind_output("s", "cuda")


def test_terminate_stops_a_run_before_it_starts_or_on_its_way(tmp_path):
    session = tw.onnx.InferenceSession(model(ENDLESS))
    session.save(tmp_path / "saved")
    feed = {"x": np.float32(1), "forever": np.bool_(True)}
    for each in session, tw.onnx.InferenceSession(tmp_path / "saved"):
        options = ort.RunOptions()
        threading.Timer(0.05, setattr, (options, "terminate", True)).start()
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(each.run, None, feed, options)
            with pytest.raises(tw.CancelledError, match="`terminate` is set"):
                each.run(None, feed, options)
            assert isinstance(other.exception(), tw.CancelledError)
        brief = feed | {"forever": np.bool_(False)}
        with pytest.raises(tw.CancelledError):
            each.run(None, brief, options)
        options.terminate = False
        assert each.run(None, brief, options) == [1]
