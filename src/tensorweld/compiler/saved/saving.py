"""`save`: compiles a program for ranges of sizes, and writes it as a folder."""

from __future__ import annotations

import json
import os
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.compiler.saved import coverage, manifest
from tensorweld.compiler.saved.coverage import Code, Explorer, paths_of
from tensorweld.compiler.saved.library import LibraryBuilder
from tensorweld.compiler.saved.planning import Planner
from tensorweld.compiler.saved.ranges import Ranges
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.files import replacing_folder
from tensorweld.frontends.protocol import Convention, SourceProgram
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.machine import Machine
from tensorweld.ir.progress import compiling
from tensorweld.runtime.forks import no_fork
from tensorweld.runtime.processors import FEATURE_BITS, architecture, processor_named
from tensorweld.version import __version__


@no_fork()
@compiling()
def save(
    program: SourceProgram,
    options: Options,
    spare_bytes: int,
    folder: str | os.PathLike[str],
    cpu: str | None,
    shapes: Mapping[str, Any] | None,
) -> manifest.Manifest:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"save takes a folder's path, not {folder!r:.80}")
    if options.checks_memory:
        raise UnsupportedError("checked mode cannot be saved: it reports to Python")
    for at in range(len(program.param_types)):
        if kind := program.special_kind(at):
            raise UnsupportedError(f"{program.describe_param(at)} is {kind}, which cannot be saved")
    machine, ranges = processor_named(cpu), Ranges(program, shapes)
    explorer = Explorer(
        program,
        ranges,
        replace(options, tuning=None),
        spare_bytes,
        gc_paused()(lambda graph, options: pipeline.lower(graph, options, machine)),
    )
    with replacing_folder(Path(os.fsdecode(folder)), manifest.FILES, _is_saved) as draft:
        paths = _write_code(explorer, program, ranges, machine, draft)
        fields = {
            "name": program.main.name,
            "platform": f"linux-{architecture(machine)}",
            "cpu": {"name": machine.name, "features": sorted(machine.features & {*FEATURE_BITS})},
            "numerics": options.numerics.value,
            "inputs": _inputs(program, ranges),
            "outputs": _outputs(program, paths),
            "ranges": ranges.of,
            "variants": list(map(_stats, paths)),
            "onnx": program.describe_model(),
        }
        (draft / manifest.HEADER).write_text(_header(fields))
        manifest.write(draft, fields)
    return fields


def _is_saved(folder: Path) -> bool:
    """Even if it is damaged: saving again is how that is mended."""
    marks = {manifest.MANIFEST: manifest.FORMAT.encode(), manifest.HEADER: b"TENSORWELD_MODEL_H"}
    present = (name for name in marks if (folder / name).is_file())
    return any(marks[name] in (folder / name).read_bytes() for name in present)


def _write_code(
    explorer: Explorer, program: SourceProgram, ranges: Ranges, machine: Machine, folder: Path
) -> list[coverage.Path]:
    """Gives the paths that end in a result."""
    paths, refusals = [], []
    with open(folder / manifest.WEIGHTS, "w+b") as weights:
        library = LibraryBuilder(machine, weights)
        planner = Planner(program, ranges, machine, library.add)
        for path in paths_of(explorer):
            planner.add(path)
            if isinstance(path.end, str):
                refusals.append(path.end)
            else:
                paths.append(path)
        if not paths:
            raise ArgumentError(f"the program takes no sizes in {ranges}: {refusals[0]}")
        count = len(paths[0].code.boundary.bounded_axes)
        plan = planner.text(count, library.links, *library.finish_weights())
    library.write(plan, folder / manifest.LIBRARY)
    return paths


def _inputs(program: SourceProgram, ranges: Ranges) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": type_.dtype.name,
            "shape": [ranges.names.get((at, axis), n) for axis, n in enumerate(type_.shape)],
        }
        for at, (name, type_) in enumerate(zip(program.param_names, program.param_types))
    ]


def _outputs(program: SourceProgram, paths: Sequence[coverage.Path]) -> list[dict[str, Any]]:
    """What holds on every path. A size that does not is None."""

    def common(values: Any) -> Any:
        return distinct.pop() if len(distinct := set(values)) == 1 else None

    outputs = []
    for at, (name, *_) in enumerate(zip(_result_names(program), _results(paths[0], 0))):
        dtypes, shapes, aliases = zip(
            *(_results(path, len(program.param_types))[at] for path in paths)
        )
        if common(zip(dtypes, map(len, shapes))) is None:
            raise UnsupportedError(
                f"the result {name!r} cannot be saved: its rank depends on sizes"
            )
        shape = list(map(common, zip(*shapes)))
        outputs.append(
            {"name": name, "dtype": dtypes[0], "shape": shape, "overwrites": common(aliases)}
        )
    return outputs


def _result_names(program: SourceProgram) -> Any:
    return program.result_names or map("result{}".format, range(2**31))


def _results(path: coverage.Path, argument_count: int) -> list[tuple[str, list[Any], int | None]]:
    """For each, its element type, its static sizes and the argument that it overwrites."""
    code, found = path.code, []
    assert isinstance(path.end, Convention)
    cuts = {cut.result: cut.counts for cut in path.end.cuts}
    aliases = {at: code.operands[param] for at, param in code.native.aliases}
    for at, (type_, bounded) in enumerate(zip(code.types, code.boundary.bounded_axes)):
        is_cut = [bool(x) for x in cuts.get(at, [None] * type_.rank)]
        shape = [None if is_cut[a] or a in bounded else n for a, n in enumerate(type_.shape)]
        is_in_place = aliases.get(at, argument_count) < argument_count and None not in shape
        found.append((type_.dtype.name, shape, aliases[at] if is_in_place else None))
    return found


def _stats(path: coverage.Path) -> dict[str, int]:
    programs = [step.native for step in path.steps if isinstance(step, Code)]
    names = "kernels", "allocs", "copies", "temp_bytes"
    stats = {name: sum(getattr(x.stats, name) for x in programs) for name in names}
    return stats | {"thread_bytes": sum(x.scratch_bytes for x in programs)}


def _header(fields: manifest.Manifest) -> str:
    """Names go through JSON, so that none can end its comment."""

    def line(kind: str, at: int, port: dict[str, Any]) -> str:
        sizes = ", ".join("?" if n is None else json.dumps(n) for n in port["shape"])
        donated = port.get("overwrites")
        note = "" if donated is None else f", may overwrite input {donated}"
        return f"//   {kind} {at}: {json.dumps(port['name'])}, {port['dtype']}[{sizes}]{note}\n"

    lines = [line(kind, *x) for kind in ("input", "output") for x in enumerate(fields[f"{kind}s"])]
    lines += [
        f"//   {json.dumps(name)} is {a} to {b}\n" for name, (a, b) in fields["ranges"].items()
    ]
    template = resources.files(__package__).joinpath("model.h.in").read_text()
    return string.Template(template).substitute(
        producer=f"tensorweld {__version__}",
        ports="".join(lines),
        inputs=len(fields["inputs"]),
        outputs=len(fields["outputs"]),
    )
