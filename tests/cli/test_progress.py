import io
import sys
import time

import pytest

from support.stablehlo_text import one_op
from tensorweld.cli import main, progress
from tensorweld.compiler import pipeline


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (True, 600), (False, 0)])
def test_only_a_long_compile_on_a_terminal_shows_its_phase(
    tmp_path, monkeypatch, is_terminal, quiet
):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    def slowly(*arguments):
        deadline = time.monotonic() + (60 if is_shown else 0.3)
        while "fusing" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
        return schedule(*arguments)

    is_shown, stream, schedule = is_terminal and not quiet, Stream(), pipeline.schedule
    (path := tmp_path / "p.mlir").write_text(one_op("negate", "f32[2,3]", "f32[2,3]"))
    monkeypatch.setenv("TENSORWELD_CACHE_SIZE", "0")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(pipeline, "schedule", slowly)
    monkeypatch.setattr(sys, "stderr", stream)
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(path)])
    assert ("compiling: fusing" in stream.getvalue()) == is_shown
