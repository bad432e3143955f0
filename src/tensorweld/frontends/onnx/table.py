"""The table from ops to their importers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.schemas import NEWEST_OPSET, schema_for

Handler: TypeAlias = Callable[[Op], "Item | list[Item] | Sequence[Item]"]
"""Returns the node's outputs as a list or tuple, or its only one. Unwanted ones may be None."""
_H = TypeVar("_H", bound=Handler)

HANDLERS: dict[tuple[str, str], dict[int, Handler]] = {}
"""By domain and op type, and then by the first opset that the importer is for."""


def imports(*op_types: str, since: int = 1, domain: str = "") -> Callable[[_H], _H]:
    """Registers an importer, for the opsets from `since` up to that of the op's next importer."""

    def register(handler: _H) -> _H:
        for op_type in op_types:
            versions = HANDLERS.setdefault((domain, op_type), {})
            assert since not in versions, f"{op_type} has two importers"
            versions[since] = handler
        return handler

    return register


def handler_for(domain: str, op_type: str, opset: int) -> Handler | None:
    schema = schema_for(domain, op_type, opset)
    if schema and not domain and schema.since_version > NEWEST_OPSET:
        return None  # Its meaning may have changed.
    versions = HANDLERS.get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
