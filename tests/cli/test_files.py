"""Programs as people save them, and files that are no program, in every command."""

import gzip
import io
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.cli import main

TYPE = "tensor<4xf32>"
STABLEHLO = f"""// café ☃
func.func @main(%x: {TYPE}) -> {TYPE} {{
  %r = stablehlo.add %x, %x : {TYPE}
  return %r : {TYPE}
}}
"""
LINALG = STABLEHLO.replace(
    f"stablehlo.add %x, %x : {TYPE}",
    f"linalg.add ins(%x, %x : {TYPE}, {TYPE}) outs(%x : {TYPE}) -> {TYPE}",
)
GENERIC = f"""
"func.func"() <{{sym_name = "f", function_type = ({TYPE}) -> {TYPE}}}> ({{
^bb0(%x: {TYPE} loc("x")):
  %r = "OP"(%x, %x) : ({TYPE}, {TYPE}) -> {TYPE} loc(#place)
  "func.return"(%r) : ({TYPE}) -> () loc(unknown)
}}) : () -> ()
#place = loc("caf\\C3\\A9.py":3:4)
"""
SAVED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "notepad's utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "a legacy code page": lambda text: text.encode("cp1252", "replace"),
    "not called main": lambda text: text.replace("@main", '@"föö bar"').encode(),
    "between splits": lambda text: f"// -----\n{text}// -----\n".encode(),
    "generic": lambda text: GENERIC.replace(
        "OP", "arith.addf" if text is LINALG else "stablehlo.add"
    ).encode(),
}
DOUBLED = b"result0: f32[4]\n[0., 2., 4., 6.]\n"
RUN = ("run", "--target", "reference", "--input", "x.npy")
COMMANDS = [RUN, ("opt",), ("explain", "--code"), ("bench", "--seconds", "0.001")]
NAMES = ["-", "modèle ☃.onnx", os.fsdecode(b"caf\xe9")] if sys.platform == "linux" else ["-"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsysbinary):
    """Gives data to a command, as a file or as standard input."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(4, dtype=np.float32))

    def run(line, data, name="p.mlir"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        Path(name).write_bytes(data)
        with pytest.raises(SystemExit) as exit_:
            main([*line, name])
        output, messages = capsysbinary.readouterr()
        return exit_.value.code, output, messages.decode()

    return run


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("text", [STABLEHLO, LINALG], ids=["stablehlo", "linalg"])
def test_a_program_however_it_was_saved(command, text, form):
    for name in NAMES:
        assert command(RUN, SAVED[form](text), name) == (0, DOUBLED, "")


@pytest.mark.parametrize("line", COMMANDS[1:3], ids=lambda line: line[0])
def test_other_commands_read_them_too(command, line):
    for name in NAMES:
        status, output, _ = command(line, SAVED["notepad's utf-16"](LINALG), name)
        assert status == 0 and b"add" in output.replace(b"+", b"add")


@pytest.mark.parametrize("split", ["// -----", "// -----// IR Dump After CSE (cse) //----- //"])
def test_files_that_were_joined(command, split):
    data = f"{split}\r\n".encode().join(text.encode("utf-8-sig") for text in (STABLEHLO, LINALG))
    assert command(RUN, data) == (0, DOUBLED + DOUBLED.replace(b"result0", b"result1"), "")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xff\xfe", "is empty"),
        (STABLEHLO[:-20].encode(), "p.mlir:4:"),
        (LINALG[:-20].encode(), "p.mlir:4:"),
        (STABLEHLO.encode("utf-16")[:101], "cut off"),
        (b"ML\xefR\x0d", "the bytecode cannot be read"),
        (gzip.compress(STABLEHLO.encode()), "not a program"),
        (pickle.dumps([1, 2]), "not a program"),
        (b"import jax\n", "p.mlir:1:1"),
        (GENERIC.replace("OP", "stablehlo.add").replace("\\C3", "").encode(), "not UTF-8"),
    ],
    ids=range(10),
)
def test_what_is_no_program_gets_one_message(command, data, message):
    for line in COMMANDS[: 1 if message == "not UTF-8" else None]:
        status, output, messages = command(line, data)
        assert (status, output, messages.count("\n")) == (2, b"", 1)
        assert message in messages


def test_damaged_bytecode_is_an_error_and_whole_bytecode_is_read_afterwards(command):
    module, choices = tw.parse(STABLEHLO), random.Random(0)
    for whole in (module.portable_artifact(), module.program.module.bytecode()):
        for _ in range(8):
            data = bytearray(whole)
            data[choices.randrange(4, len(data))] ^= 0xFF
            status, _, messages = command(("opt",), bytes(data))
            assert (status, messages.count("\n")) in [(0, 0), (2, 1)]
        assert command(RUN, whole) == (0, DOUBLED, "")
    status, _, messages = command(RUN, whole.replace(b"main", b"m\xe9in"))
    assert (status, messages) == (2, "tensorweld: error: p.mlir: the bytecode is damaged\n")


def test_what_is_no_array_gets_one_message(command):
    np.save("objects.npy", np.array([{}], object))
    np.savez("whole.npz", x=np.ones(4, np.float32))
    npy, npz = Path("x.npy").read_bytes(), Path("whole.npz").read_bytes()
    damaged = [b"", npy[:20], npy[:-1], npy.replace(b"}", b"("), npz[:-30], pickle.dumps([1.0])]
    cases = [(data, "is not a whole .npy") for data in damaged]
    for data, message in [*cases, (Path("objects.npy").read_bytes(), "holds pickled objects")]:
        Path("x.npy").write_bytes(data)
        status, output, messages = command(RUN, STABLEHLO.encode())
        assert (status, output, messages.count("\n")) == (2, b"", 1)
        assert f"x.npy {message}" in messages


def test_values_may_be_written_out(command):
    line = *RUN[:-1], "x=[0, 1., .2e1, 3]"
    assert command(line, STABLEHLO.encode()) == (0, DOUBLED, "")
    assert "must be f32[4], not f32[]" in command((*RUN[:-1], "x=-inf"), STABLEHLO.encode())[2]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is always full")
@pytest.mark.parametrize("subcommand", ["cache", "patterns"])
def test_output_that_cannot_be_printed_gets_one_message(subcommand, monkeypatch, capsys):
    with open("/dev/full", "w") as full:
        for stream, message in (full, "No space left"), (None, "standard output is closed"):
            with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
                patch.setattr(sys, "stdout", stream)
                main([subcommand])
            assert message in capsys.readouterr().err
