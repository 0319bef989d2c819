"""Random permutations that can be read at any position, with no table. They must never change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.hashing import Indices, Salt, mix_all, mix_any

_SORTED_UP_TO = 1024  # a Feistel network mixes so few values poorly
_DOUBLE_ROUNDS = 3
_STEP = 1 << 14  # positions at a time, to stay in the processor's cache


def permute(positions: Indices, size: int, salt: Salt) -> Indices:
    """Return where `positions` go under the permutation of `range(size)` that `salt` picks."""
    if size <= _SORTED_UP_TO:
        return _by_sorting(positions, size, salt)
    result = np.empty(len(positions), np.int64)
    for start in range(0, len(positions), _STEP):
        part = slice(start, start + _STEP)
        result[part] = _by_feistel(positions[part], size, salt if isinstance(salt, int) else salt[part])
    return result


def _by_sorting(positions: Indices, size: int, salt: Salt) -> Indices:
    salts, which = ([salt], 0) if isinstance(salt, int) else np.unique(salt, return_inverse=True)
    ranks = mix_all(np.array(salts, np.uint64)[:, None], np.arange(size))
    return np.asarray(np.argsort(ranks, axis=1, kind="stable")[which, positions])


def _by_feistel(positions: Indices, size: int, salt: Salt) -> Indices:
    # The domain is a grid of rows x columns that is only just larger than `size`.
    column_bits = (size.bit_length() + 1) // 2
    rows = np.uint32(((size - 1) >> column_bits) + 1)
    row = (positions >> column_bits).astype(np.uint32)
    column = (positions & (1 << column_bits) - 1).astype(np.uint32)
    for round_number in range(_DOUBLE_ROUNDS):
        keys: Any = mix_any(salt, round_number)
        column ^= _scramble(row, keys) >> 32 - column_bits
        shift = _scramble(column, keys >> 32)
        shift -= shift // rows * rows  # much faster than numpy's %
        row += shift
        np.minimum(row, row - rows, out=row)  # wraps where row < rows
    result: Indices = row.astype(np.int64) << column_bits | column
    outside = np.flatnonzero(result >= size)
    if len(outside):
        result[outside] = _by_feistel(result[outside], size, salt if isinstance(salt, int) else salt[outside])
    return result


def _scramble(half: NDArray[np.uint32], keys: Salt) -> NDArray[np.uint32]:
    x: NDArray[Any] = half ^ np.asarray(keys & 0xFFFFFFFF).astype(np.uint32)
    x *= 0x85EBCA6B
    x ^= x >> 15
    x *= 0xC2B2AE35
    x ^= x >> 16
    return x
