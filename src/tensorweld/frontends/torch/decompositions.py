"""PyTorch's own decompositions, for the operators that have no importer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from tensorweld.frontends.torch import composites, recurrence
from tensorweld.frontends.torch import ops as _registered  # noqa: F401
from tensorweld.frontends.torch.table import handler_for


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    theirs = {
        target: rule
        for target, rule in decomposition_table.items()
        if isinstance(target, torch._ops.OpOverload)
        and target.namespace == "aten"
        and not handler_for(target)
    }
    return composites.DECOMPOSITIONS | theirs | recurrence.DECOMPOSITIONS
