"""Evenly spread samples of large values, as bytes that are the same on every version of Python."""

import marshal
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, AnyStr

import numpy as np
from numpy.typing import NDArray

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
WHOLE_ITEMS = 2000
WHOLE_BYTES = 1 << 18
SAMPLED_ITEMS = 256

_PLAIN = ATOMS | {tuple, list, dict}
_PLAIN_DEPTH = 8
_RUNS = 64
_RUN_BYTES = 256
_DICT_REACH = 30_000  # entries from each end: a dict can only be walked
_UNSHARED_MARSHAL = 2  # later versions write bytes that depend on reference counts


def encoded(value: Any) -> bytes:
    return marshal.dumps(value, _UNSHARED_MARSHAL)


def places(length: int, most: int) -> list[int]:
    """Return up to `most` indices, with the first and the last."""
    if length <= most:
        return list(range(length))
    return [number * (length - 1) // (most - 1) for number in range(most)]


def picked(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items if len(items) <= most else [items[place] for place in places(len(items), most)]


def entries(mapping: dict[Any, Any]) -> list[Any]:
    """Return a small dict's keys and then its values, or some pairs of a large one."""
    if len(mapping) <= _RUNS:
        return [*mapping, *mapping.values()]
    if len(mapping) <= WHOLE_ITEMS:
        return list(mapping.items())
    reach = min(len(mapping) // 2, _DICT_REACH)
    step = 2 * reach // SAMPLED_ITEMS
    ends = iter(mapping.items()), reversed(mapping.items())
    return [pair for end in ends for pair in islice(end, 0, reach, step)]


def plain(items: Sequence[Any], most_items: int, most_bytes: int) -> tuple[bytes | None, int]:
    """Encode small, built-in data in one call, or give None. Also say how many values were looked at."""
    level, seen, size = items, 0, 0
    for _ in range(_PLAIN_DEPTH):
        if seen + len(level) > most_items:
            break
        seen += len(level)
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            break
        if str in kinds or bytes in kinds:
            size += sum([len(item) for item in level if type(item) is str or type(item) is bytes])
            if size > most_bytes:
                break
        if kinds <= ATOMS:
            return encoded(items), seen
        nested = [item for item in level if type(item) not in ATOMS]
        if dict in kinds:
            nested += [item.values() for item in nested if type(item) is dict]
        if seen + sum(map(len, nested)) > most_items:
            break
        level = list(chain.from_iterable(nested))
    return None, seen


def _runs(length: int, item_bytes: int, most_bytes: int) -> tuple[list[int], int]:
    """Return where some runs of items start, and their length. Runs touch fewer pages than single items."""
    run = min(length, max(1, _RUN_BYTES // item_bytes))
    return places(length - run + 1, max(2, min(_RUNS, most_bytes // (run * item_bytes)))), run


def excerpt(text: AnyStr, most_bytes: int) -> AnyStr:
    if len(text) <= most_bytes:
        return text
    starts, run = _runs(len(text), 1, most_bytes)
    return text[:0].join([text[start : start + run] for start in starts])


def flat_places(size: int, item_bytes: int, most_bytes: int = WHOLE_BYTES) -> NDArray[np.int64]:
    starts, run = _runs(size, item_bytes, most_bytes)
    return np.add.outer(np.array(starts, np.int64), np.arange(run)).ravel()


def array_bytes(array: NDArray[Any], most_bytes: int) -> bytes:
    """The result does not depend on how the array is laid out in memory."""
    if array.nbytes > most_bytes:
        array = array.flat[flat_places(array.size, array.itemsize, most_bytes)]
    if array.dtype.char in "gG":  # long doubles have padding
        array = array.astype(np.complex128)
    return array.tobytes()
