"""Operators that keep their input's epoch 0, in memory or on disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from threading import get_ident
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_engine.evaluator import read_in_order
from feedline_engine.operators.picking import picked
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.operators.windowing import is_located
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import NO_EFFECT, Node, operator, with_fields
from feedline_engine.process.file_tracking import TRACKERS, Tracker
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.structure import rough_size
from feedline_protocol.errors import FeedlineError
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.refs import Records, Refs

FIRST_EPOCH = Pass.of_epoch(0)
# The coordinator keeps 8 bytes for each position of a cache that fills in any order.
_MOST_POSITIONS = 1 << 27
_CHUNK_ELEMENTS, _CHUNK_BYTES, _CHUNK_SECONDS = 4096, 8 << 20, 10.0


def is_users_source(node: Node) -> bool:
    """Whether a source's own code is a user's. A fingerprint then does not know which files it reads."""
    return node.runs_user_code and not node.calls_user


@with_fields
class Keeping(Node):
    """The base of caches. Like a source, a cache gives each element a key from its position."""

    max_bytes: int | None = field(default=None, metadata=NO_EFFECT)

    payload_is_derived = True
    isolates_input = True

    @property
    def by_position(self) -> bool:
        return is_located(self.input) and 0 < self.cardinality <= _MOST_POSITIONS

    def no_room(self) -> str:
        """Return the warning for a cache that has run out of disk."""
        return (
            f"{self.label} has no room on its disk for more. It keeps what it has, and the other elements are made "
            "again in each epoch."
        )

    def count(self) -> int:
        return self.input.cardinality

    def item(self, value: Any, position: int, pass_: Pass) -> Item:
        return Item(value, mix(pass_.keys, position), self.id, position)

    def describe(self, record: int) -> str:
        return f"element {record} of {self.short_label}"


@dataclass
class LocalCache:
    """Holds a cache's elements in debug mode. A daemon keeps its own copy for as long as it has this payload."""

    key: str = ""
    values: list[Any] = field(default_factory=list)
    rest: Iterator[Item] | None = None
    nbytes: int = 0
    #: Once one reader has indexed its input, all do, so that they fill the same copy.
    indexes_input: bool = False
    #: For each fingerprint, a digest of the files that the sources named when this dataset was first read.
    files: dict[str, str] = field(default_factory=dict)

    frozen = True

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalCache, ()


@operator
class Cache(Keeping):
    #: The input's fingerprint. Caches with equal keys share their elements.
    key: str = field(default="", metadata=NO_EFFECT)

    ends_stage = True

    def note(self) -> str:
        note = "one copy in the daemon's memory"
        return f"{note}, filled as it is read" if self.by_position else note

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        cache: LocalCache = self.user
        if cache.rest is None or cache.key != self.key:
            cache.key, cache.values, cache.rest = self.key, [], self.input.iterate(runtime, FIRST_EPOCH)
            cache.nbytes = 0
        values, rest = cache.values, cache.rest
        for position in count():
            if position == len(values):
                if self.max_bytes and cache.nbytes >= self.max_bytes:
                    break
                try:
                    values.append(private_copy(next(rest).value))
                except StopIteration:
                    return
                except BaseException:  # After a Ctrl-C, for example, the input would look finished.
                    cache.rest = None
                    raise
                cache.nbytes += rough_size(values[-1])
            yield self.item(private_copy(values[position]), position, pass_)
        others = picked(self.input, IndexSet.onward(position)).iterate(runtime, FIRST_EPOCH)
        for number, item in enumerate(others, position):
            yield self.item(item.value, number, pass_)


