"""Walks a value within a budget, and digests what it meets.

Work is counted in steps of a few microseconds, never by the clock, so every process stops at the same place.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from feedline.fingerprint import sampling
from feedline.fingerprint.sampled import code, objects
from feedline.fingerprint.sampled.origins import name_of
from feedline.fingerprint.sampling import ATOMS, SAMPLED_ITEMS, WHOLE_BYTES, WHOLE_ITEMS, encoded

_STEPS = 2400
_SAMPLE_STEPS = 300  # for a container that is too long to count whole
_RESERVED_STEPS = 100  # for each later part, so that a large value does not hide the settings after it
_DEFINITION_STEPS = 30  # for a function or class, however few are left
_DEFINITIONS = 400
_DEPTH = 80
_FEW = 32  # parts that are all visited
_STEP_BYTES = 4096
_STEP_ITEMS = 16
_SORTED_MEMBERS = 10_000


def sampled_fingerprint(value: Any) -> str:
    """Return 16 hex digits that are equal in any process for the same code, settings and sampled data."""
    return hashlib.sha256(Sampler().digest(value)).hexdigest()[:16]


def _joined(tag: str, parts: Iterable[bytes]) -> bytes:
    return b"#" + hashlib.sha256(b"".join([tag.encode(), b":", *parts])).digest()


class Sampler:
    def __init__(self) -> None:
        self._spent = 0
        self._limit = _STEPS  # what `_spent` may reach within the present value
        self._definitions_left = _DEFINITIONS
        self._defined: dict[int, tuple[Any, bytes]] = {}  # holds each one, so that its id is not reused
        self._open: dict[int, int] = {}  # the depth of each value that is being digested

    @property
    def _left(self) -> int:
        return max(0, self._limit - self._spent)

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS:
            return self._atom(value)
        key = id(value)
        if key in self._defined:
            return self._defined[key][1]
        if key in self._open:
            return encoded(("cycle", len(self._open) - self._open[key]))
        if len(self._open) >= _DEPTH:
            return encoded("deep")
        self._open[key] = len(self._open)
        try:
            if kind is FunctionType or issubclass(kind, type):
                return self._definition(value)
            return self._compound(value)
        except Exception:
            return encoded(("unread", name_of(kind)))
        finally:
            del self._open[key]

    def join(self, tag: str, parts: Sequence[Any]) -> bytes:
        """Digest every part. They share the steps that are left."""
        waiting = sum(type(part) not in ATOMS for part in parts)
        digests = []
        for part in parts:
            if type(part) in ATOMS:
                digests.append(self._atom(part))
            else:
                waiting, left = waiting - 1, self._left
                reserved = waiting * min(_RESERVED_STEPS, left // (waiting + 1))
                digests.append(self._within(left - reserved, part))
        self._spent += len(parts) // 4
        return _joined(tag, digests)

    def _within(self, steps: int, value: Any) -> bytes:
        before, self._limit = self._limit, self._spent + steps
        try:
            return self.digest(value)
        finally:
            self._limit = before

    def _definition(self, value: Any) -> bytes:
        if (name := code.library_name(value)) is not None:
            digest = encoded(("library", name))
        elif self._definitions_left <= 0:
            return encoded("definition")
        else:
            self._definitions_left -= 1
            before, self._limit = self._limit, self._spent + max(self._left, _DEFINITION_STEPS)
            self._spent += 2
            try:
                digest = self.join("definition", code.parts_of(value))
            finally:
                self._limit = before
        self._defined[id(value)] = value, digest
        return digest

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        exhausted = not self._left
        self._spent += 1
        if kind is list or kind is tuple:
            return self._items(kind.__name__, len(value), value, exhausted)
        if kind is dict:
            return self._items("dict", len(value), sampling.entries(value), exhausted)
        if kind is np.ndarray:
            return self._array(value, exhausted)
        if kind is set or kind is frozenset:
            return self._set(value, exhausted)
        if exhausted:
            return encoded(("unread", name_of(kind)))
        self._spent += 1
        return self.join("object", objects.parts_of(value))

    def _bytes_allowed(self) -> int:
        return min(WHOLE_BYTES, (self._left + 1) * _STEP_BYTES)

    def _atom(self, value: Any) -> bytes:
        if type(value) in (str, bytes) and len(value) > _STEP_BYTES:
            value = len(value), sampling.excerpt(value, self._bytes_allowed())
            self._spent += len(value[1]) // _STEP_BYTES + 8 * (len(value[1]) < value[0])
        return encoded(value)

    def _items(self, tag: str, length: int, items: Sequence[Any], exhausted: bool) -> bytes:
        steps = self._left
        if length > WHOLE_ITEMS:
            items, steps = sampling.picked(items, SAMPLED_ITEMS), min(steps, _SAMPLE_STEPS)
        data, seen = sampling.plain(items, (steps + 4) * _STEP_ITEMS, self._bytes_allowed())
        if data is not None:
            self._spent += seen // _STEP_ITEMS + len(data) // _STEP_BYTES
            return _joined(f"plain {tag} {length}", [data])
        if exhausted:
            return encoded((tag, length))
        before, self._limit = self._limit, self._spent + steps
        try:
            self._spent += seen // (4 * _STEP_ITEMS)
            if len(items) > _FEW:
                # A few items in depth tell more than the surface of many. The first shows what one costs.
                start = self._spent
                self._within(steps // 4, items[0])
                items = sampling.picked(items, max(4, int(self._left / (self._spent - start + 0.25))))
            return self.join(f"{tag} {length}", items)
        finally:
            self._limit = before

    def _array(self, array: Any, exhausted: bool) -> bytes:
        if array.dtype.names:  # the padding between fields is arbitrary
            names = array.dtype.names
            return self.join("records", [array.shape, names, [array[name] for name in names]])
        tag = f"array {array.dtype.str} {array.shape}"
        if array.dtype.hasobject:
            whole = array.size <= WHOLE_ITEMS
            items = array.ravel() if whole else array.flat[sampling.places(array.size, SAMPLED_ITEMS)]
            return self._items(tag, array.size, items.tolist(), exhausted)
        data = sampling.array_bytes(array, self._bytes_allowed())
        self._spent += 2 + len(data) // _STEP_BYTES + 16 * (len(data) < array.nbytes)
        return _joined(tag, [data])

    def _set(self, members: Collection[Any], exhausted: bool) -> bytes:
        """A set has no places to sample at, since its order differs between processes."""
        tag, count = f"set {len(members)}", len(members)
        if count > min(_SORTED_MEMBERS, (self._left + 4) * 8):
            return encoded(tag)
        if sampling.plain(list(members), 8 * count, WHOLE_BYTES)[0] is not None:
            self._spent += count // 8
            return _joined(tag, sorted(map(encoded, members)))
        if exhausted or count > self._left // 4:
            return encoded(tag)
        digests, steps, definitions = [], self._left // count, self._definitions_left // count
        for member in members:
            # Each starts from the same state, so that their order leaves no trace.
            apart = Sampler()
            apart._limit, apart._definitions_left = steps, definitions
            apart._defined, apart._open = dict(self._defined), self._open
            digests.append(apart.digest(member))
            self._spent += apart._spent
            self._definitions_left -= definitions - apart._definitions_left
        return _joined(tag, sorted(digests))
