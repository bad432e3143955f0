"""The manual's figures are those of benchmarks/results."""

import copy
import re
import sys

import pytest

import recording
import report

RESULTS = report.load(report.ROOT / "benchmarks" / "results")


@pytest.mark.parametrize("path", report.render(RESULTS))
def test_the_figures_are_current(path):
    """`python benchmarks/report.py` writes them."""
    assert report.render(RESULTS)[path] == (report.ROOT / path).read_text("utf-8")


def test_every_section_and_every_record_is_shown():
    text = "".join(report.render(RESULTS).values())
    assert {found[2] for found in report.GENERATED.finditer(text)} == report.SECTIONS.keys()
    assert set(re.findall(r"benchmarks/results/([\w-]+)\.json", text)) == RESULTS.keys()


def test_a_loss_a_failure_and_another_processor_reach_the_pages():
    results = copy.deepcopy(RESULTS)
    results["jax"]["machine"]["processor"] = "Another"
    results["jax"]["rows"]["gru_scan"]["speedup"] = 0.25
    results["jax"]["rows"]["rk4_scan"] = {
        "xla_ms": 2.0,
        "tensorweld_status": "wrong",
        "tuned_status": "crash",
    }
    pages = report.render(results)
    assert re.search(r"at least 0\.25x \(`gru_scan`\) \| \d+ cores? of Another", pages["README.md"])
    assert "| `gru_scan` | XLA | 0.25x |" in pages["docs/benchmarks.md"]
    assert "| `rk4_scan` | 2.00 | wrong |" in pages["docs/benchmarks.md"]
    assert "rk4_scan" not in pages["docs/speed.svg"]


def test_a_record_has_its_command_without_this_machines_folders(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    command = ["/a/decode.py", "/home/me/135M", "--json", str(path), "--tokens", "2"]
    monkeypatch.setattr(sys, "argv", command)
    recording.save(path, recording.installed("numpy", "absent"), {"case": {"ms": 1 / 3}}, count=1)
    record = report.load(tmp_path)["run"]
    assert record["command"] == "python benchmarks/decode.py 135M --tokens 2"
    assert list(record["versions"]) == ["Python", "numpy"]
    assert (record["rows"], record["summary"]) == ({"case": {"ms": 0.33333}}, {"count": 1})
