"""Arithmetic on arrays of indices."""

from itertools import pairwise

import numpy as np

from feedline_protocol.hashing import Indices


def runs(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Return the indices of the given runs, concatenated, and the bounds between the runs."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1]), bounds


def places(labels: Indices) -> list[tuple[int, Indices]]:
    """Return each label that occurs, with the indices at which it does."""
    if not len(labels):
        return []
    order = labels.argsort(kind="stable")
    ordered = labels[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    return [(int(ordered[start]), order[start:stop]) for start, stop in pairwise(edges)]
