"""The command, its subcommands and its exit status."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tensorweld.cli.bench import bench
from tensorweld.cli.cache import cache
from tensorweld.cli.chat import chat
from tensorweld.cli.compile import compile
from tensorweld.cli.explain import explain
from tensorweld.cli.generate import generate
from tensorweld.cli.opt import opt
from tensorweld.cli.patterns import patterns
from tensorweld.cli.progress import showing_compiles
from tensorweld.cli.run import run
from tensorweld.cli.serve import serve
from tensorweld.cli.tune import tune
from tensorweld.cli.verify import verify
from tensorweld.errors import Error
from tensorweld.files import keeping_inputs
from tensorweld.version import __version__

BAD_INPUT = 2
_WITH_NO_PROGRESS_OF_THEIR_OWN = "opt", "run", "compile", "explain", "verify", "bench"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(opt)
app.command()(patterns)
app.command()(run)
app.command()(compile)
app.command()(explain)
app.command()(verify)
app.command()(bench)
app.command()(tune)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(cache)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorweld {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Optimize, compile and run StableHLO, linalg and ONNX programs, and language models."""
    if context.invoked_subcommand in _WITH_NO_PROGRESS_OF_THEIR_OWN:
        context.with_resource(showing_compiles())


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with keeping_inputs():
            app(arguments, prog_name="tensorweld")
    except Error as error:
        print(f"tensorweld: error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except MemoryError:
        print("tensorweld: error: the process ran out of memory", file=sys.stderr)
        sys.exit(BAD_INPUT)
