"""`tensorweld opt`."""

from __future__ import annotations

import json
import re
import runpy
import sys
import warnings
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorweld
from tensorweld.cli import options
from tensorweld.cli.files import prints_to_terminal, read_modules, write_lines, write_output
from tensorweld.cli.inputs import position_of, read_input, read_shapes
from tensorweld.errors import ArgumentError
from tensorweld.files import note_input
from tensorweld.ir.numerics import Numerics

if TYPE_CHECKING:
    from tensorweld.compiler.module import Module
    from tensorweld.rewrites.report import Report


class Emit(StrEnum):
    TEXT = "text"
    ARTIFACT = "artifact"


def opt(
    program: options.ProgramPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, standard output.")
    ] = None,
    emit: Annotated[
        Emit | None,
        typer.Option(help="A portable artifact is the default only for a file named *.mlirbc."),
    ] = None,
    patterns: options.Patterns = None,
    exclude: options.Exclude = None,
    rules: options.Rules = None,
    specialize: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE|NAME=FILE.npy",
            help="Make an argument, by name or position, a constant. It leaves the signature.",
        ),
    ] = None,
    shapes: options.Shape = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    counts: Annotated[
        bool, typer.Option("--counts", help="Say how often each rule fired.")
    ] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Show every firing.")] = False,
    as_json: options.Json = False,
    function: options.Function = None,
) -> None:
    """Rewrite a program and print it as StableHLO."""
    to_file = output is not None and str(output) != "-"
    emit = emit or (Emit.ARTIFACT if output and output.suffix == ".mlirbc" else Emit.TEXT)
    if output and output.suffix.lower() == ".onnx":
        raise ArgumentError(f"opt writes StableHLO, not ONNX: name another file than {output}")
    modules = read_modules(program, function, may_replace=function is None)
    if emit is Emit.ARTIFACT:
        if len(modules) > 1:
            raise ArgumentError(f"a portable artifact holds one program, not {len(modules)}")
        if not to_file and (as_json or prints_to_terminal()):
            raise ArgumentError("a portable artifact is binary: name a file for it with -o")

    selected = chosen_patterns(patterns, rules)
    results, records = [], []
    for module in modules:
        report, values = tensorweld.Report(trace), _values(module, specialize or ())
        fixed = read_shapes(shapes, module.program.param_names) if shapes else None
        with warnings.catch_warnings(record=True) as caught:
            better = tensorweld.optimize(
                module,
                selected,
                exclude or (),
                values,
                shapes=fixed,
                numerics=numerics,
                report=report,
            )
        results.append(better)
        records.append(
            _record(module, better, report) | ({} if to_file else {"module": str(better)})
        )
        notes = [f"tensorweld: warning: {warning.message}" for warning in caught]
        if not as_json:
            notes += [*map(str, report.firings), *(_count_lines(records[-1]) if counts else ())]
        sys.stderr.writelines(f"{note}\n" for note in notes)

    if emit is Emit.ARTIFACT:
        write_output(results[0].portable_artifact(), output)
    elif to_file or not as_json:
        write_output("// -----\n".join(map(str, results)).encode(), output)
    if as_json:
        write_lines(map(json.dumps, records))


def chosen_patterns(patterns: Sequence[str] | None, rules: Sequence[Path] | None) -> str | None:
    """Loads the files of rules too, since the patterns may name theirs."""
    for path in rules or ():
        _add_rules(path)
    return None if patterns is None else "\n".join(map(_list_or_script, patterns))


def _add_rules(path: Path) -> None:
    note_input(path)
    try:
        runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise ArgumentError(
            f"cannot load rules from {path}: {type(error).__name__}: {error}"
        ) from None


def _list_or_script(text: str) -> str:
    """No list of names has a dot or a slash, and no script is one line without braces."""
    from tensorweld.frontends.reading import read_file  # --help needs no MLIR.
    from tensorweld.frontends.text import decode

    if re.search(r"[./\\]", text) and "{" not in text:
        note_input(text)
        return decode(read_file(text), text).removeprefix("\ufeff")
    return text


def _values(module: Module, settings: Sequence[str]) -> dict[int, Any]:
    values: dict[int, Any] = {}
    for setting in settings:
        names = module.program.param_names
        name, equals, _ = setting.partition("=")
        if not equals:
            raise ArgumentError(f"--specialize takes NAME=VALUE, not {setting!r}")
        if (position := position_of(name, names)) in values:
            raise ArgumentError(f"--specialize gives the argument {names[position]} twice")
        ((_, values[position]),) = read_input(setting, names)
    return values


def _record(before: Module, after: Module, report: Report) -> dict[str, Any]:
    record = {
        "ops_before": before.program.module.op_count,
        "ops_after": after.program.module.op_count,
        "counts": dict(report.counts.most_common()),
        "over_budget": dict(report.over_budget),
        "unfinished": report.unfinished,
    }
    firings = [firing._asdict() | {"location": str(firing.location)} for firing in report.firings]
    return record | {"trace": firings} if report.trace else record


def _count_lines(record: dict[str, Any]) -> list[str]:
    return [
        *(f"{count:8}  {name}" for name, count in record["counts"].items()),
        *(f"{n:8}  {name} (refused: too costly)" for name, n in record["over_budget"].items()),
        f"{record['ops_before']} ops became {record['ops_after']}",
    ]
