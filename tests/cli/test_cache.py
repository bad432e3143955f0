import json

import numpy as np
import pytest

from tensorweld.cli import main
from tensorweld.runtime.cache import ArrayCache, ObjectCache
from tensorweld.runtime.cache_folder import Section


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `tensorweld cache` on a cache with one entry in each section."""
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    for section in (Section.OBJECTS, Section.TUNING):
        ObjectCache.default(section).put("key", bytes(100))
    ArrayCache.default().mapped("key", {"x": np.ones(1000)}.items)

    def run(line=""):
        with pytest.raises(SystemExit) as exit_:
            main(["cache", *line.split()])
        return exit_.value.code, *capsys.readouterr()

    return run


def counts(command):
    return [row["entries"] for row in json.loads(command("--json")[1])["sections"].values()]


def test_it_shows_the_folder_and_every_section(command, tmp_path):
    status, output, _ = command()
    assert status == 0
    assert output.startswith(f"{tmp_path}\n") and output.count(" 1 entry ") == len(Section)
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert json.loads(command("show --json")[1])["bytes"] == stored


@pytest.mark.parametrize("line", ["clear", "--clear"])
def test_clearing_removes_entries_and_nothing_else(command, tmp_path, line):
    own = [tmp_path / "notes.txt", tmp_path / "arrays" / "2024"]
    for path in own:
        path.write_text("mine")
    assert command("clear arrays")[0] == 0
    assert counts(command) == [1, 1, 0]
    assert command(line)[2].startswith("removed 2 entries")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(own)


def test_it_says_why_a_folder_is_not_used(command, tmp_path):
    tmp_path.chmod(0o777)
    assert "is not used: other users can write" in command()[1]


def test_an_unknown_section_clears_nothing(command):
    status, _, message = command("clear objects weights")
    assert (status, counts(command)) == (2, [1, 1, 1])
    assert "only objects, tuning, arrays" in message
