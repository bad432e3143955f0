"""A large LLVM module as several that can be compiled at the same time and linked together."""

from __future__ import annotations

import re

PART_CHARACTERS = 20_000
"""About 20 ms of code generation, beside 5 ms that every part costs."""

_ITEM = re.compile(r"^define [^\n]*\{\n.*?^\}$|^[^\n]+$", re.MULTILINE | re.DOTALL)
_SYMBOL = re.compile(r"@[\w.$-]+|![0-9]+")
_LOCAL = re.compile(r"define (internal|private) ")
_READ_ONLY = re.compile(r"@\S+ = (private|internal) (\w+ )?constant |![0-9]+ = ")


def split_module(text: str) -> list[str]:
    """The parts depend on the text alone, so each is cached whatever the number of cores.

    A function that is never inlined is defined in one part and declared in those that use it.
    Constants, metadata and other functions are copied. A module with anything else stays whole.
    """
    if len(text) < 2 * PART_CHARACTERS:
        return [text]
    roots: dict[str, str] = {}
    shared: dict[str, str] = {}
    for item in _ITEM.findall(text):
        header = item.partition("\n")[0]
        is_function = item.startswith("define ") and header.endswith("{")
        symbol = _SYMBOL.search(header)
        if not symbol or not (is_function or item.startswith("declare ") or _READ_ONLY.match(item)):
            return [text]
        if is_function and (" noinline " in header or not _LOCAL.match(header)):
            roots[symbol[0]] = _LOCAL.sub("define ", item, count=1)
            item = "declare " + _LOCAL.sub("define ", header).removeprefix("define ")[:-1]
        shared[symbol[0]] = item
    parts: list[dict[str, str]] = []
    size = PART_CHARACTERS
    for name, definition in roots.items():
        if size >= PART_CHARACTERS:
            parts.append({})
            size = 0
        parts[-1][name] = definition
        size += len(definition)
    return [_completed(part, shared) for part in parts]


def _completed(items: dict[str, str], shared: dict[str, str]) -> str:
    pending = list(items.values())
    while pending:
        for name in _SYMBOL.findall(pending.pop()):
            if name in shared and name not in items:
                items[name] = shared[name]
                pending.append(shared[name])
    return "\n".join(items.values())
