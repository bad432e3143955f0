"""The endpoints. Each sequence is read on a thread of its own, so that all share their steps."""

from __future__ import annotations

import asyncio
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.llm.model import Generation, Model
from tensorweld.llm.server.access import Access
from tensorweld.llm.server.bodies import MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody
from tensorweld.llm.server.replies import ChatReply, Json, Reply

_LEAST_BODY, _BYTES_A_TOKEN = 1 << 20, 64
_JSON = "application/json"
_COMPLETION_TOKENS = 16
"""The API's default for a completion. A chat's is the rest of the context."""

Endpoint = Callable[[Request], Awaitable[Response]]


class _Server(uvicorn.Server):
    """Replies under way end with an error as it stops, so that it need not wait for them."""

    def __init__(self, config: uvicorn.Config, replies: Iterable[Reply]) -> None:
        super().__init__(config)
        self._replies = replies

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for reply in self._replies:
            reply.close()
        await super().shutdown(sockets)


class Service:
    def __init__(self, model: Model, name: str, access: Access, most: int) -> None:
        """`most` is how many sequences may be running or waiting."""
        self._model, self._name, self._access, self._most = model, name, access, most
        self._readers, self._created = ThreadPoolExecutor(most), int(time.time())
        self._jobs: dict[asyncio.Task[Any], Reply] = {}
        self.sequences = 0

    def server(self) -> uvicorn.Server:
        routes = [
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._models)),
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
            Route("/v1/completions", self._guarded(self._complete), methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: self._unrouted})
        app.router.redirect_slashes = False
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", timeout_graceful_shutdown=5
        )
        return _Server(config, self._jobs.values())

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            try:
                self._access.check(request.headers)
                return await endpoint(request)
            except Exception as error:
                return _json((refusal := _as_api_error(error)).body, refusal.status)

        return guarded

    async def _unrouted(self, request: Request, error: Any) -> Response:
        async def refuse(request: Request) -> Response:
            problem = f"there is no endpoint {request.method} {request.scope['path']:.200}"
            raise ApiError(error.status_code, problem, "unknown_url")

        return await self._guarded(refuse)(request)

    async def _models(self, request: Request) -> Response:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "user"}
        if (name := request.path_params.get("name")) is None:
            return _json({"object": "list", "data": [card]})
        if name != self._name:
            raise ApiError(404, f"the only model here is {self._name}", "model_not_found", "model")
        return _json(card)

    async def _read(self, request: Request) -> bytes:
        # A web page may send other types to any address, without asking the server first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
            raise ApiError(415, f"the Content-Type must be {_JSON}")
        data, most = bytearray(), max(_LEAST_BODY, _BYTES_A_TOKEN * self._model.context)
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise ApiError(413, f"the body is past the limit of {most} bytes", "body_too_large")
        return bytes(data)

    async def _chat(self, request: Request) -> Response:
        body = ChatBody.parse(await self._read(request))

        def prepare() -> Reply:
            messages, tools = [x.for_template() for x in body.messages], body.offered()
            arguments = body.chat_template_kwargs
            length = len(self._model.encode(messages, tools=tools or None, template_args=arguments))
            count = body.max_completion_tokens or body.max_tokens
            count = self._fitting(length, count or max(self._model.context - length, 1), "messages")
            options = {"tools": tools or None, "template_args": arguments}
            return ChatReply(self._name, self._runs(body, messages, count, options), tools)

        return await self._answer(request, body, body.n, prepare)

    async def _complete(self, request: Request) -> Response:
        body = CompletionBody.parse(await self._read(request))
        if (sequences := body.n * len(prompts := body.prompts())) > MOST_CHOICES:
            raise ApiError(400, f"a request has at most {MOST_CHOICES} choices", param="prompt")

        def prepare() -> Reply:
            runs = []
            for prompt in prompts:
                ids = self._model.encode(prompt, False) if isinstance(prompt, str) else prompt
                usual = min(_COMPLETION_TOKENS, max(self._model.context - len(ids), 1))
                count = self._fitting(len(ids), body.max_tokens or usual, "prompt")
                runs += self._runs(body, ids, count, {"as_text": True})
            return Reply(self._name, runs, body.n)

        return await self._answer(request, body, sequences, prepare)

    def _fitting(self, length: int, count: int, param: str) -> int:
        if length + count > (context := self._model.context):
            problem = f"the prompt's {length} tokens and {count} new ones are past the context"
            raise ApiError(400, f"{problem} of {context}", "context_length_exceeded", param)
        return count

    def _runs(
        self, body: Body, prompt: Any, count: int, options: Mapping[str, Any]
    ) -> list[Generation]:
        given = body.temperature, self._model.temperature, 1.0
        temperature = next(x for x in given if x is not None)
        seeds = (None if body.seed is None else (body.seed + n) % 2**64 for n in range(body.n))
        options = {**body.sampling(), **options}
        return [self._model.generate(prompt, count, temperature, seed=x, **options) for x in seeds]

    async def _answer(
        self, request: Request, body: Body, sequences: int, prepare: Callable[[], Reply]
    ) -> Response:
        if self.sequences + sequences > self._most:
            problem = f"the server takes {self._most} sequences at a time: try again later"
            raise ApiError(429, problem, "rate_limit_exceeded")
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Json | None]()
        self.sequences += sequences
        try:
            reply = await loop.run_in_executor(self._readers, prepare)
        except BaseException:
            self.sequences -= sequences
            raise

        def read(at: int) -> str:
            if not body.stream:
                return "".join(reply.runs[at])
            for choice in reply.streamed(at):
                loop.call_soon_threadsafe(events.put_nowait, reply.chunk(choice))
            return ""

        job = asyncio.create_task(self._generate(request, reply, read))
        self._jobs[job] = reply
        job.add_done_callback(self._jobs.pop)
        if not body.stream:
            return _json(reply.whole(await job))

        def finish(job: asyncio.Task[list[str]]) -> None:
            if not job.cancelled() and (error := job.exception()):
                events.put_nowait(_as_api_error(error).body)
            elif body.stream_options.include_usage:
                events.put_nowait(reply.chunk(None))
            events.put_nowait(None)

        job.add_done_callback(finish)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(_events(events), 200, headers, "text/event-stream")

    async def _generate(
        self, request: Request, reply: Reply, read: Callable[[int], str]
    ) -> list[str]:
        """It is a task of its own, so that the sequences are freed however the response ends."""
        loop, watcher = asyncio.get_running_loop(), asyncio.create_task(_watch(request, reply))
        try:
            numbers = range(len(reply.runs))
            return await asyncio.gather(
                *(loop.run_in_executor(self._readers, read, n) for n in numbers)
            )
        finally:
            watcher.cancel()
            reply.close()
            self.sequences -= len(reply.runs)


async def _watch(request: Request, reply: Reply) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    reply.close()


async def _events(events: asyncio.Queue[Json | None]) -> AsyncIterator[str]:
    while (event := await events.get()) is not None:
        yield f"data: {json.dumps(event)}\n\n"
    yield "data: [DONE]\n\n"


def _json(body: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type=_JSON)


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ArgumentError | UnsupportedError | ClientDisconnect):
        return ApiError(400, str(error), "invalid_value")
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, "the server failed: its log says why")
