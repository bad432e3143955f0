"""ONNX Runtime's own ops, of which the onnx package has no schemas to check a node against."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.op import Op

MICROSOFT = "com.microsoft"


def accept_only(
    op: Op, attributes: str, inputs: int, inert: Mapping[str, object] | None = None
) -> None:
    """Refuse what would be ignored: any other attribute, unless it has its inert value, and any
    later input."""
    for name in op.attributes:
        if name not in attributes.split() and op.get(name) != (inert or {}).get(name):
            raise op.unsupported(f"the attribute {name}={op.get(name)!r} is not supported")
    for at in range(inputs, len(op.items)):
        if op.items[at] is not None:
            raise op.unsupported(f"input {at} ({op.node.inputs[at]!r}) is not supported")
