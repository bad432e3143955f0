"""The bodies of requests. A field that would change results and is not implemented is refused."""

from __future__ import annotations

import contextlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

_IDLE: dict[str, list[object]] = {
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
}
"""Fields that are taken only with a value at which they do nothing."""
_IGNORED = "user", "store", "metadata", "service_tier", "prompt_cache_key", "safety_identifier"
MOST_CHOICES = 16


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kinds = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind, self.status = kinds.get(status, "invalid_request_error"), status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Open(BaseModel):
    """Its other fields go to the chat template."""

    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool | None = False
    include_obfuscation: bool | None = False


class Body(_Strict):
    model: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024)
    stop: Annotated[str, Field(max_length=1024)] | (
        Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=16)] | None
    ) = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        given = {k: x for k, x in given.items() if x is not None and k not in _IGNORED}
        for name, idle in _IDLE.items():
            if (value := given.pop(name, idle[0])) not in idle:
                problem = f"{name} = {json.dumps(value):.80} is not implemented"
                raise ApiError(400, problem, "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            place, is_extra = ".".join(map(str, first["loc"])), first["type"] == "extra_forbidden"
            problem = "not implemented" if is_extra else first["msg"]
            code = "unsupported_parameter" if is_extra else "invalid_value"
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{place:.200}: {problem}", code, param) from None

    def sampling(self) -> dict[str, Any]:
        """Arguments of `generate`."""
        names = "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
        return {name: getattr(self, name) for name in (*names, "stop")} | {
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop_at_eos": not self.ignore_eos,
        }


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(type(x) is int for x in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)


class _TextPart(_Open):
    type: Literal["text"]
    text: str


class _Call(_Open):
    name: str
    arguments: str


class _ToolCall(_Open):
    function: _Call


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[_ToolCall] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates take content as text, and a call's arguments as an object."""
        message = self.model_dump(exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        for call in message.get("tool_calls", ()):
            with contextlib.suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class _Function(_Open):
    name: str


class _Tool(_Open):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[_Tool] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] | None = None

    def offered(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools if self.tool_choice != "none"]
