"""Text to tokens and back: the tokenizer and the chat template in a model's folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError, ParseError
from tensorweld.llm.files import library, read_settings, read_text
from tensorweld.llm.templates import render

Messages = Sequence[Mapping[str, Any]]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_TEMPLATES = "additional_chat_templates"


class Text:
    """Nothing is read until it is needed, so a model that is given ids needs none of its files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _tokenizer(self) -> Any:
        path = self._folder / "tokenizer.json"
        if not path.exists():
            raise ArgumentError(f"{self._folder} has no tokenizer.json, so it takes only token ids")
        reader, text = library("tokenizers").Tokenizer, read_text(path)
        try:
            return _without_limits(reader.from_str(text))
        except Exception as error:  # the library raises nothing narrower
            raise ParseError(f"{path} is not a tokenizer: {error}") from None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        older = read_settings(self._folder / "special_tokens_map.json")
        return older | read_settings(self._folder / "tokenizer_config.json")

    def _special(self, role: str) -> str | None:
        token = self._settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    @cached_property
    def templates(self) -> dict[str, str]:
        """By name. Files of their own replace those in the tokenizer's settings."""
        paths = {path.stem: path for path in (self._folder / _TEMPLATES).glob("*.jinja")}
        if (path := self._folder / "chat_template.jinja").exists():
            paths["default"] = path
        if paths:
            return {name: read_text(path) for name, path in paths.items()}
        found = self._settings.get("chat_template")
        listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
        named = ((x.get("name"), x.get("template")) for x in listed if isinstance(x, dict))
        return {str(name): text for name, text in named if isinstance(text, str)}

    def end_ids(self) -> list[int]:
        token = self._special("eos_token")
        if token is None or not (self._folder / "tokenizer.json").exists():
            return []
        return [] if (found := self._tokenizer.token_to_id(token)) is None else [found]

    def encode(self, text: str, *, marks_start: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the prompt is not valid Unicode at {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=marks_start).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The conversation, up to where the assistant's next turn begins."""
        name = "tool_use" if tools is not None and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise ArgumentError(f"{self._folder} has no chat template: give the prompt as text")
        roles = (role for role in self._settings if role.endswith("_token"))
        tokens = {role: token for role in roles if (token := self._special(role)) is not None}
        place = f"the chat template of {self._folder}"
        text = render(self.templates[name], place, messages, tools, tokens, arguments)
        return self.encode(text, marks_start=False)

    def stream(self, before: Sequence[int], stops: Sequence[str] = ()) -> TextStream:
        """A token's spelling may depend on its neighbour, so it is decoded after those `before`."""
        tokenizer, kind = self._tokenizer, library("tokenizers.decoders").DecodeStream
        if hasattr(tokenizer, "decode_stream"):  # from version 1.0 on
            step = kind(tokenizer, list(before), skip_special_tokens=True).step
        else:
            step = partial(kind(list(before), skip_special_tokens=True).step, tokenizer)
        known = len(self.decode(before))
        return TextStream(step, lambda ids: self.decode([*before, *ids])[known:], stops)


def stop_strings(given: object) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(stops, list | tuple) or not all(isinstance(x, str) and x for x in stops):
        raise ArgumentError(f"a stop string must be text, and not empty: {given!r:.80}")
    return tuple(stops)


class TextStream:
    """The text of tokens as they come, in whole characters, and up to the first stop string."""

    def __init__(
        self,
        step: Callable[[int], str | None],
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str],
    ) -> None:
        self._step, self._decode, self._stops = step, decode, stops
        self._ids, self._decoded, self._held = list[int](), 0, ""
        self.has_stopped = False

    def step(self, token: int) -> str:
        self._ids.append(token)
        self._decoded += len(new := self._step(token) or "")
        return self._released(new, False) if self._stops else new

    def rest(self) -> str:
        """What was held back, but for a character that was cut short."""
        if self.has_stopped:
            return ""
        return self._released(self._decode(self._ids)[self._decoded :].rstrip(_BROKEN), True)

    def _released(self, new: str, is_last: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        opening = (at for at in range(len(text)) for x in self._stops if x.startswith(text[at:]))
        end = len(text) if is_last else next(opening, len(text))
        self._held = text[end:]
        return text[:end]


def _without_limits(tokenizer: Any) -> Any:
    """A prompt is never cut short or padded, whatever the file asks for."""
    if hasattr(tokenizer, "compile"):  # from version 1.0 on, which transformers may not allow
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
