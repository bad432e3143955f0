"""Arrays as people have them, through each way of calling a program."""

import array
import json

import jax
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.cli import main

X = np.arange(12, dtype=np.float32).reshape(3, 4)
TYPE = "tensor<3x4xf32>"
LINALG = f"""
func.func @main(%x: {TYPE}, %s: f32) -> {TYPE} {{
  %filled = linalg.fill ins(%s : f32) outs(%x : {TYPE}) -> {TYPE}
  %r = linalg.add ins(%x, %filled : {TYPE}, {TYPE}) outs(%x : {TYPE}) -> {TYPE}
  return %r : {TYPE}
}}"""


def shifted(x, s):
    return x + s


def stablehlo():
    return jax.jit(shifted).lower(X, np.float32(0)).as_text()


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    moved[...] = x
    return moved


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "broadcast": lambda x: np.broadcast_to(x[1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "field": lambda x: np.rec.fromarrays([x.astype("i1"), x.astype(">f4")]).f1,
    "all at once": lambda x: unaligned(x.T.astype(">f4")).T,
}
SCALARS = [2, 2.0, np.float32(2), np.array(2, ">f4"), unaligned(np.array(2, np.float32))]


def session():
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 18]>
        g (float[3, 4] x, float s) => (float[3, 4] y) { y = Add(x, s) }"""
    model = tw.onnx.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    return lambda x, s: model.run(None, {"x": x, "s": s})


CALLERS = {
    "compile": lambda: tw.compile(tw.parse(stablehlo())),
    "donating": lambda: tw.compile(tw.parse(stablehlo()), donate=0),
    "open linalg": lambda: tw.compile(tw.parse(LINALG.replace("3x4", "?x4"))),
    "jit": lambda: tw.jit(lambda x, s: [shifted(x, s)]),
    "jit by keyword": lambda: lambda x, s, f=tw.jit(shifted): [f(s=s, x=x)],  # noqa: B008
    "session": session,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_any_layout_and_any_scalar(caller):
    call = CALLERS[caller]()
    call(X.copy(), np.float32(2))
    cases = [(layout(X), np.float32(2)) for layout in LAYOUTS.values()]
    for x, s in cases + [(X.copy(), s) for s in SCALARS]:
        before = x.tolist()
        assert call(x, s)[0].tolist() == (np.array(before) + 2).tolist()
        assert caller == "donating" or x.tolist() == before


def test_objects_with_a_buffer():
    call = CALLERS["compile"]()
    buffer = memoryview(array.array("f", X.flat)).cast("B").cast("f", X.shape)
    assert call(buffer, 2)[0].tolist() == (X + 2).tolist()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_layout_in_a_file(tmp_path, monkeypatch, capsys, save):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.mlir").write_text(LINALG)
    for x in (layout(X) for layout in LAYOUTS.values()):
        with open("données ☃.bin", "wb") as file:
            save(file, x)
        with pytest.raises(SystemExit):
            main(["run", "p.mlir", "--json", "-i", "x=données ☃.bin", "-i", "s=2."])
        assert json.loads(capsys.readouterr().out)["results"][0]["values"] == (x + 2).tolist()
