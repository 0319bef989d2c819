"""Operators that keep their input's epoch 0, in memory or on disk."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count, groupby
from threading import get_ident
from time import monotonic
from typing import Any

from feedline_engine.evaluator import read_in_order
from feedline_engine.operators.picking import picked
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import NO_EFFECT, Node, operator
from feedline_engine.process.file_tracking import TRACKERS, Tracker
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import private_copy
from feedline_protocol.elements.structure import rough_size
from feedline_protocol.errors import FeedlineError
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.refs import Records, Refs

FIRST_EPOCH = Pass.of_epoch(0)
_CHUNK_ELEMENTS, _CHUNK_BYTES, _CHUNK_SECONDS = 4096, 8 << 20, 10.0


def is_users_source(node: Node) -> bool:
    """Whether a source's own code is a user's. A fingerprint then does not know which files it reads."""
    return node.runs_user_code and not node.calls_user


class Keeping(Node):
    """The base of caches. Like a source, a cache gives each element a key from its position."""

    payload_is_derived = True
    isolates_input = True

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
        return "one copy in the daemon's memory"

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        cache: LocalCache = self.user
        if cache.rest is None or cache.key != self.key:
            cache.key, cache.values, cache.rest = self.key, [], self.input.iterate(runtime, FIRST_EPOCH)
        values, rest = cache.values, cache.rest
        for position in count():
            if position == len(values):
                try:
                    values.append(private_copy(next(rest).value))
                except StopIteration:
                    return
                except BaseException:  # After a Ctrl-C, for example, the input would look finished.
                    cache.rest = None
                    raise
            yield self.item(private_copy(values[position]), position, pass_)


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
        return f"{'reads' if self.whole else f'has {self.stored:,} elements, and fills'} {self.folder}"

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Records(self.id, positions, pass_)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        total = self.stored if self.whole else self.user.total()
        start = self.user.stored() if total is None else total
        yield from read_in_order(self, runtime, pass_, IndexSet.onward(0, stop=start))
        if total is not None:
            return
        chunk: list[Any] = []
        nbytes, due = 0, monotonic() + _CHUNK_SECONDS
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
                    self.write(start, full)
                    start += len(full)
        finally:
            self.record_files(tracker)
            self.write(start, chunk)
        self.finish(start + len(chunk))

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

    def write(self, start: int, values: list[Any]) -> None:
        """Write a chunk. Failures leave gaps, so that a transient fault is never cached."""
        # No element may be stored before the files that it was made from are recorded.
        for tracker in TRACKERS:
            if tracker.output == self.user.folder:
                self.record_files(tracker)
        for failed, group in groupby(values, lambda value: type(value) is Failure):
            run = list(group)
            if not failed:
                with self._writing():
                    self.user.write(start, run)
            start += len(run)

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
