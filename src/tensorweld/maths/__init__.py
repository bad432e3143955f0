"""Scalar maths, written as IR so that every back end can vectorize it."""

from tensorweld.maths.costs import cost
from tensorweld.maths.exact import ordered_bits
from tensorweld.maths.expansion import expand, expand_scalar, is_primitive

__all__ = ["cost", "expand", "expand_scalar", "is_primitive", "ordered_bits"]
