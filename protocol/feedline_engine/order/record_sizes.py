"""The bytes that records count for in a shuffle's block. They decide an order, so this must never change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline_protocol.elements.columns import Values, take
from feedline_protocol.hashing import Indices

_SAMPLED_BYTES, _LONGEST_STRIDE, _LEAST_BYTES = 1 << 14, 256, 32


class RecordSizes:
    """Sizes one split's records, however they are cut into runs. A small record stands for the next few too."""

    def __init__(self) -> None:
        self._seen = self._due = self._size = 0

    def of(self, values: Values) -> Indices:
        sizes = np.full(len(values), self._size)
        while (row := self._due - self._seen) < len(values):
            (record,) = values[row : row + 1] if isinstance(values, list) else take(values, np.array([row]))
            self._size = _LEAST_BYTES + _size(record)
            stride = max(1, min(self._due // 4, _SAMPLED_BYTES // self._size, _LONGEST_STRIDE))
            sizes[row : row + stride], self._due = self._size, self._due + stride
        self._seen += len(values)
        return sizes


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return 8 * len(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return sum(map(_size, value.flat))
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    nbytes = getattr(value, "nbytes", None)
    return nbytes if isinstance(nbytes, int) else 8
