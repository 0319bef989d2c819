"""What the digests share: walking a plan, choosing samples, and encoding values alike in every Python version."""

import marshal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_engine.operators.tuning import Prefetch
from feedline_engine.plan import Node, Seeded

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# A sampled digest reads a value whole up to these sizes, and takes `SAMPLED_ITEMS` from a longer container.
WHOLE_ITEMS = 2000
WHOLE_BYTES = 1 << 18
SAMPLED_ITEMS = 256
BYTES_AT_ONCE = 1 << 22

_PLAIN = ATOMS | {tuple, list, dict}
_PLAIN_DEPTH = 8
_RUNS = 64
_RUN_BYTES = 256


def operators_of(plan: Node, drawn: bool = False) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Yield each operator but `prefetch`, after its inputs, with the settings that decide its output.

    With `drawn`, the settings include the seed that was drawn for an operator that has none.
    """
    for node in plan.walk():
        settings = dict(sorted(node.settings().items()))
        if not drawn or (isinstance(node, Seeded) and node.seed is not None):
            settings.pop("drawn", None)
        if node.payload_is_derived:
            del settings["payload"]
        if not isinstance(node, Prefetch):
            yield node, settings


def encoded(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # Later versions of marshal write bytes that depend on reference counts.


def encoded_if_plain(items: Sequence[Any], most_items: int, most_bytes: int) -> tuple[bytes | None, int]:
    """Encode small, built-in data in one call, or return None. Also return how many values were looked at."""
    level, seen, size = items, 0, 0
    if len(items) > most_items:
        return None, 0
    for _ in range(_PLAIN_DEPTH):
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


def spread(length: int, most: int) -> list[int]:
    """Return up to `most` evenly spread indices, including the first and the last."""
    if length <= most:
        return list(range(length))
    return [number * (length - 1) // (most - 1) for number in range(most)]


def runs(length: int, item_bytes: int, most_bytes: int) -> tuple[list[int], int]:
    """Return where evenly spread runs of items start, and their length. Runs touch fewer pages than items do."""
    run = min(length, max(1, _RUN_BYTES // item_bytes))
    return spread(length - run + 1, max(2, min(_RUNS, most_bytes // (run * item_bytes)))), run


def run_indices(length: int, item_bytes: int, most_bytes: int) -> NDArray[np.int64]:
    starts, run = runs(length, item_bytes, most_bytes)
    return np.add.outer(np.array(starts, np.int64), np.arange(run)).ravel()


def array_bytes(array: Any) -> bytes:
    is_long_double = array.dtype.char in "gG"  # Their padding bytes are arbitrary.
    return bytes((array.astype(np.complex128) if is_long_double else array).tobytes())


def flat_parts(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield an array's items in C order, in contiguous parts, so that a large array is never copied whole."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, BYTES_AT_ONCE // max(1, array.itemsize))
    for start in range(0, array.size if array.itemsize else 0, step):
        yield flat[start : start + step]


#: While this is set, a large memory map counts by its file's name and stamp. Digests that are stored never set it.
names_mapped_files: ContextVar[bool] = ContextVar("names_mapped_files", default=False)


@contextmanager
def not_stored() -> Iterator[None]:
    """Enclose the digests that only a running daemon keeps. They need not read a mapped file."""
    token = names_mapped_files.set(True)
    try:
        yield
    finally:
        names_mapped_files.reset(token)
