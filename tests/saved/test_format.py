"""`version-1` is what the first release of the format wrote, and every later one must open it.

Never write it again. It is `y = relu(x @ w)` for the processor "x86-64" and `rows=1..40`, where
`w` has the shape [24, 16] and counts up from 0, modulo 5, less 2.
"""

import json
import os
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from support.saving import c_caller, with_only_numpy
from tensorweld.compiler.saved.manifest import FILES

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
X = (np.arange(40 * 24, dtype=np.float32).reshape(40, 24) % 7) - 3
Y = np.maximum(X @ (np.arange(24 * 16, dtype=np.float32).reshape(24, 16) % 5 - 2), 0)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "saved")


def test_version_1_opens(folder):
    session = tw.onnx.InferenceSession(folder)
    assert session.get_inputs() == [tw.onnx.session.NodeArg("x", "tensor(float)", ["rows", 24])]
    assert session.get_modelmeta().graph_name == "layer"
    for rows in 1, 17, 40:
        np.testing.assert_array_equal(session.run(["y"], {"x": X[:rows]})[0], Y[:rows])
    assert session.stats.kernels > 0
    with pytest.raises(tw.ArgumentError, match=r"size 41 on axis 0, outside .* rows=1\.\.40"):
        tw.load_executable(folder)(np.zeros((41, 24), np.float32))
    with pytest.raises(tw.ArgumentError, match="compiled already"):
        tw.onnx.InferenceSession(folder, numerics="strict")


def test_it_needs_only_numpy(folder, tmp_path):
    script = f"""import tensorweld as tw
print(tw.load_executable('saved')({X[:2].tolist()})[0].tolist())
print(tw.onnx.InferenceSession('saved').run(None, dict(x={X[:2].tolist()}))[0].tolist())"""
    assert with_only_numpy(script, tmp_path).splitlines() == [str(Y[:2].tolist())] * 2


def test_a_c_program_gets_results_and_errors(folder, tmp_path):
    call = c_caller(folder, tmp_path)
    assert call(X[:33]).stdout == Y[:33].tobytes()
    assert (call(X[0]).returncode, call(X[0]).stderr) == (
        1,
        b"input 'x' must have 2 dimensions, not 1",
    )
    os.truncate(folder / "weights.bin", 100)
    assert b"weights.bin is cut off or changed: it has 100 bytes" in call(X).stderr
    (folder / "weights.bin").unlink()
    assert call(X).returncode == 2 and b"weights.bin: No such file" in call(X).stderr


def flipped(data):
    at = data.index(b'"rows"') + 1 if data.startswith(b"{") else len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda data: data[: len(data) // 2], "is cut off"),
        (lambda data: b"", "is cut off"),
        (flipped, "has been changed"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage:
        (folder / name).write_bytes(damage(data))
    with pytest.raises(tw.Error, match=f"{name} {message}"):
        tw.load_executable(folder)


def test_a_manifest_may_be_laid_out_anew_but_not_be_newer(folder):
    fields = json.loads((path := folder / "manifest.json").read_text())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    (folder / "model.h").write_text((folder / "model.h").read_text(), newline="\r\n")
    np.testing.assert_array_equal(tw.load_executable(folder)(X)[0], Y)
    path.write_text(json.dumps({"format": fields["format"], "version": 2}))
    with pytest.raises(tw.UnsupportedError, match=r"format version 2, .* upgrade tensorweld"):
        tw.load_executable(folder)


def test_files_that_are_written_while_they_are_loaded(folder):
    loaded = tw.load_executable(folder)
    os.truncate(folder / "libmodel.so", 0)
    np.testing.assert_array_equal(loaded(X)[0], Y)
    os.truncate(folder / "weights.bin", 0)
    with pytest.raises(tw.Error, match=r"weights\.bin (has been overwritten|is cut off)"):
        loaded(X)
