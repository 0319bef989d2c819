"""A digest of all the data that a source holds, for the changes that lie between a likeness's samples."""

import hashlib
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from feedline.fingerprint.sampled import objects
from feedline.fingerprint.sampling import ATOMS, array_bytes, encoded, plain
from feedline_protocol.elements import tensors

_ITEMS_AT_ONCE = 1024
_BYTES_AT_ONCE = 1 << 22
_DEPTH = 16


def content_digest(source: Any) -> str:
    """Return 16 hex digits that are equal in any process for the same arrays, lists and text. Code does not count."""
    total = hashlib.sha256()
    for part in _parts(source, 0, {}):
        total.update(part)
    return total.hexdigest()[:16]


def _parts(value: Any, depth: int, seen: dict[int, Any]) -> Iterator[bytes]:
    kind = type(value)
    if kind in ATOMS:
        yield encoded(value)
    elif depth > _DEPTH or isinstance(value, FunctionType | type | set | frozenset):
        return
    elif kind is list or kind is tuple:
        yield encoded(len(value))
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = value[start : start + _ITEMS_AT_ONCE]
            if (data := plain(items, _BYTES_AT_ONCE, sys.maxsize)[0]) is not None:
                yield data
            else:
                for item in items:
                    yield from _parts(item, depth + 1, seen)
    elif kind is dict:
        yield from _parts([list(value), list(value.values())], depth, seen)
    elif kind is np.ndarray or isinstance(value, np.generic):
        yield from _of_array(np.asarray(value), depth, seen)
    elif tensors.is_tensor(value):
        yield from _of_array(tensors.to_array(value)[0], depth, seen)
    elif kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        yield from _parts([np.asarray(column) for column in columns], depth, seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        try:
            parts = objects.parts_of(value)
        except Exception:  # A likeness also passes over an object that it cannot read.
            return
        yield from _parts(parts, depth + 1, seen)


def _of_array(array: Any, depth: int, seen: dict[int, Any]) -> Iterator[bytes]:
    if array.dtype.names:  # The padding between fields is arbitrary.
        yield from _parts([array[name] for name in array.dtype.names], depth, seen)
    elif array.dtype.hasobject:
        yield from _parts(array.ravel().tolist(), depth + 1, seen)
    else:
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        step = max(1, _BYTES_AT_ONCE // max(1, array.itemsize))
        for start in range(0, array.size, step):
            yield array_bytes(flat[start : start + step], sys.maxsize)
