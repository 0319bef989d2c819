"""An actor's storage: it reads from Ray's object store, and what it writes is its task's return value."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import ray

from feedline_protocol.layout.mapping import create_memory_file
from feedline_protocol.layout.pieces import PieceReader
from feedline_protocol.layout.writing import Buffer, Gathered
from feedline_protocol.transport.messages import File, Message, Parcel, Reserve
from feedline_server.memory.sizes import size_class
from feedline_server.worker.storage import NoRoom, Storage

_MOST_COPIED = 64 << 20  # bytes of a captured array. Larger ones are read in place, and so cannot be written


class _OwnBlock:
    """The one block in which an actor makes all its deliveries, so that their pages are warm."""

    def __init__(self) -> None:
        self._descriptor, self._size = create_memory_file("block"), 0

    def ask_for_file(self, message: Message) -> tuple[File, int]:
        assert isinstance(message, Reserve)
        self._size = max(self._size, size_class(max(1, message.nbytes)))
        os.ftruncate(self._descriptor, self._size)
        return File(0, self._size), os.dup(self._descriptor)


class ActorStorage(Storage):
    def __init__(self) -> None:
        super().__init__(_OwnBlock())
        self.parcels: dict[int, Any] = {}
        self.begin_task({})

    def begin_task(self, references: dict[int, Any]) -> None:
        self._references = references
        self.written: Buffer | None = None
        self.lost: list[int] = []

    def reserve_block(self, nbytes: int, given: File | None) -> tuple[File, Buffer]:
        file, self.written = super().reserve_block(nbytes, given)
        return file, self.written

    def write_piece(self, piece: Gathered) -> None:
        self.written = piece.copy_to(np.zeros(piece.size, np.uint8))

    def parcel_parts(self, number: int, parcel: Parcel) -> list[Buffer]:
        return [
            part.copy() if part.nbytes <= _MOST_COPIED else part for part in ray.get(self.parcels[number])
        ]

    def forget(self, files: Iterable[int]) -> None:
        for file in files:
            self.parcels.pop(file, None)

    def _piece(self, address: int) -> PieceReader:
        if not self._pieces:  # all at once, so that they travel side by side
            try:
                buffers = ray.get(list(self._references.values()))
            except ray.exceptions.ObjectLostError as error:
                named = [at for at, ref in self._references.items() if ref.hex() == error.object_ref_hex]
                self.lost = named or list(self._references)
                raise NoRoom from None
            self._pieces = dict(zip(self._references, map(PieceReader, buffers), strict=True))
        return self._pieces[address]
