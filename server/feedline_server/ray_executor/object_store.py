"""What a bridge keeps in Ray's object store. Each object lives for as long as its reference here."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import ray

from feedline_protocol.refs import Refs, Stored
from feedline_protocol.shm.segments import MEMORY_HEAP, address_of
from feedline_protocol.shm.writing import Buffer


class _Segment(NamedTuple):
    reference: Any
    node: str


class StoredPayload:
    def __init__(self, parts: list[Buffer]) -> None:
        self.reference = ray.put(parts)


class Holdings:
    def __init__(self) -> None:
        self._segments: dict[int, _Segment] = {}
        # A bridge that replaces another must not give out its addresses again.
        self._offsets = count(secrets.randbits(60))
        self._payloads: WeakValueDictionary[int, StoredPayload] = WeakValueDictionary()
        self._uploading = threading.Lock()

    def add_segment(self, reference: Any, node: str) -> int:
        address = address_of(MEMORY_HEAP, next(self._offsets))
        self._segments[address] = _Segment(reference, node)
        return address

    def drop_segments(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            self._segments.pop(address, None)

    def segments_for(self, refs: Refs) -> dict[int, Any]:
        """The reference of each piece that `refs` name, or None where there is none any more."""
        found = {address: self._segments.get(address) for address in _addresses(refs)}
        return {address: segment and segment.reference for address, segment in found.items()}

    def lost_with(self, addresses: Iterable[int]) -> tuple[int, ...]:
        """These pieces, and the others that their nodes made."""
        segments, lost = self._segments.copy(), set(addresses)
        nodes = {segments[address].node for address in lost & segments.keys()}
        return tuple(lost | {address for address, segment in segments.items() if segment.node in nodes})

    def payload(self, number: int, read: Callable[[], list[Buffer]]) -> StoredPayload:
        """One copy serves all actors, and is dropped with the last that holds it."""
        with self._uploading:
            if (payload := self._payloads.get(number)) is None:
                payload = self._payloads[number] = StoredPayload(read())
            return payload


def _addresses(part: Any) -> Iterator[int]:
    if isinstance(part, Stored):
        addresses = part.addresses if part.bounds is None else part.addresses[np.diff(part.bounds) > 0]
        yield from np.unique(addresses).tolist()
    elif isinstance(part, Refs):
        yield from _addresses(part.wire_fields())
    elif isinstance(part, tuple | list | dict):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _addresses(inner)
