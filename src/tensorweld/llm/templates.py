"""Chat templates, rendered in the environment that transformers gives them."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.llm.files import library

_REASONING = "reasoning_content", "thinking", "reasoning"
_OURS = "messages", "tools"
_NOT_IMPLEMENTED = "continue_final_message", "chat_template"


def render(
    template: str,
    place: str,
    messages: object,
    tools: object,
    special_tokens: Mapping[str, str],
    arguments: object,
) -> str:
    if not isinstance(messages, Sequence):
        kind = type(messages).__name__
        raise ArgumentError(f"a prompt is text or a list of messages, not {kind}")
    if tools is not None and not _are_dicts(tools):
        raise ArgumentError(f"tools must be a list of JSON schemas, not {tools!r:.80}")
    if not isinstance(arguments := {} if arguments is None else arguments, Mapping):
        raise ArgumentError(f"template_args must be a dict, not {arguments!r:.80}")
    for name in _OURS + _NOT_IMPLEMENTED:
        if arguments.get(name):
            kind_of_error = ArgumentError if name in _OURS else UnsupportedError
            raise kind_of_error(f"template_args cannot have {name}")
    # Templates test `tools` and `documents` against `none`, which an undefined name is not.
    names = {"add_generation_prompt": True, "documents": None, **special_tokens, **arguments}
    names |= {"messages": [_message(*x) for x in enumerate(messages)], "tools": tools}
    jinja, compiled = library("jinja2"), None
    try:
        compiled = _compiled(template)
        if tools and "tools" not in library("jinja2.meta").find_undeclared_variables(
            compiled.environment.parse(template)
        ):
            raise ValueError("it has no place for tools, so the model would not be told of them")
        return str(compiled.render(names))
    except jinja.TemplateSyntaxError as error:
        raise ParseError(f"{place}, line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template is a program, and may fail in any way
        raise ArgumentError(f"{place} failed: {error}") from None


def _are_dicts(items: object) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(x, Mapping) for x in items)


def _message(at: int, message: object) -> dict[str, Any]:
    """Templates cope with a key that is missing, but would print a None."""
    items = message.items() if isinstance(message, Mapping) else ()
    kept = {key: value for key, value in items if value is not None}
    if "role" not in kept or not {"content", "tool_calls"} & kept.keys():
        raise ArgumentError(f"message {at} must be a dict with a role, and content or tool_calls")
    for reasoning in (kept[key] for key in _REASONING if key in kept):
        return {"thinking": reasoning, **kept, "reasoning_content": reasoning}
    return kept


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    class GenerationTag(library("jinja2.ext").Extension):  # type: ignore[misc]
        """It marks the assistant's text for training, and adds nothing to it."""

        tags: ClassVar[set[str]] = {"generation"}

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return library("jinja2.nodes").Scope(body, lineno=line)

    # A template comes with a download, so it gets no access to Python's internals.
    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    environment.filters["tojson"] = _to_json
    return environment.from_string(template)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
