"""`tensorweld patterns`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from tensorweld.cli import options
from tensorweld.cli.files import write_output


def patterns(
    words: Annotated[
        list[str] | None, typer.Argument(help="List only rules whose names hold one of these.")
    ] = None,
    as_json: options.Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a reference page.")] = False,
) -> None:
    """List the rewrite rules."""
    from tensorweld.rewrites import catalogue  # --help need not load every rule.

    entries = catalogue.entries(words or ())
    if as_json:
        text = json.dumps([entry._asdict() for entry in entries]) + "\n"
    else:
        show = catalogue.as_markdown if markdown else catalogue.as_text
        text = show(entries, catalogue.idle_names(words or ()))
    write_output(text.encode())
