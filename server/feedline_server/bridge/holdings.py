"""What a bridge keeps in Ray's object store. Each object lives for as long as its reference here."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import ray

from feedline_protocol.layout.pieces import MEMORY_HEAP, address_of
from feedline_protocol.layout.writing import Buffer
from feedline_protocol.refs import Refs, Stored


class _Piece(NamedTuple):
    reference: Any
    node: str


class StoredParcel:
    def __init__(self, parts: list[Buffer]) -> None:
        self.reference = ray.put(parts)


class Holdings:
    def __init__(self) -> None:
        self._pieces: dict[int, _Piece] = {}
        # A bridge that replaces another must not give out its addresses again.
        self._offsets = count(secrets.randbits(60))
        self._parcels: WeakValueDictionary[int, StoredParcel] = WeakValueDictionary()
        self._uploading = threading.Lock()

    def add_piece(self, reference: Any, node: str) -> int:
        address = address_of(MEMORY_HEAP, next(self._offsets))
        self._pieces[address] = _Piece(reference, node)
        return address

    def drop_pieces(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            self._pieces.pop(address, None)

    def pieces_for(self, refs: Refs) -> dict[int, Any]:
        """The reference of each piece that `refs` name, or None where there is none any more."""
        found = {address: self._pieces.get(address) for address in _addresses(refs)}
        return {address: piece and piece.reference for address, piece in found.items()}

    def lost_with(self, addresses: Iterable[int]) -> tuple[int, ...]:
        """These pieces, and the others that their nodes made."""
        pieces, lost = self._pieces.copy(), set(addresses)
        nodes = {pieces[address].node for address in lost & pieces.keys()}
        return tuple(lost | {address for address, piece in pieces.items() if piece.node in nodes})

    def parcel(self, number: int, read: Callable[[], list[Buffer]]) -> StoredParcel:
        """One copy serves all actors, and is dropped with the last that holds it."""
        with self._uploading:
            if (parcel := self._parcels.get(number)) is None:
                parcel = self._parcels[number] = StoredParcel(read())
            return parcel


def _addresses(part: Any) -> Iterator[int]:
    if isinstance(part, Stored):
        addresses = part.addresses if part.bounds is None else part.addresses[np.diff(part.bounds) > 0]
        yield from np.unique(addresses).tolist()
    elif isinstance(part, Refs):
        yield from _addresses(part.wire_fields())
    elif isinstance(part, tuple | list | dict):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _addresses(inner)
