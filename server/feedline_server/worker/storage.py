"""A worker's view of shared memory: blocks to write, and heaps to read and write."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from feedline_engine.evaluator import Trace, scatter_traces
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Values, concatenate, scatter
from feedline_protocol.errors import DaemonError
from feedline_protocol.indices import places
from feedline_protocol.messages import Abandoned, FetchFile, File, Message, PickledPayload, Refused, Reserve
from feedline_protocol.payloads import map_parts
from feedline_protocol.refs import Stored
from feedline_protocol.shm.mapping import POPULATED, Mapping, populate, write_at
from feedline_protocol.shm.segments import SPILL_HEAP, SegmentReader, place_of, segment_size
from feedline_protocol.shm.writing import Buffer, BufferLayout
from feedline_server.memory.heap import size_class

_LONG_RUN = 4  # If runs have so many rows on average, reading run by run is the quicker way.
_LOOSEST_OFFER = 2  # An offer is used if it is at most this many times the size of the segment.


class Notices(Protocol):
    def notify(self, message: Message) -> None: ...


class Requests(Protocol):
    def ask_for_file(self, message: Message) -> tuple[File, int]: ...


class NoRoom(BaseException):
    """The coordinator refused memory: for good if it gave a reason, else for now.

    This is no Exception, so that it never passes for an element's failure.
    """

    def outcome(self) -> Abandoned:
        return Abandoned(Refused("DaemonError", str(self)) if str(self) else None)


class Storage:
    def __init__(self, control: Requests) -> None:
        self._control = control
        self._blocks: dict[int, Buffer] = {}
        self._heap_descriptors: dict[int, int] = {}
        self._heaps: dict[int, Buffer] = {}
        self._segments: dict[int, SegmentReader] = {}  # by address, for this task only

    def reserve_block(self, nbytes: int, given: File | None) -> tuple[File, Buffer]:
        """Return this task's block. Asking for more grows it, and keeps what was written."""
        if given and nbytes <= given.size <= len(self._blocks.get(given.file, ())):
            return given, self._blocks[given.file]
        with self._open(Reserve(nbytes)) as (file, descriptor):
            if len(self._blocks.get(file.file, ())) < file.size:
                self._blocks[file.file] = Mapping(descriptor, file.size, POPULATED).array()
        return file, self._blocks[file.file]

    def write_segment(self, segment: BufferLayout) -> None:
        with self._open(Reserve(segment.size)) as (file, descriptor):
            if file.file not in self._heap_descriptors:
                self._heap_descriptors[file.file] = os.dup(descriptor)
        self._write(segment, file)

    def write_if_suited(self, segment: BufferLayout, offered: File) -> bool:
        """Use the room that came with a task, unless it is too small or far too large."""
        if suits := segment.size <= offered.size <= _LOOSEST_OFFER * size_class(segment.size):
            self._write(segment, offered)
        return suits

    def _write(self, segment: BufferLayout, room: File) -> None:
        if room.file == SPILL_HEAP:  # A full disk must be an error, and not a signal.
            _write_to_disk(segment, self._heap_descriptor(room.file), room.offset)
        else:  # A system call would lock the whole file, and so keep all other workers waiting.
            buffer = self._heap_from(room.file, room.offset, segment.size)
            populate(buffer[: segment.size])
            segment.copy_to(buffer)

    def payload_parts(self, payload_id: int, payload: PickledPayload) -> list[Buffer]:
        with self._open(FetchFile(payload_id)) as (_, descriptor):
            return map_parts(payload, descriptor)

    def values(self, refs: Stored, copy: bool, allocate: Allocate) -> Values:
        if refs.bounds is not None and len(refs.rows) * _LONG_RUN <= len(refs):
            counts = np.diff(refs.bounds).tolist()
            runs = zip(refs.addresses.tolist(), refs.rows.tolist(), counts, strict=True)
            parts = [self._segment(at).values(slice(row, row + count), copy) for at, row, count in runs]
            return concatenate(parts, allocate)
        refs = refs.row_by_row()
        segments = places(refs.addresses)
        parts = [self._segment(address).values(refs.rows[chosen], copy) for address, chosen in segments]
        return scatter(parts, [chosen for _, chosen in segments])

    def trace(self, refs: Stored) -> Trace:
        refs = refs.row_by_row()
        segments = places(refs.addresses)
        return scatter_traces([(self._segment(at).trace(refs.rows[rows]), rows) for at, rows in segments])

    def end_task(self) -> None:
        self._segments.clear()
        self._heaps.pop(SPILL_HEAP, None)  # Otherwise the pages that were read would count as this process's.

    def forget(self, files: Iterable[int]) -> None:
        for file in files:
            self._blocks.pop(file, None)

    def _segment(self, address: int) -> SegmentReader:
        if address not in self._segments:
            file, offset = place_of(address)
            size = segment_size(self._heap_from(file, offset, 1))
            self._segments[address] = SegmentReader(self._heap_from(file, offset, size))
        return self._segments[address]

    def _heap_from(self, file: int, offset: int, size: int) -> Buffer:
        if offset + size > len(self._heaps.get(file, ())):
            # A new mapping must fault all its pages in again, so each leaves room for the heap to grow.
            descriptor = self._heap_descriptor(file)
            self._heaps[file] = Mapping(descriptor, 2 * os.fstat(descriptor).st_size).array()
        return self._heaps[file][offset:]

    def _heap_descriptor(self, file: int) -> int:
        if file not in self._heap_descriptors:
            with self._open(FetchFile(file)) as (_, descriptor):
                self._heap_descriptors[file] = os.dup(descriptor)
        return self._heap_descriptors[file]

    @contextmanager
    def _open(self, request: Message) -> Iterator[tuple[File, int]]:
        """Ask the coordinator for a file, and close its descriptor afterwards."""
        try:
            file, descriptor = self._control.ask_for_file(request)
        except DaemonError as error:
            raise NoRoom(str(error)) from None
        try:
            yield file, descriptor
        finally:
            os.close(descriptor)


def _write_to_disk(segment: BufferLayout, descriptor: int, start: int) -> None:
    try:
        for offset, array in segment.arrays:
            write_at(descriptor, np.ascontiguousarray(array).reshape(-1).view(np.uint8), start + offset)
    except OSError as error:
        raise DaemonError(
            f"cannot keep {segment.size:,} more bytes between stages: {error}. Rows past the memory budget go "
            "to the daemon's cache folder: free its disk, set XDG_CACHE_HOME, or raise `feedline serve --memory`."
        ) from None
