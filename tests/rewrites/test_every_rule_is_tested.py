"""support/rule_coverage.py makes the check as a whole run ends. This shows that it can fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import tensorweld

ONE_RULE = """
from support.rewriting import arg, assert_rewrites, assert_unchanged
x = arg("f32[2]")
def test_fires(): assert_rewrites("mul_simplify", x * 1)
def test_declines(): assert_unchanged("mul_simplify", x * 2)
def test_only_declines(): assert_unchanged("add_simplify", x + 1)
"""


def test_a_whole_run_names_the_rules_that_no_test_saw_fire(tmp_path):
    tests = Path(__file__).parents[1]
    shutil.copytree(tests / "support", tmp_path / "support")
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "rewrites").mkdir()
    (tmp_path / "rewrites/test_one.py").write_text(ONE_RULE)
    environment = os.environ | {"PYTHONPATH": str(Path(tensorweld.__file__).parents[1])}
    command = [sys.executable, "-m", "pytest", "-n", "1"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert "3 passed" in run.stdout
    assert "add_simplify fired in no test" in run.stdout
    assert " add_simplify declined" not in run.stdout
    assert " mul_simplify " not in run.stdout
