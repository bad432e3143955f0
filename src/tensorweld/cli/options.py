"""The arguments and options that several subcommands take."""

from pathlib import Path
from typing import Annotated

import typer

from tensorweld.ir import numerics

ProgramPath = Annotated[
    str,
    typer.Argument(help="StableHLO (text or bytecode), linalg or ONNX; - is standard input."),
]
Function = Annotated[
    str | None, typer.Option(help="The entry function, if it is not @main or the only one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

Input = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE.npy|NAME=VALUE|FILE.npz",
        help="An argument, by name or position, or an archive of them. Others are random.",
    ),
]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=2x3",
        help="The shape of an argument with dynamic dimensions, or an ONNX dimension's size.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of random arguments.")]

Target = Annotated[
    str, typer.Option(help="cpu, opencl, cuda, hip, or reference for the interpreter.")
]
CompiledTarget = Annotated[str, typer.Option(help="cpu, opencl, cuda or hip.")]
Threads = Annotated[int | None, typer.Option(help="By default, one for each core.")]
Numerics = Annotated[numerics.Numerics, typer.Option(help="How far rounding may change.")]
Checked = Annotated[
    bool, typer.Option("--checked", help="Test every load and store of the generated code.")
]
Donate = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="An argument that may be overwritten.")
]
Specialize = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Compile for this argument's value.")
]

Patterns = Annotated[
    list[str] | None,
    typer.Option(
        "--patterns",
        "-p",
        metavar="LIST|FILE",
        help="The rules to run: 'slice_slice<16>;iota_simplify(1024)', or a transform script.",
    ),
]
Exclude = Annotated[
    list[str] | None, typer.Option("--exclude", "-x", metavar="LIST", help="Rules not to run.")
]
Rules = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.py", help="Run this Python file first, to add its rules."),
]
