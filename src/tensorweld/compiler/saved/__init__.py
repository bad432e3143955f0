"""Saved executables. `manifest` and `loading` need only NumPy, and the rest is for saving."""
