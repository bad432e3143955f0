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
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import tensorweld
from tensorweld.cli.files import (
    FunctionOption,
    JsonOption,
    NumericsOption,
    ProgramArgument,
    read_modules,
    write_output,
)
from tensorweld.cli.inputs import InputOption, SeedOption, ShapeOption, make_arguments
from tensorweld.compiler.saving import CSR_PARTS, as_saved, jsonable, named_results
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array, TensorType, dtype_of

if TYPE_CHECKING:
    pass

TargetOption = Annotated[
    str, typer.Option(help="cpu, opencl, cuda, hip, or reference for the interpreter.")
]
CheckedOption = Annotated[
    bool, typer.Option("--checked", help="Test every load and store of the generated code.")
]


def run(
    program: ProgramArgument,
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    seed: SeedOption = 0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the results: as arrays in .npz or .npy."),
    ] = None,
    as_json: JsonOption = False,
    target: TargetOption = "cpu",
    checked: CheckedOption = False,
    threads: Annotated[int | None, typer.Option(help="By default, one for each core.")] = None,
    numerics: NumericsOption = Numerics.DEFAULT,
    function: FunctionOption = None,
) -> None:
    """Compile a program, run it once and print its results."""
    results: dict[str, Array] = {}
    reports = []
    for module in read_modules(program, function):
        executable = tensorweld.compile(module, target, threads, numerics=numerics, checked=checked)
        arguments, random = make_arguments(module.program, inputs or (), shapes or (), seed)
        if random:
            print(f"random values (seed {seed}) for {', '.join(random)}", file=sys.stderr)
        named = dict(named_results(module, executable(*arguments), len(results)))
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
    write_output("".join(f"{line}\n" for line in lines).encode(), None if saves_arrays else output)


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
    type_ = TensorType(result.shape, dtype_of(result.dtype))
    threshold = sys.maxsize if whole else None
    show = partial(np.array2string, separator=", ", threshold=threshold, floatmode="unique")
    if isinstance(result, np.ndarray):
        return f"{name}: {type_}\n{show(result)}"
    parts = (f"{part}: {show(getattr(result, part))}" for part in CSR_PARTS)
    return "\n".join([f"{name}: {type_}, in CSR", *parts])


def _record(name: str, result: Any, with_values: bool) -> dict[str, Any]:
    record = {"name": name, "dtype": result.dtype.name, "shape": result.shape}
    if with_values and not isinstance(result, np.ndarray):
        return record | {part: jsonable(getattr(result, part).tolist()) for part in CSR_PARTS}
    return record | {"values": jsonable(result.tolist())} if with_values else record
