"""`tensorweld verify`."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

import tensorweld
from tensorweld.cli import options
from tensorweld.cli.files import read_modules, write_lines
from tensorweld.cli.inputs import announce_random, make_arguments, position_of
from tensorweld.cli.opt import chosen_patterns
from tensorweld.diagnose.sample_inputs import passing_checks
from tensorweld.ir.numerics import Numerics

FAILED_CHECK = 1


def verify(
    program: options.ProgramPath,
    inputs: options.Input = None,
    shapes: options.Shape = None,
    seed: options.Seed = 0,
    against: Annotated[
        str, typer.Option(help="The reference: interpreter, xla or onnxruntime.")
    ] = "interpreter",
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Name the stage and the one decision at fault.")
    ] = False,
    reduce: Annotated[
        bool, typer.Option("--reduce", help="Write a minimal program that fails, and its inputs.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder for --reduce. By default, NAME.reduced."),
    ] = None,
    dump_dir: Annotated[
        Path | None, typer.Option(help="Write every stage there, down to assembly.")
    ] = None,
    checked: options.Checked = False,
    rtol: Annotated[float | None, typer.Option(help="A fixed relative tolerance.")] = None,
    atol: Annotated[float | None, typer.Option(help="A fixed absolute tolerance.")] = None,
    as_json: options.Json = False,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    donate: options.Donate = None,
    specialize: options.Specialize = None,
    patterns: options.Patterns = None,
    exclude: options.Exclude = None,
    rules: options.Rules = None,
    function: options.Function = None,
) -> None:
    """Compare a program's compiled results with a reference's, and find out why they differ."""
    if against == "xla":
        import jax  # noqa: F401  (it can quiet XLA's log only before MLIR has loaded)

    from tensorweld.diagnose.formatting import visible  # --help need not load the compiler.

    def progress(message: str) -> None:
        print(visible(message), file=sys.stderr)

    modules, selected = read_modules(program, function), chosen_patterns(patterns, rules)
    folder = output or Path(f"{'stdin' if program == '-' else Path(program).stem}.reduced")
    all_right = True
    for number, module in enumerate(modules, 1):
        names = module.program.param_names
        arguments, random = make_arguments(module.program, inputs or (), shapes or (), seed)
        announce_random(random, seed)
        part = f"program{number}" * (len(modules) > 1)
        check = functools.partial(
            tensorweld.verify,
            module,
            against=against,
            target=target,
            checked=checked,
            rtol=rtol,
            atol=atol,
            bisect=bisect,
            reduce=reduce and folder / part,
            dump_dir=dump_dir and dump_dir / part,
            progress=progress,
            threads=threads,
            numerics=numerics,
            donate=[position_of(name, names) for name in donate or ()],
            specialize_argnums=[position_of(name, names) for name in specialize or ()],
            patterns=selected,
            exclude=exclude or (),
        )
        found = passing_checks(check, arguments, random)
        if found.dumped:
            progress(f"wrote {len(found.dumped)} files into {dump_dir}")
        write_lines([found.json() if as_json else str(found)])
        all_right &= found.ok
    if not all_right:
        raise typer.Exit(FAILED_CHECK)
