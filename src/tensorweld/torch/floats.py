"""Python floats that change between calls, as operands that need no new compile.

AOTAutograd turns a symbolic float into a tensor where it is an operand of `+`, `-`, `*`, `/` or a
comparison, and specializes on its value anywhere else. These decompositions bring the other common
uses into that form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _tensor(number: Any, dtype: Any) -> Any:
    return (torch.ones((), dtype=torch.float64) * number).to(dtype)


def _with_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of a tensor and numbers. As a number would not, their tensors decide no type."""

    def decompose(*operands: Any) -> Any:
        dtype = torch.result_type(next(filter(torch.is_tensor, operands)), 1.0)
        wide = torch.promote_types(dtype, torch.float32)
        xs = (x if x is None or torch.is_tensor(x) else _tensor(x, wide) for x in operands)
        return function(*xs).to(dtype)

    return decompose


def _scaled(function: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd would also drop `alpha` from an operator whose other operand it replaces."""
    return lambda x, y, alpha=1: function(x, y * alpha).to(torch.result_type(x, y))


def _filled(empty: Any, number: Any) -> Any:
    return aten.copy(empty, _tensor(number, empty.dtype).to(empty.device))


def _full(size: Any, number: Any, dtype: Any = None, **options: Any) -> Any:
    return _filled(aten.empty(size, dtype=dtype, **options), number)


def _add(target: Any, x: Any, y: Any, alpha: Any = 1) -> Any:
    return NotImplemented if type(alpha) is int and alpha == 1 else _scaled(target)(x, y, alpha)


_RULES: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: functools.partial(_add, torch.add),
    aten.sub.Tensor: functools.partial(_add, torch.sub),
    aten.add.Scalar: _scaled(torch.add),
    aten.sub.Scalar: _scaled(torch.sub),
    aten.rsub.Scalar: lambda x, y, alpha=1: x * -alpha + y,
    aten.mul.Scalar: torch.mul,
    aten.div.Scalar: torch.div,
    aten.pow.Tensor_Scalar: _with_tensors(torch.pow),
    aten.pow.Scalar: _with_tensors(torch.pow),
    aten.clamp.default: lambda x, low=None, high=None: _with_tensors(torch.clamp)(x, low, high),
    aten.leaky_relu.default: lambda x, slope: torch.where(x > 0, x, x * slope),
    aten.masked_fill.Scalar: lambda x, mask, fill: x.masked_fill(mask, _tensor(fill, x.dtype)),
    aten.scalar_tensor.default: functools.partial(_full, ()),
    aten.full.default: _full,
    aten.full_like.default: lambda x, fill, **options: _filled(aten.empty_like(x, **options), fill),
    aten.new_full.default: lambda x, size, fill, **rest: _filled(
        aten.new_empty(x, size, **rest), fill
    ),
    aten.fill.Scalar: _filled,
}


def _if_symbolic(rule: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    is_symbolic = any(isinstance(x, torch.SymFloat) for x in (*arguments, *named.values()))
    return rule(*arguments, **named) if is_symbolic else NotImplemented


DECOMPOSITIONS = {target: functools.partial(_if_symbolic, rule) for target, rule in _RULES.items()}
