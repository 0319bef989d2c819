"""A stream gives one operator's elements in order, as references. It never sees their values."""

from collections import deque

from feedline_protocol.refs import Refs, join

STRIDE = 1 << 18  # A stream passes over at most this many references at once, so that other jobs get a turn.


class Stream:
    inputs: list["Stream"]
    #: True once `pull` will give no more.
    ended = False
    #: Whether all of its references are `Stored`.
    gives_stored_rows = False

    def __init__(self, *inputs: "Stream") -> None:
        self.inputs = list(inputs)

    def pull(self, limit: int) -> Refs | None:
        """Return from 1 to `limit` of the next references, or None if there are none yet."""
        raise NotImplementedError

    def remaining(self) -> int | None:
        """Return how many references are left, if that is known."""
        return None

    def close(self) -> None:
        self.ended = True
        while self.inputs:
            self.inputs.pop().close()


class OneToOneStream(Stream):
    """A stream with one reference for each of its source's."""

    def __init__(self, source: Stream) -> None:
        super().__init__(source)
        self._source, self.given = source, 0

    def made_of(self, refs: Refs, first: int) -> Refs:
        return refs

    def remaining(self) -> int | None:
        return self._source.remaining()

    def pull(self, limit: int) -> Refs | None:
        refs = self._source.pull(limit)
        self.ended = self._source.ended
        if refs is None:
            return None
        self.given += len(refs)
        return self.made_of(refs, self.given - len(refs))


class EmptyStream(Stream):
    ended = gives_stored_rows = True

    def pull(self, limit: int) -> None:
        return None


class Backlog:
    """A queue of references."""

    def __init__(self) -> None:
        self._parts: deque[Refs] = deque()
        self._used = 0  # So many of the first part are already taken.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, refs: Refs) -> None:
        if len(refs):
            self._parts.append(refs)
            self._count += len(refs)

    def fill(self, source: Stream, count: int) -> None:
        """Pull until `count` are waiting, or `source` has no more for now."""
        while self._count < count and (refs := source.pull(count - self._count)) is not None:
            self.add(refs)

    def peek(self, limit: int) -> Refs | None:
        if len(self._parts) > 1:
            everything = self.take(self._count)
            assert everything is not None
            self.add(everything)
        return self._parts[0][self._used : self._used + limit] if self._parts else None

    def take(self, limit: int) -> Refs | None:
        taken = []
        while limit and self._parts:
            first = self._parts[0]
            start, stop = self._used, min(len(first), self._used + limit)
            taken.append(first if stop - start == len(first) else first[start:stop])
            limit -= stop - start
            self._count -= stop - start
            self._used = stop % len(first)
            if not self._used:
                self._parts.popleft()
        return join(taken) if taken else None


class QueueStream(Stream):
    """An endless stream of whatever its owner adds to `waiting`."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting = Backlog()

    def remaining(self) -> int:
        return len(self.waiting)

    def pull(self, limit: int) -> Refs | None:
        return self.waiting.take(limit)
