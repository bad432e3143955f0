"""`tensorweld chat`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorweld.cli import models, options
from tensorweld.cli.models import show
from tensorweld.errors import ArgumentError, LimitError

if TYPE_CHECKING:
    from tensorweld.llm import Generation

_HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D ends."


def chat(
    model: models.Name,
    max_new_tokens: models.NewTokens = 1024,
    temperature: models.Temperature = 0.0,
    top_k: models.TopK = None,
    top_p: models.TopP = None,
    min_p: models.MinP = None,
    repetition_penalty: models.Penalty = None,
    seed: models.Seed = None,
    stop: models.Stop = None,
    system: models.System = None,
    speculate: models.Speculate = True,
    weights: models.Weights = None,
    context: models.Context = None,
    unset: models.Unset = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
) -> None:
    """Talk to a language model. Each line of standard input is a turn."""
    chosen = models.sampling(
        stop,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    loaded = models.load(model, threads, unset, weights=weights, context=context, target=target)
    opening = [] if system is None else [{"role": "system", "content": system}]
    loaded.encode([*opening, {"role": "user", "content": ""}])  # It may have no template.
    messages, is_terminal = opening, sys.stdin is not None and sys.stdin.isatty()
    for line in _typed() if is_terminal else _piped():
        if line == "/exit":
            break
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                run = loaded.generate(asked, max_new_tokens, speculate=speculate, **chosen)
                messages = [*asked, {"role": "assistant", "content": _reply(run, is_terminal)}]
            except (ArgumentError, LimitError) as error:
                if not is_terminal:
                    raise
                print(f"{error}. That turn is left out; /clear starts again.", file=sys.stderr)


def _reply(run: Generation, is_terminal: bool) -> str:
    pieces = []
    with contextlib.closing(run), contextlib.suppress(*[KeyboardInterrupt] * is_terminal):
        try:
            for piece in run:
                pieces.append(piece)
                show(piece)
        finally:
            show("\n")
    if run.stop_reason == "length":
        print("(stopped by --max-new-tokens)", file=sys.stderr)
    return "".join(pieces)


def _piped() -> Iterator[str]:
    """Each turn is answered as it comes, since a program at the other end may wait for that."""
    from tensorweld.cli.files import standard_input
    from tensorweld.frontends.text import decode_text

    source = standard_input()
    for number, line in enumerate(source, 1):
        if number == 1 and b"\0" in line:  # UTF-16 or UTF-32, whose lines do not end at this byte
            yield from map(str.strip, decode_text(line + source.read(), "<stdin>").splitlines())
        else:
            yield decode_text(line, f"<stdin>, line {number}").strip()


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and a history)
    print(_HELP, file=sys.stderr)
    while True:
        try:
            yield input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return
