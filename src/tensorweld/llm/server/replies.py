"""Generations as the API's objects: whole, or in the chunks of a stream."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from tensorweld.llm.model import Generation
from tensorweld.llm.server.bodies import ApiError

Json = dict[str, Any]

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def tool_calls(text: str, names: Container[str]) -> tuple[str, list[Json]]:
    """The text without its calls, and those. A call is JSON: in tags, or else the whole reply."""
    try:
        parts = [json.loads(x) for x in _TAGGED.findall(text) or [text]]
    except (ValueError, RecursionError):
        return text, []
    calls = []
    for call in parts[0] if isinstance(parts[0], list) and len(parts) == 1 else parts:
        match call:
            case {"name": str(name), "arguments": dict(given)} | {
                "name": str(name),
                "parameters": dict(given),
            } if name in names:
                function = {"name": name, "arguments": json.dumps(given)}
                calls.append({"id": _identifier("call_"), "type": "function", "function": function})
            case _:
                return text, []
    rest, count = _TAGGED.subn("", text)
    return (rest.strip() if count else "", calls) if calls else (text, [])


def _identifier(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Reply:
    """To a completion request. Each run is a choice, and so many in a row have one prompt."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, runs: Sequence[Generation], each: int) -> None:
        self.runs, self._each = runs, each
        self._head = {"id": _identifier(self._PREFIX), "created": int(time.time()), "model": model}

    def close(self) -> None:
        for run in self.runs:
            run.close()

    def whole(self, texts: Sequence[str]) -> Json:
        choices = [self._finished(*pair) for pair in enumerate(texts)]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def chunk(self, choice: Json | None) -> Json:
        """With no choice, it is the last one, which has the usage."""
        rest = {"choices": [choice]} if choice else {"choices": [], "usage": self._usage()}
        return self._head | {"object": self._CHUNK} | rest

    def streamed(self, at: int) -> Iterator[Json]:
        """A choice's parts. It runs the model."""
        for text in self.runs[at]:
            yield _choice(at, None, text=text)
        yield self._finished(at, "")

    def _finished(self, at: int, text: str) -> Json:
        return _choice(at, self._reason(at), text=text)

    def _reason(self, at: int) -> str:
        if self.runs[at].stop_reason is None:
            raise ApiError(
                503, "the reply was cut short: the server is stopping, or the client left"
            )
        return "length" if self.runs[at].stop_reason == "length" else "stop"

    def _usage(self) -> Json:
        firsts = self.runs[:: self._each]
        prompt, new = sum(len(x.prompt_ids) for x in firsts), sum(len(x.ids) for x in self.runs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(x.reused_tokens for x in firsts)},
        }


class ChatReply(Reply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, runs: Sequence[Generation], tools: Sequence[Json]) -> None:
        super().__init__(model, runs, len(runs))
        self._tools = {tool["function"]["name"] for tool in tools}

    def streamed(self, at: int) -> Iterator[Json]:
        yield _choice(at, None, delta={"role": "assistant", "content": ""})
        if not self._tools:
            yield from (_choice(at, None, delta={"content": text}) for text in self.runs[at])
            yield _choice(at, self._reason(at), delta={})
            return
        whole = self._finished(at, "".join(self.runs[at]))  # Only its end tells if it is a call.
        delta = {key: value for key, value in whole["message"].items() if key != "role"}
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        yield _choice(at, None, delta=delta)
        yield _choice(at, whole["finish_reason"], delta={})

    def _finished(self, at: int, text: str) -> Json:
        text, calls = tool_calls(text, self._tools) if self._tools else (text, [])
        message: Json = {"role": "assistant", "content": text}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return _choice(at, "tool_calls" if calls else self._reason(at), message=message)


def _choice(index: int, reason: str | None, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}
