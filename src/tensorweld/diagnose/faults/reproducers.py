"""Writes a reduced program with its inputs, and the command that shows the fault again."""

from __future__ import annotations

import io
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorweld.diagnose.faults.cases import Case
from tensorweld.diagnose.results import as_saved
from tensorweld.files import write_files
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array
from tensorweld.rewrites.rule import user_rules


@dataclass(frozen=True)
class Reproducer:
    program: str
    inputs: str
    ops: int
    command: str
    reproduces: bool
    """Whether the files, read back, still go wrong."""


def write_reproducer(
    file: Path, program: bytes, arrays: Sequence[Array], case: Case, against: str
) -> tuple[str, str]:
    """The path of the inputs, and the command."""
    inputs, stream = file.with_name("inputs.npz"), io.BytesIO()
    saved: dict[str, Any] = {f"arg{at}": as_saved(array) for at, array in enumerate(arrays)}
    np.savez(stream, **saved)
    # A path that starts with a dash would be taken for an option.
    program_path, inputs_path = (
        os.path.join("." * str(x).startswith("-"), x) for x in (file, inputs)
    )
    words = ["tensorweld", "verify", program_path, "--input", inputs_path]
    command = shlex.join([*words, *_options(case, against)])
    script = {file.with_name("command.txt"): os.fsencode(f"{command}\n")}
    write_files({file: program, inputs: stream.getvalue()} | script, makes_folders=True)
    return str(inputs), command


def _options(case: Case, against: str) -> Iterator[str]:
    options, patterns = case.options, case.options.patterns
    if not isinstance(patterns, str | None):
        patterns = ";".join(x if isinstance(x, str) else x.name for x in patterns)
    values = {
        "--against": against if against != "interpreter" else None,
        "--target": case.target if case.target != "cpu" else None,
        "--numerics": options.numerics if options.numerics is not Numerics.DEFAULT else None,
        "--patterns": patterns,
        "--exclude": ";".join(options.exclude) or None,
        "--rtol": case.tolerance.rtol,
        "--atol": case.tolerance.atol,
    }
    pairs = [(option, value) for option, value in values.items() if value is not None]
    pairs += [("--donate", f"arg{at}") for at in options.donate]
    codes = (getattr(rule.apply, "__code__", None) for rule in user_rules().values())
    files = sorted({code.co_filename for code in codes if code})
    pairs += [("--rules", file) for file in files if os.path.isfile(file)]
    yield from (str(word) for pair in pairs for word in pair)
    if options.checks_memory:
        yield "--checked"
