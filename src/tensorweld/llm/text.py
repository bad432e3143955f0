"""Text to tokens and back: the tokenizer and the chat template in a model's folder."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError, ParseError
from tensorweld.llm.files import library, read_settings, read_text

Messages = Sequence[Mapping[str, Any]]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_SPECIAL_TOKENS = "bos_token", "eos_token", "pad_token", "unk_token"
_NOT_GIVEN = {"tools": None, "documents": None}
"""Templates test these against `none`, which an undefined name is not."""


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
    def template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return read_text(path)
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            named = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
            found = named.get("default")
        return found if isinstance(found, str) else None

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

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, up to where the assistant's next turn begins."""
        if self.template is None:
            raise ArgumentError(f"{self._folder} has no chat template: give the prompt as text")
        if not isinstance(messages, Sequence):
            kind = type(messages).__name__
            raise ArgumentError(f"a prompt is text or a list of messages, not {kind}")
        for at, message in enumerate(messages):
            if not isinstance(message, Mapping) or not {"role", "content"} <= set(message):
                raise ArgumentError(f"message {at} must be a dict with a role and a content")
        given = {role: self._special(role) or "" for role in _SPECIAL_TOKENS} | _NOT_GIVEN
        try:
            text = self._compiled.render(messages=messages, add_generation_prompt=True, **given)
        except ParseError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise ArgumentError(f"the chat template of {self._folder} failed: {error}") from None
        return self.encode(text, marks_start=False)

    @cached_property
    def _compiled(self) -> Any:
        # A template comes with a download, so it gets no access to Python's internals.
        environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        environment.filters["tojson"] = _to_json
        try:
            return environment.from_string(self.template)
        except library("jinja2").TemplateSyntaxError as error:
            place = f"the chat template of {self._folder}, line {error.lineno}"
            raise ParseError(f"{place}: {error.message}") from None

    def stream(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text of tokens as they come, in whole characters.

        A token's spelling may depend on its neighbour, so each is decoded after those `before` it.
        """
        window = list(before)
        settled, shown = len(window), self.decode(window)
        for token in tokens:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith(_BROKEN):
                yield text[len(shown) :]
                window = window[settled:]
                settled, shown = len(window), self.decode(window)
        if rest := self.decode(window)[len(shown) :].rstrip(_BROKEN):
            yield rest


def _without_limits(tokenizer: Any) -> Any:
    """A prompt is never cut short or padded, whatever the file asks for."""
    if hasattr(tokenizer, "compile"):  # from version 1.0 on, which transformers may not allow
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)


def _to_json(value: object, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent)
