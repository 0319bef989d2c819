"""Which elements of a split a trainer has received, so that the rest can go to other readers when it leaves."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.trainers import Share, split_in
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.plan import Node
from feedline_engine.resume import Journal
from feedline_engine.resume.tracing import is_replayed
from feedline_protocol.messages import Address, ProgressEvents
from feedline_protocol.refs import Refs
from feedline_server.planner.shared_rows import SharedRows

_DELIVERIES_BETWEEN_WALKS = 16


@dataclass
class _Dealt:
    """What one reader was dealt in one pass: each part, with the position at which it starts."""

    rows: SharedRows
    parts: deque[tuple[int, Refs]] = field(default_factory=deque)
    count: int = 0

    def add(self, refs: Refs) -> None:
        self.parts.append((self.count, refs))
        self.count += len(refs)


class SplitProgress:
    """Traces a trainer's position back to its splits, by the rules that a checkpoint uses."""

    def __init__(self, plan: Node, epoch: int) -> None:
        self._journal = Journal(plan, epoch)
        self._dealt: dict[tuple[int, Address], _Dealt] = {}
        self._deliveries = 0

    @staticmethod
    def can_trace(plan: Node) -> bool:
        """Whether the plan has a split, and nothing after it hides which inputs an element needed."""
        later = [node for node in plan.walk() if split_in(node)] if split_in(plan) else []
        return bool(later) and not any(is_replayed(node) or isinstance(node, Keeping) for node in later)

    def open(self, node: Share, rows: SharedRows) -> Callable[[Refs], None]:
        """Return the function to call with what is dealt in a new pass."""
        assert node.resume_state
        dealt = self._dealt[node.id, node.resume_state.address] = _Dealt(rows)
        return dealt.add

    def note_sent(self, progress_events: ProgressEvents, received: int) -> None:
        self._journal.add(progress_events, received)
        self._deliveries += 1
        if not self._deliveries % _DELIVERIES_BETWEEN_WALKS:
            for dealt, wanted in self._unreceived(received):
                while dealt.parts and dealt.parts[0][0] + len(dealt.parts[0][1]) <= wanted.first:
                    dealt.parts.popleft()

    def give_back(self, received: int) -> None:
        for dealt, wanted in self._unreceived(received):
            for start, refs in dealt.parts:
                dealt.rows.give_back(refs[np.arange(len(refs))[wanted.rows_in(start, len(refs))]])

    def close(self) -> None:
        """Let go of the rows now, since the job's streams refer to each other until they are collected."""
        for dealt in self._dealt.values():
            dealt.parts.clear()

    def _unreceived(self, received: int) -> list[tuple[_Dealt, IndexSet]]:
        reached = self._journal.counts(received).splits
        # A walk visits neither the passes that are over nor those that have not begun.
        for key in self._dealt.keys() - reached.keys():
            if any(node == key[0] and address > key[1] for node, address in reached):
                self._dealt.pop(key).parts.clear()
        return [(dealt, reached.get(key, EVERYTHING)) for key, dealt in self._dealt.items()]
