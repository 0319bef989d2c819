"""One budget for all of the daemon's shared memory."""

from collections.abc import Callable

from feedline_protocol.errors import ProtocolError
from feedline_protocol.shm.segments import MEMORY_HEAP, SPILL_HEAP
from feedline_server.commands import Command
from feedline_server.memory.blocks import Block, Blocks
from feedline_server.memory.heap import Heap, Segment, size_class

_HEAP_SHARE = 0.6  # The rest of the budget is kept for finished batches.
_IDLE_SECONDS = 10.0  # A free block keeps its pages for so long.


class Memory:
    def __init__(self, budget: int, new_id: Callable[[], int], emit: Callable[[Command], None]) -> None:
        self.budget = budget
        #: Each block is an open file, so there may be only as many as the daemon has descriptors to spare.
        self.most_blocks = 1 << 20
        self.blocks = Blocks(new_id, emit)
        self.heap, self.spill = Heap(MEMORY_HEAP, emit), Heap(SPILL_HEAP, emit)
        #: The bytes that rows should take on disk at most.
        self.spill_room = 1 << 62

    @property
    def used(self) -> int:
        return self.blocks.total_bytes + self.heap.live_bytes + self.heap.warm_bytes

    @property
    def room(self) -> int:
        """The bytes that read-ahead may take."""
        return self._spare if self.blocks.in_use < self.most_blocks else 0

    @property
    def _spare(self) -> int:
        needed = self.blocks.total_bytes - self.blocks.free_bytes + self.heap.live_bytes
        return self.budget - needed

    def lease_allowance(self, trainers: int) -> int:
        """Return the bytes of blocks that each trainer may keep before it must copy."""
        if 2 * self.blocks.in_use > self.most_blocks:
            return 0  # Each batch that a trainer kept would hold a descriptor.
        return (self.budget - self.heap.live_bytes) // (2 * trainers)

    def provide(self, owner: int, block: Block | None, nbytes: int, writer: int) -> Block:
        """Return `block`, or a new one, with at least `nbytes`."""
        block = block or self.blocks.take(owner, nbytes, writer)
        if block.size < nbytes:
            size = max(nbytes, min(size_class(nbytes), block.size + self._spare))
            self._make_room(size - block.size)
            self.blocks.grow(block, size)
        return block

    def return_to_budget(self) -> None:
        """Give back free pages that are over the budget, which an awaited task may have exceeded."""
        self._make_room(0)

    def note_pinned(self, owner: int, block_id: int, pinned: bool) -> None:
        block = self.blocks.by_id.get(block_id)
        if block is None or block.owner != owner:
            raise ProtocolError(f"block {block_id!r:.40} is not this client's")
        block.pinned = pinned

    def store(self, nbytes: int) -> Segment:
        """Rows between stages never wait for memory: past their share of it, they go to disk, if that has room."""
        size = size_class(nbytes)
        fits, fits_on_disk = self.heap_has_room(size), self.spill.live_bytes + size <= self.spill_room
        if not fits and (fits_on_disk or size > self._spare):
            segment = self.spill.reuse(size) or self.spill.allocate(size)
        elif reused := self.heap.reuse(size):
            segment = reused
        else:
            self._make_room(size)
            segment = self.heap.allocate(size)
        segment.is_overflow = not fits and not fits_on_disk
        return segment

    def heap_has_room(self, nbytes: int) -> bool:
        return self.heap.live_bytes + nbytes <= _HEAP_SHARE * self.budget and nbytes <= self._spare

    def collect(self) -> bool:
        self.spill.collect()
        return self.heap.collect()

    def trim(self, now: float, idle: bool) -> None:
        """Give back pages that are over the budget, or that nothing has needed for a while."""
        self.return_to_budget()
        while (block := self.blocks.oldest_free()) and now - block.freed_at > _IDLE_SECONDS:
            self.blocks.destroy(block)
        for heap in (self.heap, self.spill):
            heap.discard_pages(heap.warm_bytes if idle else heap.warm_bytes // 16)

    def _make_room(self, nbytes: int) -> None:
        if self.used + nbytes > self.budget:
            self.heap.discard_pages(self.used + nbytes - self.budget)
        while self.used + nbytes > self.budget or len(self.blocks.by_id) > self.most_blocks:
            if not (block := self.blocks.oldest_free()):
                return
            self.blocks.destroy(block)
