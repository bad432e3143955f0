import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.native import normal
from support.stablehlo_text import one_op
from tensorweld.cli import main
from tensorweld.diagnose import roofline

LINALG_CASES = sorted((Path(__file__).parents[1] / "cases" / "linalg").glob("02*.mlir"))


def iterate(x, w, trips):
    return lax.fori_loop(0, trips, lambda i, y: y.at[i].set(jnp.tanh(y.sum(0) @ w)), x)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line among sample files, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(roofline, "_BEYOND_CACHES", 1 << 20)
    monkeypatch.setattr(roofline, "_ROUNDS", 1)
    lowered = jax.jit(iterate).lower(normal(96, 64), normal(64, 64), np.int32(5))
    Path("loop.mlir").write_text(lowered.as_text(debug_info=True))
    Path("open.mlir").write_text(one_op("negate", "f32[?,3]", "f32[?,3]"))
    Path("two.mlir").write_text("\n// -----\n".join([one_op("sine", "f32[9]", "f32[9]")] * 2))
    np.save("trips.npy", np.int32(5))

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code, *capsys.readouterr()

    return run


def test_explain_prints_tables(command):
    status, text, messages = command("explain loop.mlir --stages --code")
    assert (status, messages) == (0, "")
    for expected in ("1 copy", "peak memory", "test_explain_and_bench.py:", "lanes along", "tanh("):
        assert expected in text


def test_donation_removes_the_copy(command):
    stats = [
        json.loads(command(f"explain loop.mlir --json {x}")[1])["stats"] for x in ("", "--donate x")
    ]
    assert [each["copies"] for each in stats] == [1, 0]


def test_a_file_name_chooses_the_form(command):
    for name in ("out.html", "out.json", "out.txt"):
        assert command(f"explain two.mlir -o {name}") == (0, "", "")
    assert Path("out.html").read_text().count("<article>") == 2
    assert [json.loads(x)["name"] for x in Path("out.json").read_text().splitlines()] == [
        "main"
    ] * 2
    assert Path("out.txt").read_text().count("main: 1 kernel") == 2


def test_xla_is_timed_on_the_given_shapes(command):
    status, output, _ = command("bench open.mlir --shape 0=2x3 --xla --seconds 0.01 --json")
    assert status == 0
    assert json.loads(output)["xla"]["platform"] == "cpu"


def test_explain_takes_dynamic_shapes_and_linalg(command):
    found = json.loads(command("explain open.mlir --shape 0=1000x3 --json")[1])
    assert found["memory"]["arguments"] == 4096 * 3 * 4 + 8  # At its capacity, and its count.
    (case,) = LINALG_CASES
    assert "1 kernel, 0 copies" in command(f"explain {case}")[1]


@pytest.mark.parametrize(
    "line, message",
    [
        ("explain open.mlir", "give its --input or its --shape"),
        ("explain loop.mlir --json --html", "choose one"),
        ("explain loop.mlir --donate y", "no argument 'y'"),
        ("explain loop.mlir --specialize trips", "give its --input"),
        ("explain loop.mlir -o missing/out.html", "cannot write"),
        ("bench loop.mlir --seconds inf", "must be finite"),
        ("bench loop.mlir --threads 0", "threads must be"),
    ],
)
def test_bad_input(command, line, message):
    status, output, messages = command(line)
    assert (status, output) == (2, "") and message in messages


def test_bench_counts_and_times_each_step(command):
    line = "bench loop.mlir --input trips=trips.npy --donate x --seconds 0 --threads 1 --xla --json"
    found = json.loads(command(line)[1])
    steps = found["steps"]
    (loop,) = (step for step in steps if step["kind"] == "loop")
    kernels = [step for step in steps if step["kind"] == "kernel" and step["inside"]]
    assert loop["runs"] == 1 and {step["runs"] for step in kernels} == {5}
    assert max(step["runs"] for step in steps) == 6  # the loop's test
    timed = [step for step in kernels if step["seconds"] is not None]
    assert timed and 0 < max(step["seconds"] for step in timed) <= loop["seconds"]
    for step in timed:
        assert step["flops_a_second"] == pytest.approx(5 * step["flops"] / step["seconds"])
        assert step["of_flop_peak"] == step["flops_a_second"] / found["peaks"]["f32_flops_a_second"]
    assert [x["threads"] for x in found["estimated_speedups"]] == [8, 64]
    assert found["time"]["runs"] == found["xla"]["time"]["runs"] == 3


def test_bench_prints_a_table(command):
    status, text, messages = command("bench loop.mlir --input trips=trips.npy --seconds 0")
    assert status == 0 and "random values (seed 0) for x, w" in messages
    assert "GB/s to memory" in text and "of peak" in text and "in line" in text
    assert "estimate from task times" in text
