"""`tensorweld run`."""

from __future__ import annotations

import dataclasses
import io
import json
import sys
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tensorweld
from tensorweld.cli import options
from tensorweld.cli.files import read_modules, write_lines, write_output
from tensorweld.cli.inputs import announce_random, make_arguments
from tensorweld.diagnose.results import CSR_PARTS, as_saved, jsonable, named_results
from tensorweld.diagnose.sample_inputs import passing_checks
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array, TensorType, dtype_of


def run(
    program: options.ProgramPath,
    inputs: options.Input = None,
    shapes: options.Shape = None,
    seed: options.Seed = 0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the results: as arrays in .npz or .npy."),
    ] = None,
    as_json: options.Json = False,
    target: options.Target = "cpu",
    checked: options.Checked = False,
    threads: options.Threads = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    function: options.Function = None,
) -> None:
    """Compile a program, run it once and print its results."""
    results: dict[str, Array] = {}
    reports = []
    for module in read_modules(program, function):
        executable = tensorweld.compile(module, target, threads, numerics=numerics, checked=checked)
        arguments, random = make_arguments(module.program, inputs or (), shapes or (), seed)
        announce_random(random, seed)
        outputs = passing_checks(executable, arguments, random)
        named = dict(named_results(module, outputs, len(results)))
        results |= named
        reports.append((list(named), dataclasses.asdict(executable.stats)))

    suffix = output.suffix.lower() if output else ""
    saves_arrays = suffix in (".npy", ".npz")
    if saves_arrays:
        write_output(_saved(results, suffix), output)
    if as_json or suffix == ".json":
        lines = [
            json.dumps(
                {
                    "results": [_record(name, results[name], not saves_arrays) for name in names],
                    "stats": stats,
                }
            )
            for names, stats in reports
        ]
    elif saves_arrays:
        return
    else:
        lines = [
            _listing(name, result, whole=output is not None) for name, result in results.items()
        ]
    write_lines(lines, None if saves_arrays else output)


def _saved(named: Mapping[str, Array], suffix: str) -> bytes:
    stream, results = io.BytesIO(), list(named.values())
    if not all(isinstance(result, np.ndarray) for result in results):
        import scipy.sparse  # --help needs no SciPy.

        if suffix != ".npz" or len(results) > 1:
            raise ArgumentError("a sparse result can be saved as .json, or alone as .npz")
        scipy.sparse.save_npz(stream, results[0])
        return stream.getvalue()
    arrays = list(map(as_saved, results))
    if suffix == ".npz":
        with zipfile.ZipFile(stream, "w") as archive:  # `savez` has no room for a result `file`.
            for name, array in zip(named, arrays):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        np.save(stream, arrays[0])
    else:
        raise ArgumentError(f"a .npy file holds one array, not {len(arrays)} results: use .npz")
    return stream.getvalue()


def _listing(name: str, result: Any, whole: bool) -> str:
    is_text = result.dtype.kind == "U"
    type_ = "strings" if is_text else TensorType(result.shape, dtype_of(result.dtype))
    threshold = sys.maxsize if whole else None
    show = partial(np.array2string, separator=", ", threshold=threshold, floatmode="unique")
    if isinstance(result, np.ndarray):
        return f"{name}: {type_}\n{show(result)}"
    parts = (f"{part}: {show(getattr(result.tocsr(), part))}" for part in CSR_PARTS)
    return "\n".join([f"{name}: {type_}, in CSR", *parts])


def _record(name: str, result: Any, with_values: bool) -> dict[str, Any]:
    record = {"name": name, "dtype": result.dtype.name, "shape": result.shape}
    if with_values and not isinstance(result, np.ndarray):
        return record | {
            part: jsonable(getattr(result.tocsr(), part).tolist()) for part in CSR_PARTS
        }
    return record | {"values": jsonable(result.tolist())} if with_values else record
