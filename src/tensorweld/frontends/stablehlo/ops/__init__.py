"""How each op becomes nodes, one family a file."""

from __future__ import annotations

from typing import Any

from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.items import Item
from tensorweld.frontends.stablehlo.ops import (  # noqa: F401  (importing one fills the table)
    bounded,
    calls,
    chlo,
    combining,
    contractions,
    control,
    elementwise,
    enzyme,
    normalization,
    shapes,
)
from tensorweld.frontends.stablehlo.ops.table import HANDLERS, ONE_DEVICE
from tensorweld.frontends.stablehlo.syntax import Operation


def translate(importer: Importer, op: Operation, *operands: Item) -> Any:
    name = op.name
    if name == "stablehlo.custom_call" and f"@{op['call_target_name']}" in HANDLERS:
        name = f"@{op['call_target_name']}"
    handler = HANDLERS.get(name)
    if handler is None or (importer.portable and name in ONE_DEVICE):
        raise op.unsupported("is not supported")  # `portable.py` then keeps the op as it is
    if (context := importer.given_context) and context.environment.bounds:
        operands = bounded.aligned(op, operands)
    return handler(importer, op, *operands)
