"""Positions, permutations and groups: the arithmetic of order, which needs no element's value."""
