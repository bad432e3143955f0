import io
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_same, model
from tensorweld.cli import main

X = normal(2, 3)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = """(float[batch,3] x, float[batch,1] b) => (file, parts) {
        [shift] h = Add(x, b)
        [gate] file = Tanh(h)
        parts = SplitToSequence(x)
    }"""
    onnx.save(model(text), "m.onnx")
    np.save("x.npy", X)
    np.save("b.npy", X[:, :1])

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code, *capsys.readouterr()

    return run


def test_results_have_the_names_of_the_model(command):
    assert command("run m.onnx --input x=x.npy --input b=b.npy -o out.npz")[0] == 0
    saved = np.load("out.npz")
    assert list(saved) == ["file", "parts[0]", "parts[1]"]
    assert_same(list(saved.values()), [np.tanh(X + X[:, :1]), X[:1], X[1:]])


@pytest.mark.parametrize("given", ["--shape batch=2", "--shape x=2x3", "--input x=x.npy"])
def test_a_named_dimension_is_given_once(command, monkeypatch, given):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("m.onnx").read_bytes())))
    _, output, _ = command(f"run - {given} --json --target reference")
    assert json.loads(output)["results"][0]["shape"] == [2, 3]


def test_explain_names_the_nodes(command):
    status, output, _ = command("explain m.onnx --shape batch=4")
    assert status == 0 and "shift, gate" in output


def test_opt_prints_stablehlo(command):
    _, output, _ = command("opt m.onnx --shape batch=2")
    results = tw.compile(tw.parse(output), "reference")(X, X[:, :1])
    assert_same(results[0], np.tanh(X + X[:, :1]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx", "x is f32[?,3]: give its --input or its --shape"),
        ("run m.onnx --shape rows=2", "no input or dimension 'rows'; the model has x, b, batch"),
        ("run m.onnx --shape x=2x4", "input 'x' must be f32[?,3], not f32[2,4]"),
        ("opt m.onnx", "input 'x' has the dynamic shape f32[?,3]"),
        ("opt m.onnx --shape batch=1 -o m.onnx", "opt writes StableHLO, not ONNX"),
    ],
)
def test_bad_input(command, line, message):
    status, _, errors = command(line)
    assert status == 2 and message in errors


def test_strings_and_maps_are_read_saved_and_verified(command):
    text = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
    g (string[n] city) => (string[n] same, seq(map(int64, float)) p) { same = Identity(city)
      hot = ai.onnx.ml.OneHotEncoder<cats_strings=["Oslo", "Köln"]>(city)
      p = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 5]>(hot) }"""
    onnx.save(onnx.parser.parse_model(text), "s.onnx")
    np.save("city.npy", ["Köln", "東京"])
    assert command("run s.onnx --input city.npy -o out.npz")[0] == 0
    saved = {name: x.tolist() for name, x in np.load("out.npz").items()}
    assert saved == {"same": ["Köln", "東京"], "p[3]": [0, 0], "p[5]": [1, 0]}
    assert command("verify s.onnx --input city.npy --against onnxruntime")[0] == 0
    assert "city holds strings: give its --input" in command("run s.onnx --shape n=2")[2]
