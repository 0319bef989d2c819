"""The hash behind every random choice. It must never change, since saved states rely on the orders it gives."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
Hashes: TypeAlias = NDArray[np.uint64]
Salt: TypeAlias = int | Hashes

MASK = (1 << 64) - 1
# These are the constants of SplitMix64.
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def mix(salt: int, number: int) -> int:
    """Hash a pair to 64 bits."""
    x = ((salt + 1) * _GOLDEN + number) & MASK
    x = (x ^ x >> 30) * _FIRST & MASK
    x = (x ^ x >> 27) * _SECOND & MASK
    return x ^ x >> 31


def mix_all(salt: Salt, numbers: int | NDArray[Any]) -> Hashes:
    """Like `mix`, where at least one argument is an array."""
    spread = (salt + 1) * _GOLDEN & MASK
    x: Hashes = spread + (numbers & MASK if isinstance(numbers, int) else numbers.astype(np.uint64))  # type: ignore[assignment]
    x ^= x >> 30
    x *= _FIRST
    x ^= x >> 27
    x *= _SECOND
    x ^= x >> 31
    return x


def mix_any(salt: Salt, number: int | NDArray[Any]) -> Salt:
    if isinstance(salt, int) and isinstance(number, int):
        return mix(salt, number)
    return mix_all(salt, number)


class Pass(NamedTuple):
    """Identifies one pass over a dataset: the epoch, hashed with the count of each enclosing `repeat`.

    A field is one number, or an array with a number for each position that is being read.
    """

    order: Any  # This salts shuffles.
    keys: Any  # This salts the keys of elements, and so their random draws.

    @classmethod
    def of_epoch(cls, epoch: int) -> "Pass":
        salt = mix(0, epoch)
        return cls(salt, salt)

    def within(self, number: int | Indices) -> "Pass":
        return Pass(mix_any(self.order, number), mix_any(self.keys, number))

    def take(self, chosen: Any) -> "Pass":
        return Pass(*(salt if isinstance(salt, int) else salt[chosen] for salt in self))

    def spread(self, counts: Indices) -> "Pass":
        """Give each member of a group its group's pass."""
        return Pass(*(salt if isinstance(salt, int) else np.repeat(salt, counts) for salt in self))
