"""What the commands for language models share: their options, and loading with progress."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorweld.cli.files import write_output

if TYPE_CHECKING:
    from tensorweld.llm import Model
    from tensorweld.llm.files import Progress

Name = Annotated[
    str, typer.Argument(help="An ONNX export, or a checkpoint: a folder or a hub name.")
]
Weights = Annotated[
    str | None, typer.Option(help="For a checkpoint: int8 (the default), int4 or original.")
]
Context = Annotated[
    int | None, typer.Option(help="The most tokens in all. By default the model's, up to 8192.")
]
Unset = Annotated[
    list[str] | None, typer.Option(help="An entry of generation_config.json to do without.")
]
NewTokens = Annotated[
    int, typer.Option("--max-new-tokens", "--max-tokens", "-n", min=0, help="Stop after these.")
]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample from the likeliest tokens with this probability.")
]
MinP = Annotated[
    float | None, typer.Option(help="Sample from tokens with this share of the top probability.")
]
Penalty = Annotated[float | None, typer.Option(help="Above 1, repeated tokens are less likely.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="Text at which to stop. It may be repeated.")]
System = Annotated[str | None, typer.Option(help="A system message for the chat.")]
Speculate = Annotated[
    bool, typer.Option(help="Verify drafts from the context. The text is the same.")
]


def load(name: str, threads: int | None, unset: list[str] | None, **options: Any) -> Model:
    from tensorweld import llm

    changes = dict.fromkeys(unset or ())
    with _progress() as progress:
        return llm.load(name, threads, generation_config=changes, progress=progress, **options)


def sampling(stop: list[str] | None, **options: Any) -> dict[str, Any]:
    """Arguments of `generate`, which are refused now, and not after a long load."""
    from tensorweld.llm.sampling import Sampling
    from tensorweld.llm.text import stop_strings

    given = {name: value for name, value in options.items() if value is not None}
    Sampling(**given)
    return given | {"stop": stop_strings(stop) or None}


def show(text: str) -> None:
    write_output(text.encode(getattr(sys.stdout, "encoding", None) or "utf-8", "replace"))


@contextmanager
def _progress() -> Iterator[Progress]:
    """A bar on a terminal, and else a line as each stage begins."""
    stages: dict[str, Any] = {}
    if not sys.stderr.isatty():

        def announce(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = print(f"{stage}...", file=sys.stderr, flush=True)

        yield announce
        return
    from rich import console, markup, progress

    columns = progress.SpinnerColumn(), *progress.Progress.get_default_columns()[:3]
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:

        def draw(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(markup.escape(stage), total=total)
            bars.update(stages[stage], completed=done)

        yield draw
