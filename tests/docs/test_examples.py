"""Every example in the manual runs, and prints what the manual says it does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import manual
from support.toolchains import need_opencl, need_program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if manual.examples(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_a_page(page, tmp_path):
    if any("opencl" in x.code for x in manual.examples(page.read_text(encoding="utf-8"))):
        need_opencl()
    if "tensorweld compile " in "".join(x.code for x in manual.examples(page.read_text("utf-8"))):
        need_program("cc", "gcc")
    if "import torch" in "".join(x.code for x in manual.examples(page.read_text("utf-8"))):
        pytest.importorskip("torch", reason="it needs the `torch` extra")
    done = subprocess.run(
        [sys.executable, "-P", manual.__file__, page],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("```python\nx = 1\n```\n```python\nprint(x)  # 2\n```", "page.md:5 shows '2'"),
        ("```sh\necho a; echo b\n```\n\n```text\nb\na\n```", "shows 'a'"),
        ("<!-- not run: why -->\n```sh\nfalse\n```\n```sh\nfalse\ntrue\n```", "page.md:6 fails"),
        ("```sh\nfalse  # exits 1\nfalse  # exits 2\n```", "page.md:2 fails"),
    ],
)
def test_a_wrong_page_fails(tmp_path, text, problem):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=problem):
        manual.run(str(page))
