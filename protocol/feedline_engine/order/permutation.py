"""Random permutations that can be read at any position, with no table. They must never change."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.hashing import Indices, Salt, mix_all, mix_any

_Round: TypeAlias = Callable[[Indices], Indices]

_SORTED_UP_TO = 1024  # A Feistel network mixes so few values poorly.
_DOUBLE_ROUNDS = 3
_STEP = 1 << 13  # Permuting this many positions at a time keeps them in the CPU's cache.


def permute(positions: Indices, size: int, salt: Salt) -> Indices:
    """Return where `positions` go under the permutation of `range(size)` that `salt` picks."""
    if size <= _SORTED_UP_TO:
        return _by_sorting(positions, size, salt)
    network = _Feistel(size, salt)
    if not isinstance(salt, int):
        return network.apply(positions)
    if len(positions) >= network.columns:
        network.tabulate()
    parts = [network.apply(positions[start : start + _STEP]) for start in range(0, len(positions), _STEP)]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _by_sorting(positions: Indices, size: int, salt: Salt) -> Indices:
    salts, which = ([salt], 0) if isinstance(salt, int) else np.unique(salt, return_inverse=True)
    ranks = mix_all(np.array(salts, np.uint64)[:, None], np.arange(size))
    return np.asarray(np.argsort(ranks, axis=1, kind="stable")[which, positions])


class _Feistel:
    """A bijection on a grid of rows x columns that is only just larger than `size`."""

    def __init__(self, size: int, salt: Salt) -> None:
        self._size, self._salt = size, salt
        self._column_bits = (size.bit_length() + 1) // 2
        self.columns, self._rows = 1 << self._column_bits, ((size - 1) >> self._column_bits) + 1
        keys: list[Any] = [mix_any(salt, number) for number in range(_DOUBLE_ROUNDS)]
        self._rounds: list[tuple[_Round, _Round]] = [
            (partial(self._column_mask, key), partial(self._row_shift, key >> 32)) for key in keys
        ]

    def tabulate(self) -> None:
        """Look the round functions up instead of computing them. The tables hold about √size numbers."""
        rows, columns = np.arange(self._rows), np.arange(self.columns)
        self._rounds = [(_look_up(mask(rows)), _look_up(shift(columns))) for mask, shift in self._rounds]

    def apply(self, positions: Indices) -> Indices:
        row, column = positions >> self._column_bits, positions & self.columns - 1
        unsigned = row.view(np.uint64)
        for mask, shift in self._rounds:
            column ^= mask(row)
            row += shift(column)
            np.minimum(unsigned, unsigned - self._rows, out=unsigned)  # A remainder with no division.
        result: Indices = row << self._column_bits | column
        outside = np.flatnonzero(result >= self._size)
        if len(outside):
            network = self if isinstance(self._salt, int) else _Feistel(self._size, self._salt[outside])
            result[outside] = network.apply(result[outside])
        return result

    def _column_mask(self, keys: Salt, row: Indices) -> Indices:
        return (_scramble(row, keys) >> 32 - self._column_bits).astype(np.int64)

    def _row_shift(self, keys: Salt, column: Indices) -> Indices:
        return (_scramble(column, keys) % self._rows).astype(np.int64)


def _look_up(table: Indices) -> _Round:
    return lambda half: table.take(half, mode="clip")


def _scramble(half: Indices, keys: Salt) -> NDArray[np.uint32]:
    x: NDArray[Any] = half.astype(np.uint32) ^ np.asarray(keys & 0xFFFFFFFF).astype(np.uint32)
    x *= 0x85EBCA6B
    x ^= x >> 15
    x *= 0xC2B2AE35
    x ^= x >> 16
    return x
