"""`tensorweld generate`."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorweld.cli import options
from tensorweld.cli.files import standard_input, write_output
from tensorweld.errors import LimitError

if TYPE_CHECKING:
    from tensorweld.llm import Generation
    from tensorweld.llm.files import Progress

_Count = int | None


def generate(
    model: Annotated[
        str, typer.Argument(help="An ONNX export, or a checkpoint: a folder or a hub name.")
    ],
    prompt: Annotated[str, typer.Argument(help="The text to answer; - is standard input.")],
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "--max-tokens", "-n", min=0, help="Stop after these.")
    ] = 256,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[_Count, typer.Option(help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens with this probability.")
    ] = None,
    seed: Annotated[_Count, typer.Option(help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", "--no-chat", help="Continue the text, with no chat template.")
    ] = False,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")
    ] = False,
    context: Annotated[
        _Count, typer.Option(help="The most tokens in all. By default the model's, up to 8192.")
    ] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt with a language model, printing the text as it comes."""
    from tensorweld import llm
    from tensorweld.frontends.text import decode_text
    from tensorweld.llm.sampling import Sampler

    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out")
    Sampler(temperature, top_k, top_p, seed)  # refused now, and not after a long load
    prompt = decode_text(standard_input().read(), "<stdin>") if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    began = time.perf_counter()
    with _progress() as progress:
        loaded = llm.load(model, threads, context=context, target=target, progress=progress)
    load_seconds = time.perf_counter() - began
    run = loaded.generate(
        prompt if system is None else messages,
        max_new_tokens,
        temperature,
        not ignore_eos,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=False if raw else None,
    )
    pieces, full = [], None
    try:
        for piece in run:
            pieces.append(piece)
            if not as_json:
                _show(piece)
    except LimitError as error:  # What was made before the context filled up is still given.
        full = error
    _show(json.dumps(_record(run, "".join(pieces), load_seconds)) + "\n" if as_json else "\n")
    if full:
        raise full
    if not as_json:
        print(_summary(run, load_seconds), file=sys.stderr)


def _show(text: str) -> None:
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


def _record(run: Generation, text: str, load_seconds: float) -> dict[str, Any]:
    return {
        "text": text,
        "token_ids": run.ids,
        "prompt_ids": run.prompt_ids,
        "stop_reason": run.stop_reason,
        "load_s": load_seconds,
        "prefill_tokens_per_s": run.prefill_tokens_per_s,
        "decode_tokens_per_s": run.decode_tokens_per_s,
    }


def _summary(run: Generation, load_seconds: float) -> str:
    def rated(count: int, kind: str, rate: float | None) -> str:
        return f"{count} {kind} token{'s' * (count != 1)}" + (
            f" at {rate:.1f} tokens/s" if rate else ""
        )

    prompt = rated(len(run.prompt_ids), "prompt", run.prefill_tokens_per_s)
    reply = rated(len(run.ids), "new", run.decode_tokens_per_s)
    cut = "; stopped by --max-new-tokens" * (run.stop_reason == "length")
    return f"loaded in {load_seconds:.1f} s; {prompt}; {reply}{cut}"
