"""Blocks: the files in shared memory that carry finished elements to one trainer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import islice

from feedline_protocol.messages import Forget
from feedline_server.commands import CloseFile, Command, ResizeFile, Send, worker_routing_id

_CANDIDATES = 16  # A block is chosen among so many of those that were freed last.


class State(IntEnum):  # An IntEnum hashes more quickly than an Enum.
    FREE = auto()
    WRITING = auto()
    READY = auto()
    LEASED = auto()
    GONE = auto()


_MOVES = {
    State.FREE: (State.WRITING, State.GONE),
    State.WRITING: (State.READY, State.FREE),
    State.READY: (State.LEASED, State.FREE),
    State.LEASED: (State.FREE, State.GONE),
    State.GONE: (),
}


@dataclass(eq=False, slots=True)
class Block:
    id: int
    owner: int  # No other client ever maps it.
    size: int = 0
    state: State = State.FREE
    freed_at: float = 0.0
    pinned: bool = False  # While its owner has it pinned, destroying it would free no pages.
    delivery: tuple[int, int] = (0, 0)  # the job that sent it last, and that delivery's index
    writers: set[int] = field(default_factory=set)  # workers that have it mapped

    def move(self, state: State) -> None:
        assert state in _MOVES[self.state], (
            f"block {self.id} cannot go from {self.state.name} to {state.name}"
        )
        self.state = state


class Blocks:
    def __init__(self, new_id: Callable[[], int], emit: Callable[[Command], None]) -> None:
        self._new_id, self._emit = new_id, emit
        self.by_id: dict[int, Block] = {}
        self._free: defaultdict[int, dict[int, Block]] = defaultdict(dict)  # by owner, oldest first
        self.total_bytes = self.free_bytes = self.free_count = 0

    @property
    def in_use(self) -> int:
        return len(self.by_id) - self.free_count

    def take(self, owner: int, size: int, writer: int) -> Block:
        """Return a block to write, which may still need to grow.

        Fresh pages cost more than a copy, so a freed block goes first, and best one that the writer has mapped.
        """
        block = smaller = None
        for recent in islice(reversed(self._free[owner].values()), _CANDIDATES):
            if recent.size < size:
                smaller = smaller or recent
            elif recent.size <= 4 * size:
                if writer in recent.writers:
                    block = recent
                    break
                block = block or recent
        block = block or smaller
        if block:
            self._leave_free_list(block)
        else:
            block = Block(self._new_id(), owner)
            self.by_id[block.id] = block
        block.move(State.WRITING)
        return block

    def grow(self, block: Block, size: int) -> None:
        self.total_bytes += size - block.size
        block.size = size
        self._emit(ResizeFile(block.id, size))

    def free(self, block: Block, now: float) -> None:
        block.move(State.FREE)
        block.freed_at = now
        self._free[block.owner][block.id] = block
        self.free_bytes += block.size
        self.free_count += 1

    def oldest_free(self) -> Block | None:
        """Return the block to destroy first. A pinned one waits until its owner has unpinned it."""
        oldest = (next((b for b in blocks.values() if not b.pinned), None) for blocks in self._free.values())
        return min(filter(None, oldest), key=lambda block: block.freed_at, default=None)

    def destroy(self, block: Block) -> None:
        """A free block's pages go at once. A leased one is retired: its pages stay while anyone maps them."""
        if block.state is State.FREE:
            self._leave_free_list(block)
            self._emit(ResizeFile(block.id, 0))
        block.move(State.GONE)
        del self.by_id[block.id]
        self.total_bytes -= block.size
        self._emit(CloseFile(block.id))
        for worker in block.writers:
            self._emit(Send(worker_routing_id(worker), Forget(files=(block.id,))))

    def drop_owner(self, owner: int) -> None:
        for block in list(self.by_id.values()):
            if block.owner == owner and block.state in (State.FREE, State.LEASED):
                self.destroy(block)
        self._free.pop(owner, None)

    def _leave_free_list(self, block: Block) -> None:
        del self._free[block.owner][block.id]
        self.free_bytes -= block.size
        self.free_count -= 1
