"""Heaps: sparse files in which stages leave segments, which are runs of rows, for later stages."""

from collections import defaultdict
from collections.abc import Callable

from feedline_protocol.shm.segments import MEMORY_HEAP, address_of, place_of
from feedline_server.commands import Command, DiscardPages, ResizeFile

_PAGE = 4096
_LOOSEST = 1.5  # A free extent is reused if it is at most this many times the size that was asked for.


def size_class(nbytes: int) -> int:
    """Round up to a page, and by less than an eighth."""
    step = max(_PAGE, 1 << max(0, nbytes.bit_length() - 4))
    return max(_PAGE, -(-nbytes // step) * step)


class Heap:
    def __init__(self, file: int, emit: Callable[[Command], None]) -> None:
        self.file, self._emit = file, emit
        self._end = 0
        # Free extents by size. Warm ones still have their pages.
        self._warm: defaultdict[int, list[int]] = defaultdict(list)
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self.dropped: list[tuple[int, int]] = []
        self.live_bytes = self.warm_bytes = 0

    def reuse(self, size: int) -> "Segment | None":
        """Take a warm extent, if one is near enough to `size`."""
        if not self._warm.get(size):
            near = [other for other, free in self._warm.items() if free and size < other <= _LOOSEST * size]
            if not near:
                return None
            size = min(near)
        self.live_bytes += size
        self.warm_bytes -= size
        return Segment(self, self._warm[size].pop(), size)

    def allocate(self, size: int) -> "Segment":
        """Take an extent that has no pages yet."""
        self.discard_pages(size)  # Otherwise extents of every size that was ever wanted would add up.
        self.live_bytes += size
        if self._cold.get(size):
            return Segment(self, self._cold[size].pop(), size)
        self._end += size
        self._emit(ResizeFile(self.file, self._end))
        return Segment(self, self._end - size, size)

    def collect(self) -> bool:
        """Free the segments that nothing refers to any more. Return whether there were any."""
        found = bool(self.dropped)
        while self.dropped:
            offset, size = self.dropped.pop()
            self._warm[size].append(offset)
            self.live_bytes -= size
            self.warm_bytes += size
        return found

    def discard_pages(self, nbytes: int) -> None:
        """Give at least `nbytes` of free pages back to the system, if there are so many."""
        for size, offsets in self._warm.items():
            while offsets and nbytes > 0:
                self._cold[size].append(offsets.pop())
                self._emit(DiscardPages(self.file, self._cold[size][-1], size))
                self.warm_bytes -= size
                nbytes -= size


class ObjectStore:
    """Accounts for a Ray pool's segments. The Ray driver holds them, and chooses their offsets."""

    file = MEMORY_HEAP  # A pool uses either this or the heaps, so their addresses cannot be confused.

    def __init__(self) -> None:
        self.dropped: list[tuple[int, int]] = []
        self.live_bytes = 0

    def add(self, address: int, size: int) -> "Segment":
        self.live_bytes += size
        return Segment(self, place_of(address)[1], size)

    def collect(self) -> tuple[int, ...]:
        """Return the addresses of the segments that nothing refers to any more."""
        dropped, self.dropped = self.dropped, []
        self.live_bytes -= sum(size for _, size in dropped)
        return tuple(address_of(self.file, offset) for offset, _ in dropped)


class Segment:
    """An extent of a heap. References to its rows hold it, and it is freed when the last is dropped."""

    __slots__ = ("heap", "is_overflow", "movable_rows", "offset", "size")

    def __init__(self, heap: Heap | ObjectStore, offset: int, size: int) -> None:
        self.heap, self.offset, self.size = heap, offset, size
        self.is_overflow = False  # Whether it lies past the room for rows, so that no cache may keep it.
        self.movable_rows = 0  # How many rows it has, or 0 if a cache keeps it anyway.

    def __del__(self) -> None:
        self.heap.dropped.append((self.offset, self.size))
