"""`tensorweld serve`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from tensorweld.cli import models, options


def serve(
    model: models.Name,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TENSORWELD_API_KEY", help="What clients must send.")
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="Sequences that may run or wait. More get status 429.")
    ] = 64,
    weights: models.Weights = None,
    context: models.Context = None,
    prefix_cache: Annotated[
        int | None, typer.Option(help="Tokens to cache for later requests. By default a context.")
    ] = None,
    unset: models.Unset = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
) -> None:
    """Serve a language model through OpenAI's chat, completions and models endpoints."""
    from tensorweld.llm.files import library

    for name in "pydantic", "starlette", "uvicorn":
        library(name)
    from tensorweld.llm.server.access import listen
    from tensorweld.llm.server.app import Service

    listener, access = listen(host, port, api_key)
    with listener:
        settings = {"weights": weights, "context": context, "prefix_cache": prefix_cache}
        loaded = models.load(model, threads, unset, target=target, preallocate=True, **settings)
        loaded.decode([])  # A missing tokenizer is named now, and not to each client.
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Serving {model} at {url}/v1", file=sys.stderr, flush=True)
        Service(loaded, model, access, max_requests).server().run([listener])
