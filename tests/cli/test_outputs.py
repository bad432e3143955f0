"""What a command writes costs the user no file."""

import os
import resource
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support.onnx_text import model
from tensorweld.cli import main
from tensorweld.files import write_files

PROGRAM = """func.func @main(%w: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.negate %w : tensor<3xf32>
  return %y : tensor<3xf32>
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("outputs"))
    for name, text in {"m.mlir": PROGRAM, "r.py": "", "rules.txt": "slice_slice"}.items():
        Path(name).write_text(text)
    Path("decisions.txt").write_text(PROGRAM)
    os.symlink("m.mlir", "soft")
    os.link("m.mlir", "hard")
    np.savez("w.npz", w=np.ones(3, "f4"))
    net = model("(float[300] x) => (float[300] y) { y = Add(x, w) }", w=np.ones(300, "f4"))
    onnx.save(net, "net.pb", save_as_external_data=True, location="net.data")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def status_of(line):
    with pytest.raises(SystemExit) as exit_:
        main(line.split())
    return exit_.value.code


@pytest.mark.parametrize(
    "line",
    [
        "run m.mlir -o m.mlir",
        "run m.mlir -o soft",
        "run soft -o hard",
        "run - -o m.mlir",
        "run m.mlir --input w.npz -o w.npz",
        "run net.pb -o net.data",
        "explain m.mlir --html -o ./m.mlir",
        "bench m.mlir --seconds 0 --json -o m.mlir",
        "opt net.pb -o net.pb",
        "opt m.mlir --function main -o m.mlir",
        "opt m.mlir --specialize w=w.npz -o w.npz",
        "opt m.mlir --rules r.py -o r.py",
        "opt m.mlir -p rules.txt -o rules.txt",
        "verify decisions.txt --dump-dir .",
    ],
)
def test_no_input_is_replaced(line, monkeypatch, capsys):
    before = contents()
    with open("m.mlir") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert status_of(line) == 2
    assert "would replace the input" in capsys.readouterr().err
    assert contents() == before


def test_verify_spares_the_file_of_a_module():
    with pytest.raises(tw.ArgumentError, match="would replace the input"):
        tw.verify(tw.load("decisions.txt"), dump_dir=".")


def test_opt_works_in_place_and_keeps_links_and_modes():
    os.chmod("m.mlir", 0o640)
    assert status_of("opt soft -o soft") == 0
    assert Path("m.mlir").read_text() == str(tw.optimize(tw.parse(PROGRAM))) != PROGRAM
    assert Path("soft").is_symlink() and stat.S_IMODE(os.stat("m.mlir").st_mode) == 0o640


def test_a_new_file_has_the_usual_mode():
    write_files({Path("new"): b"x"})
    assert os.stat("new").st_mode == os.stat("r.py").st_mode


def test_a_failed_write_leaves_every_older_file_whole():
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        with pytest.raises(tw.ArgumentError, match=r"cannot write m\.mlir: File too large"):
            write_files({Path("r.py"): b"fits", Path("m.mlir"): bytes(100)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


def test_pipes_and_open_files_are_written_and_not_replaced(capfd):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_files({Path("pipe"): b"piped", Path("/dev/stdout"): b"shown"})
        assert (pipe.read(), capfd.readouterr().out) == (b"piped", "shown")
    with open("rules.txt", "ab") as log:
        write_files({Path(f"/dev/fd/{log.fileno()}"): b"!"})
    assert Path("rules.txt").read_text() == "slice_slice!"
