"""ONNX's own description of each op."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

from onnx import defs

OLDEST_OPSET, NEWEST_OPSET = 7, 29

Schema: TypeAlias = Any
"""A `defs.OpSchema`, most of which its stubs leave out."""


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
