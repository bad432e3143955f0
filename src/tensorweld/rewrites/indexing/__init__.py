"""Gathers and scatters: fewer lanes, simpler indices, and views where indices are affine.

A lane is one index vector: a point in the batch dimensions of a gather, or of a scatter.
"""
