"""The table from ATen's and the prims' operators to their importers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Handler = Callable[..., Any]
"""Takes an `Op` and then the operator's arguments, with defaults filled in. A tensor is a `Value`.

It returns a `Value` or a list of them, which are converted to the element types that PyTorch has
inferred. A result that nothing can read may be None.
"""
_H = TypeVar("_H", bound=Handler)

HANDLERS: dict[str, Handler] = {}


def imports(names: str) -> Callable[[_H], _H]:
    """Registers an importer for operators such as `add`, `max.dim` or `prims.iota`.

    A name with no overload stands for all that have no importer of their own.
    """

    def register(handler: _H) -> _H:
        for name in names.split():
            assert name not in HANDLERS, f"{name} has two importers"
            HANDLERS[name] = handler
        return handler

    return register


def name_of(target: Any) -> str:
    """Such as `add.Tensor`, `prims.iota.default`, or for a higher-order operator `cond`."""
    return str(target).removeprefix("aten.")


def handler_for(target: Any) -> Handler | None:
    name = name_of(target)
    if hasattr(target, "_schema") and any(x.is_out for x in target._schema.arguments):
        return None
    return HANDLERS.get(name) or HANDLERS.get(name.rpartition(".")[0])
