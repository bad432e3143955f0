"""Analyses of the graph: value ranges, index maps, induction variables and dependences."""
