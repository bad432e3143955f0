"""Vectorization: the same ops on many slices, in a loop or unrolled, get a batch axis."""
