"""The table from ops to their importers, and ONNX's own description of each op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from onnx import defs

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.items import Item
    from tensorweld.frontends.onnx.op import Op

OLDEST_OPSET, NEWEST_OPSET = 7, 29

Schema: TypeAlias = Any
"""A `defs.OpSchema`, most of which its stubs leave out."""
Handler: TypeAlias = "Callable[[Op], Item | list[Item] | Sequence[Item]]"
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


@functools.cache
def schema_for(domain: str, op_type: str, opset: int) -> Schema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


@functools.cache
def attributes_of(schema: Schema) -> dict[str, Any]:
    """Each read of a schema's own property copies them all."""
    return dict(schema.attributes)
