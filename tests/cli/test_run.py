import io
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorweld
from support.stablehlo_text import numbers, one_op
from tensorweld.cli import main

X, Y = numbers(2, 3), numbers(2, 3, seed=1)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line among sample files, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    Path("sub.mlir").write_text(one_op("subtract", "f32[2,3] f32[2,3]", "f32[2,3]"))
    Path("open.mlir").write_text(one_op("negate", "f32[?,3]", "f32[?,3]"))
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.savez("both.npz", x1=Y, x0=X)
    np.savez("unnamed.npz", X, Y)

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(["run", "--target", "reference", *line.split()])
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "--input x1=y.npy --input %x0=x.npy",
        "--input 0=x.npy --input arg1=y.npy",
        "--input both.npz",
        "--input unnamed.npz",
        "--input x0=both.npz --input x1=y.npy",
    ],
)
def test_inputs_by_name_or_position(command, inputs):
    status, output, messages = command(f"sub.mlir {inputs} --json")
    assert (status, messages) == (0, "")
    (result,) = json.loads(output)["results"]
    assert result == {
        "name": "result0",
        "dtype": "float32",
        "shape": [2, 3],
        "values": (X - Y).tolist(),
    }


def test_results_are_printed_or_saved(command):
    assert command("open.mlir --input x.npy")[1].startswith(
        f"result0: f32[2,3]\n[[-{X[0, 0]:.0f}.,"
    )
    assert command("open.mlir --input x.npy -o out.npz") == (0, "", "")
    assert command("open.mlir --input x.npy -o out.npy") == (0, "", "")
    np.testing.assert_array_equal(np.load("out.npz")["result0"], -X)
    np.testing.assert_array_equal(np.load("out.npy"), -X)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", "bfloat16"), ("f8E5M2", "float8_e5m2")])
def test_narrow_results_can_be_read_back(command, name, dtype):
    Path("neg.mlir").write_text(one_op("negate", f"{name}[2]", f"{name}[2]"))
    np.save(
        "in.npy", np.array([1.5, -2], getattr(ml_dtypes, dtype)).view(f"V{1 + (name == 'bf16')}")
    )
    command("neg.mlir --input in.npy -o out.npy")
    assert json.loads(command("neg.mlir --input out.npy --json")[1])["results"][0]["values"] == [
        1.5,
        -2,
    ]


def test_missing_inputs_are_random_and_seeded(command):
    status, output, messages = command("open.mlir --shape x0=4x3")
    assert (status, messages) == (0, "random values (seed 0) for x0\n")
    assert output.startswith("result0: f32[4,3]")
    assert (
        command("open.mlir --shape 0=4,3")[1]
        == output
        != command("open.mlir --shape 0=4,3 --seed 1")[1]
    )


def test_json_spells_numbers_that_it_lacks_as_strings(command):
    np.save("odd.npy", np.float32([[np.nan, np.inf, 1]]))
    output = command("open.mlir --input odd.npy --json")[1]
    assert json.loads(output)["results"][0]["values"] == [["NaN", "-Infinity", -1]]


def test_each_section_of_standard_input_runs(command, monkeypatch):
    text = "\n// -----\n".join(one_op(op, "f32[2,3]", "f32[2,3]") for op in ("negate", "abs"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    lines = command("- --input x.npy --json")[1].splitlines()
    assert [json.loads(line)["results"][0]["values"] for line in lines] == [
        (-X).tolist(),
        X.tolist(),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.mlir", "cannot read gone.mlir"),
        ("x.npy", "x.npy: not a program"),
        ("sub.mlir --input z=x.npy", "no argument 'z'; the program has x0, x1"),
        ("sub.mlir --input x0=gone.npy", "cannot read gone.npy"),
        ("sub.mlir --input x0=sub.mlir", "not a whole .npy or .npz file"),
        ("sub.mlir --input x.npy", "say which argument"),
        ("sub.mlir --input both.npz --input 0=x.npy", "x0 twice"),
        ("sub.mlir --input both.npz --threads 0", "threads"),
        ("sub.mlir --input both.npz -o no/folder.npz", "cannot write no/folder.npz"),
        ("open.mlir", "x0 is f32[?,3]: give its --input or its --shape"),
        ("open.mlir --shape x0=two", "--shape takes NAME=2x3"),
        ("open.mlir --shape x0=9x3 --input x.npy", "but its file (2, 3)"),
        ("open.mlir --shape x0=999999999999999x3", "more memory than there is"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, line, message):
    status, output, messages = command(line)
    assert (status, output, messages.count("\n")) == (2, "", 1)
    assert message in messages


def test_native_code_runs_without_jax_itself(command):
    script = "import sys, tensorweld.cli\ntry: tensorweld.cli.main()\n"
    script += "finally: assert 'jax' not in sys.modules"
    folder = Path.cwd()
    arguments = [
        "run",
        folder / "sub.mlir",
        "--input",
        folder / "both.npz",
        "-o",
        folder / "out.npy",
    ]
    source = Path(tensorweld.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, cwd=source)
    np.testing.assert_array_equal(np.load("out.npy"), X - Y)


def test_a_missing_program_is_a_usage_error(command):
    status, _, messages = command("")
    assert status == 2 and "Missing argument" in messages
