"""HTML built so that only this module's own tags are ever markup: every string is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

from tensorweld.diagnose.formatting import visible


class Markup(str):
    """Text that is already HTML."""


Content: TypeAlias = "str | int | Iterable[Content] | None"


def _rendered(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str | int):
        return "\n".join(html.escape(visible(line)) for line in str(content).split("\n"))
    return "".join(map(_rendered, content or ()))


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """In an attribute's name, `_` is `-`, or nothing at the end."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_rendered(_value(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{''.join(pairs)}>{_rendered(children)}</{name}>")


def _value(value: str | float) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)
