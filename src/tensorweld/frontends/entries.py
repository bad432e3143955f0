"""Which of a module's functions is the program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeVar

from tensorweld.errors import ArgumentError, ParseError


class _Function(Protocol):
    @property
    def body(self) -> object: ...

    @property
    def is_public(self) -> bool: ...


_F = TypeVar("_F", bound=_Function)


def choose_entry(
    functions: Mapping[str, _F],
    name: str | None,
    file: str,
    callees: Callable[[_F], Iterable[str | None]],
) -> _F | None:
    """The named function; by default @main, or else the only one that can be the entry."""
    if (name or "main") in functions:
        return functions[name or "main"]
    if name:
        raise ArgumentError(f"{file}: there is no function @{name}, only {_listed(functions)}")
    called = {callee for function in functions.values() for callee in callees(function)}
    roots = [f for own, f in functions.items() if own not in called and f.body]
    for candidates in (roots, [f for f in roots if f.is_public], list(functions.values())):
        if len(candidates) == 1:
            return candidates[0]
    return None


def no_entry(names: Iterable[str], file: str) -> ParseError:
    return ParseError(f"{file}: there is no @main, so choose a function among {_listed(names)}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"@{name}" for name in list(names)[:20]) or "its modules"
