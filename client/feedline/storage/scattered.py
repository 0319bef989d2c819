"""Chunks whose elements come from anywhere in a store, as a cache that is read in shuffled order makes them."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage import chunks, files
from feedline.storage.chunks import Chunk
from feedline_protocol.hashing import Indices

NAME = re.compile(r"at-([1-9][0-9]*)-(.*)")


@dataclass(frozen=True)
class Scattered:
    """Where each of a store's positions lies."""

    chunks: list[Chunk]
    #: For each position, the number of its chunk, counted from 1, or 0 if no chunk has it.
    numbers: NDArray[np.int32]
    #: For each position, its row in that chunk.
    rows: NDArray[np.int32]


def build(total: int, positions: Indices, values: list[Any], compress: bool) -> tuple[str, list[bytes]]:
    """Return the file name and bytes of an ordinary chunk whose last element lists the others' positions."""
    name, parts = chunks.build(0, [*values, positions.astype("<i8")], compress)
    return f"at-{total}-{name}", parts


def scan(folder: str) -> Scattered | None:
    found, total = [], 0
    for name in sorted(files.names_in(folder)):
        if (match := NAME.fullmatch(name)) and (chunk := Chunk.named(match[2])):
            chunk = replace(chunk, name=name)
            if chunk.is_in(folder):
                found.append(chunk)
            total = max(total, int(match[1]))
    if not found:
        return None
    numbers, rows = np.zeros(total, np.int32), np.zeros(total, np.int32)
    for number, chunk in enumerate(found, 1):
        try:
            positions = _positions_in(folder, chunk)
        except FileNotFoundError:  # A fill in order has just finished the store, and removed these.
            continue
        numbers[positions], rows[positions] = number, np.arange(len(positions))
    return Scattered(found, numbers, rows)


@lru_cache(1 << 17)
def _positions_in(folder: str, chunk: Chunk) -> Indices:
    positions: Indices = chunks.read(folder, chunk, [chunk.stop - 1])[0]
    return positions
