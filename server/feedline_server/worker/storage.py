"""A worker's view of shared memory: blocks to write, and heaps to read and write."""

import os
from collections.abc import Iterable

import numpy as np

from feedline_protocol.collate import Allocate
from feedline_protocol.columns import Values, concatenate, scatter
from feedline_protocol.errors import DaemonError
from feedline_protocol.evaluator import Trace, scatter_traces
from feedline_protocol.layout.mapping import POPULATED, Mapping, write_at
from feedline_protocol.layout.pieces import SPILL_HEAP, PieceReader, place_of
from feedline_protocol.layout.writing import Buffer, Gathered
from feedline_protocol.refs import Stored, places
from feedline_protocol.transport.messages import FetchFile, File, Message, Parcel, Reserve
from feedline_protocol.transport.parcels import map_parts
from feedline_server.memory.sizes import size_class
from feedline_server.worker.channel import Requests

_LONG_RUN = 4  # rows, on average, from which reading run by run is the quicker way
_LOOSEST_OFFER = 2  # times the size of a piece


class NoRoom(BaseException):
    """The coordinator refused memory: for good if it gave a reason, else for now.

    This is no Exception, so that it never passes for an element's failure.
    """


def ask_for_file(control: Requests, request: Message) -> tuple[File, int]:
    try:
        return control.ask_for_file(request)
    except DaemonError as error:
        raise NoRoom(str(error)) from None


class Storage:
    def __init__(self, control: Requests) -> None:
        self._control = control
        self._blocks: dict[int, Buffer] = {}
        self._heap_descriptors: dict[int, int] = {}
        self._heaps: dict[int, Buffer] = {}
        self._pieces: dict[int, PieceReader] = {}  # by address, for this task only

    def reserve_block(self, nbytes: int, given: File | None) -> tuple[File, Buffer]:
        """Return this task's block. Asking for more grows it, and keeps what was written."""
        if given and nbytes <= given.size <= len(self._blocks.get(given.file, ())):
            return given, self._blocks[given.file]
        file, descriptor = ask_for_file(self._control, Reserve(nbytes))
        try:
            if len(self._blocks.get(file.file, ())) < file.size:
                self._blocks[file.file] = Mapping(descriptor, file.size, POPULATED).array()
        finally:
            os.close(descriptor)
        return file, self._blocks[file.file]

    def write_piece(self, piece: Gathered) -> None:
        file, descriptor = ask_for_file(self._control, Reserve(piece.size))
        try:
            _write_piece(piece, descriptor, file.offset)
        finally:
            os.close(descriptor)

    def write_if_suited(self, piece: Gathered, offered: File) -> bool:
        """Use the room that came with a task, unless it is too small or far too large."""
        if suits := piece.size <= offered.size <= _LOOSEST_OFFER * size_class(piece.size):
            _write_piece(piece, self._heap_descriptor(offered.file), offered.offset)
        return suits

    def parcel_parts(self, number: int, parcel: Parcel) -> list[Buffer]:
        _, descriptor = ask_for_file(self._control, FetchFile(number))
        try:
            return map_parts(parcel, descriptor)
        finally:
            os.close(descriptor)

    def values(self, refs: Stored, copy: bool, allocate: Allocate) -> Values:
        if refs.bounds is not None and len(refs.rows) * _LONG_RUN <= len(refs):
            runs = zip(
                refs.addresses.tolist(), refs.rows.tolist(), np.diff(refs.bounds).tolist(), strict=True
            )
            parts = [
                self._piece(address).values(slice(row, row + count), copy) for address, row, count in runs
            ]
            return concatenate(parts, allocate)
        refs = refs.row_by_row()
        pieces = places(refs.addresses)
        parts = [self._piece(address).values(refs.rows[chosen], copy) for address, chosen in pieces]
        return scatter(parts, [chosen for _, chosen in pieces])

    def trace(self, refs: Stored) -> Trace:
        refs = refs.row_by_row()
        pieces = places(refs.addresses)
        return scatter_traces(
            [(self._piece(address).trace(refs.rows[rows]), rows) for address, rows in pieces]
        )

    def end_task(self) -> None:
        self._pieces.clear()
        self._heaps.pop(SPILL_HEAP, None)  # or the pages that it read would count as this process's

    def forget(self, files: Iterable[int]) -> None:
        for file in files:
            self._blocks.pop(file, None)

    def _piece(self, address: int) -> PieceReader:
        if address not in self._pieces:
            file, offset = place_of(address)
            # A heap grows by whole pieces, so one that starts within a mapping ends within it.
            if offset >= len(self._heaps.get(file, ())):
                self._heaps[file] = self._map_heap(file)
            self._pieces[address] = PieceReader(self._heaps[file][offset:])
        return self._pieces[address]

    def _map_heap(self, file: int) -> Buffer:
        descriptor = self._heap_descriptor(file)
        return Mapping(descriptor, os.fstat(descriptor).st_size).array()

    def _heap_descriptor(self, file: int) -> int:
        if file not in self._heap_descriptors:
            _, self._heap_descriptors[file] = ask_for_file(self._control, FetchFile(file))
        return self._heap_descriptors[file]


def _write_piece(piece: Gathered, descriptor: int, start: int) -> None:
    try:
        for offset, array in piece.arrays:
            write_at(descriptor, np.ascontiguousarray(array).reshape(-1).view(np.uint8), start + offset)
    except OSError as error:
        raise DaemonError(
            f"cannot keep {piece.size:,} more bytes between stages: {error}. Rows past the memory budget go "
            "to the daemon's cache folder: free its disk, set XDG_CACHE_HOME, or raise `feedline serve --memory`."
        ) from None
