"""A digest of all the data in a source. A state holds it to catch a change that the sampled fingerprint misses."""

import hashlib
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from feedline.fingerprint.common import (
    ATOMS,
    BYTES_AT_ONCE,
    array_bytes,
    encoded,
    encoded_if_plain,
    flat_parts,
)
from feedline.fingerprint.sampled_objects import parts_of
from feedline_protocol.elements import tensors

_DEPTH = 16
_ITEMS_AT_ONCE = 1024


def content_digest(source: Any) -> str:
    """Return 16 hex digits for all of a source's arrays, lists and text."""
    total = hashlib.sha256()
    for part in _contents(source, 0, {}):
        total.update(part)
    return total.hexdigest()[:16]


def _contents(value: Any, depth: int, seen: dict[int, Any]) -> Iterator[bytes]:
    kind = type(value)
    if kind in ATOMS:
        yield encoded(value)
    elif depth > _DEPTH or isinstance(value, FunctionType | type | set | frozenset):
        return
    elif kind is list or kind is tuple:
        yield encoded(len(value))
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = value[start : start + _ITEMS_AT_ONCE]
            if (data := encoded_if_plain(items, BYTES_AT_ONCE, sys.maxsize)[0]) is not None:
                yield data
            else:
                for item in items:
                    yield from _contents(item, depth + 1, seen)
    elif kind is dict:
        yield from _contents([list(value), list(value.values())], depth, seen)
    elif kind is np.ndarray or isinstance(value, np.generic) or tensors.is_tensor(value):
        array = tensors.to_array(value)[0] if tensors.is_tensor(value) else np.asarray(value)
        if array.dtype.names:  # The padding between fields is arbitrary.
            yield from _contents([array[name] for name in array.dtype.names], depth, seen)
        elif array.dtype.hasobject:
            yield from _contents(array.ravel().tolist(), depth + 1, seen)
        else:
            yield from map(array_bytes, flat_parts(array))
    elif kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        yield from _contents([np.asarray(column) for column in columns], depth, seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        try:
            parts = parts_of(value)
        except Exception:  # The sampled fingerprint also passes over an object that it cannot read.
            return
        yield from _contents(parts, depth + 1, seen)
