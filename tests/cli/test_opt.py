import io
import json
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from support.xla import op_names
from tensorweld.cli import main
from tensorweld.rewrites import rule as registry

DOCS = Path(__file__).parents[2] / "docs"
PROGRAM = """func.func @main(%x: tensor<8xi32>, %n: tensor<2xi32>) -> tensor<2xi32> {
  %a = stablehlo.slice %x [1:7] : (tensor<8xi32>) -> tensor<6xi32>
  %b = stablehlo.slice %a [2:4] : (tensor<6xi32>) -> tensor<2xi32>
  %c = stablehlo.add %b, %n : tensor<2xi32>
  return %c : tensor<2xi32>
}"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.mlir").write_text(PROGRAM)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured

    return run


def test_the_program_goes_to_standard_output_and_the_account_to_standard_error(command):
    out, err = command("opt", "in.mlir", "-p", "slice_slice", "--counts", "--trace")
    assert op_names(tw.parse(out)) == ["slice", "add"]
    assert err.splitlines() == [
        "slice_slice: Slice(Slice): i32[2] => Slice(Parameter): i32[2]  at in.mlir:3:8",
        "       1  slice_slice",
        "3 ops became 2",
    ]


def test_standard_input_may_hold_several_programs(command, monkeypatch):
    data = f"{PROGRAM}\n// -----\n{PROGRAM}".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert command("opt", "-").out.count("func.func public @main") == 2


def test_json_holds_the_counts_the_trace_and_the_program(command):
    Path("rules.mlir").write_text(
        "transform.apply_patterns to %f { transform.apply_patterns.enzyme_hlo.slice_slice }"
    )
    record = json.loads(command("opt", "in.mlir", "--json", "--trace", "-p", "rules.mlir").out)
    assert (record["counts"], record["trace"][0]["rule"]) == ({"slice_slice": 1}, "slice_slice")
    assert len(op_names(record["module"])) == record["ops_after"] == 2
    excluded = command("opt", "in.mlir", "--json", "-p", "rules.mlir", "-x", "slice_slice")
    assert json.loads(excluded.out)["counts"] == {}


@pytest.mark.parametrize("setting", ["n=[10, 20]", "1=n.npy"])
def test_a_specialized_program_is_saved_as_a_portable_artifact(command, setting):
    np.save("n.npy", np.int32([10, 20]))
    command("opt", "in.mlir", "--specialize", setting, "-o", "out.mlirbc")
    assert b"StableHLO_v" in Path("out.mlirbc").read_bytes()[:32]
    (result,) = tw.compile(tw.load("out.mlirbc"), "reference")(np.arange(8, dtype=np.int32))
    assert result.tolist() == [13, 24]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "slice_slise"], "the nearest is 'slice_slice'"),
        (["-p", "missing.mlir"], "cannot read missing.mlir"),
        (["--rules", "missing.py"], "cannot load rules from missing.py"),
        (["--specialize", "n"], "takes NAME=VALUE"),
        (["--specialize", "m=1"], "there is no argument 'm'"),
        (["--specialize", "n=four"], "not a number"),
        (["--specialize", "n=[1, [2]]"], "cannot specialize argument 1"),
    ],
)
def test_bad_input_gets_one_message_and_spares_the_output_file(command, arguments, message):
    Path("out.mlir").write_text("older")
    assert message in command("opt", "in.mlir", "-o", "out.mlir", *arguments, status=2).err
    assert Path("out.mlir").read_text() == "older"


def test_patterns_lists_the_rules(command):
    assert command("patterns", "iota_simplify").out.count("iota_simplify(1024)  A small") == 1
    entries = json.loads(command("patterns", "--json").out)
    assert [entry["name"] for entry in entries if not entry["summary"]] == []
    assert "the nearest is" in command("patterns", "slise", status=2).err


def test_the_rule_in_the_manual_can_be_loaded(command, monkeypatch):
    monkeypatch.setattr(registry, "_RULES", registry.registered_rules())
    section = (DOCS / "optimizer.md").read_text().partition("## Your own rules")[2]
    Path("mine.py").write_text(section.partition("```python")[2].partition("```")[0])
    Path("in.mlir").write_text("""func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %s = stablehlo.sine %x : tensor<f32>
      %c = stablehlo.cosine %x : tensor<f32>
      %y = stablehlo.divide %s, %c : tensor<f32>
      return %y : tensor<f32> }""")
    out, err = command("opt", "in.mlir", "--rules", "mine.py", "--numerics", "fast", "--counts")
    assert (op_names(out), "sine_over_cosine" in err) == (["tan"], True)


def test_the_page_of_rules_is_current(command):
    """`tensorweld patterns --markdown > docs/rules.md` writes it."""
    assert command("patterns", "--markdown").out == (DOCS / "rules.md").read_text()
