"""Runs the kernel IR with NumPy, at any point from inlining to tiling.

It shares nothing with the loop nests or the back ends, so a program that is right here and wrong
when compiled has a fault in memory planning or code generation.
"""

from tensorweld.ir.interpreter.steps import interpret

__all__ = ["interpret"]
