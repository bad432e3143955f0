"""`tensorweld generate`."""

from __future__ import annotations

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorweld.cli import models, options
from tensorweld.cli.files import standard_input
from tensorweld.cli.models import show
from tensorweld.errors import LimitError

if TYPE_CHECKING:
    from tensorweld.llm import Generation


def generate(
    model: models.Name,
    prompt: Annotated[str, typer.Argument(help="The text to answer; - is standard input.")],
    max_new_tokens: models.NewTokens = 256,
    temperature: models.Temperature = 0.0,
    top_k: models.TopK = None,
    top_p: models.TopP = None,
    min_p: models.MinP = None,
    repetition_penalty: models.Penalty = None,
    seed: models.Seed = None,
    stop: models.Stop = None,
    system: models.System = None,
    raw: Annotated[
        bool, typer.Option("--raw", "--no-chat", help="Continue the text, with no chat template.")
    ] = False,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")
    ] = False,
    speculate: models.Speculate = True,
    weights: models.Weights = None,
    context: models.Context = None,
    unset: models.Unset = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt with a language model, printing the text as it comes."""
    from tensorweld.frontends.text import decode_text

    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out")
    chosen = models.sampling(
        stop,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    prompt = decode_text(standard_input().read(), "<stdin>") if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    began = time.perf_counter()
    loaded = models.load(model, threads, unset, weights=weights, context=context, target=target)
    load_seconds = time.perf_counter() - began
    run = loaded.generate(
        prompt if system is None else messages,
        max_new_tokens,
        stop_at_eos=not ignore_eos,
        chat=False if raw else None,
        speculate=speculate,
        **chosen,
    )
    pieces, full = [], None
    try:
        for piece in run:
            pieces.append(piece)
            if not as_json:
                show(piece)
    except LimitError as error:  # What was made before the context filled up is still given.
        full = error
    show(json.dumps(_record(run, "".join(pieces), load_seconds)) + "\n" if as_json else "\n")
    if full:
        raise full
    if not as_json:
        print(_summary(run, load_seconds), file=sys.stderr)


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