@operator
class WriteChunks(Keeping):
    """The payload is a chunk store: a Source on disk that can be written in chunks."""

    stored_name = "Shelve"

    folder: str = field(metadata=NO_EFFECT)
    compression: str | None = field(metadata=NO_EFFECT)
    #: How many elements the chunk store had when the iteration began, and whether it was complete.
    stored: int = field(default=0, metadata=NO_EFFECT)
    whole: bool = field(default=False, metadata=NO_EFFECT)
    #: Whether the files that its input reads are recorded as it fills.
    tracks_files: bool = field(default=False, metadata=NO_EFFECT)
    #: Whether it should fill in the order in which it is read, rather than from its first position on.
    scatters: bool = field(default=False, metadata=NO_EFFECT)
    #: A bit for each position, which is set if that element was written in such an order.
    scattered: bytes = field(default=b"", metadata=NO_EFFECT)

    @property
    def is_save(self) -> bool:
        return self.title == "save"

    @property
    def by_position(self) -> bool:
        return self.scatters and not self.whole and super().by_position

    def on_disk(self) -> NDArray[np.bool_]:
        """Return whether the chunk store had each position when the iteration began."""
        found = np.zeros(self.cardinality, bool)
        bits = np.unpackbits(np.frombuffer(self.scattered, np.uint8))[: len(found)]
        found[: len(bits)] = bits
        found[: self.stored] = True
        return found

    @property
    def indexed(self) -> bool:
        return self.whole

    @property
    def ends_stage(self) -> bool:
        return not self.whole

    def fused(self) -> Iterator[Node]:
        return iter([self] if self.whole else [])

    def count(self) -> int:
        return self.stored if self.whole else self.input.cardinality

    def note(self) -> str:
        if self.whole:
            return f"reads {self.folder}"
        stored = int(self.on_disk().sum()) if self.by_position else self.stored
        return f"has {stored:,} elements, and fills {self.folder}"

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Records(self.id, positions, pass_)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        total = self.stored if self.whole else self.user.total()
        start = self.user.stored() if total is None else total
        yield from read_in_order(self, runtime, pass_, IndexSet.onward(0, stop=start))
        if total is not None:
            return
        chunk: list[Any] = []
        nbytes, due, has_room = 0, monotonic() + _CHUNK_SECONDS, True
        tracker = self.tracker(runtime)
        items = picked(self.input, IndexSet.onward(start)).iterate(runtime, FIRST_EPOCH)
        try:
            while True:
                with tracker if self.tracks_files else nullcontext():
                    if (item := next(items, None)) is None:
                        break
                chunk.append(private_copy(item.value))
                nbytes += rough_size(item.value)
                yield self.item(item.value, start + len(chunk) - 1, pass_)
                if len(chunk) == _CHUNK_ELEMENTS or nbytes > _CHUNK_BYTES or monotonic() > due:
                    full, chunk, nbytes, due = chunk, [], 0, monotonic() + _CHUNK_SECONDS
                    self.record_files(tracker)
                    has_room = has_room and self._write_in_order(start, full)
                    start += len(full)
        finally:
            self.record_files(tracker)
            if has_room:
                self._write_in_order(start, chunk)
        self.finish(start + len(chunk))

    def _write_in_order(self, start: int, values: list[Any]) -> bool:
        _, has_room = self.write(np.arange(start, start + len(values)), values, scatter=False)
        if not has_room and not self.max_bytes:
            logging.getLogger("feedline").warning("%s", self.no_room())
        return has_room

    def tracker(self, runtime: Runtime) -> Tracker:
        def is_fingerprinted() -> bool:
            """The files of this plan's own readers are checked already, and may be millions."""
            calls = runtime.under_way.get(get_ident())
            if not calls or calls[0] is not runtime:
                return False
            return isinstance(calls[1], Read | ReadSplits) and not is_users_source(calls[1])

        return Tracker(self.user.folder, is_fingerprinted)

    def record_files(self, tracker: Tracker) -> None:
        if used := tracker.take():
            with self._writing():
                self.user.note_inputs(used)

    def write(self, positions: Indices, values: list[Any], scatter: bool) -> tuple[Indices, bool]:
        """Write elements, but no failure, which may be transient. Return their positions, and whether all fitted."""
        # No element may be stored before the files that it was made from are recorded.
        for tracker in TRACKERS:
            if tracker.output == self.user.folder:
                self.record_files(tracker)
        good = np.flatnonzero([type(value) is not Failure for value in values])
        written = 0
        # A chunk that is written in order holds consecutive positions, so a failure ends it.
        chunks = [good] if scatter else np.split(good, np.flatnonzero(np.diff(good) > 1) + 1)
        for rows in chunks:
            run = [values[row] for row in rows.tolist()]
            with self._writing():
                if run and self.is_save:
                    self.user.write(int(positions[rows[0]]), run)
                elif run:
                    total = self.cardinality if scatter else None
                    if (fitted := self.user.offer(positions[rows], run, total, self.max_bytes)) < len(run):
                        return positions[good[: written + fitted]], False
            written += len(run)
        return positions[good], True

    def finish(self, total: int) -> bool:
        """Mark the chunk store as complete, unless it has gaps. Return whether it is complete."""
        with self._writing():
            return bool(self.user.finish(total))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FeedlineError(
                f"{self.label} cannot write to {self.folder}: {error}. What it has written is kept: "
                "make room there and run again, or choose another folder."
            ) from error
