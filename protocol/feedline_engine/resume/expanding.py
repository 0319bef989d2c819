"""The resume rules of operators whose inputs each give any number of elements."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from feedline_engine.kinds import Expanding
from feedline_engine.operators.expanding import Filter, Interleave
from feedline_engine.order.index_set import NONE, IndexSet
from feedline_engine.order.resume_states import ExpansionResumeState, InterleaveResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import OperatorState, StateMismatch, Visit, held_between
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places


def expand(node: Expanding, wanted: IndexSet, visit: Visit) -> Node:
    state = visit.state
    found = [_advance(state, wanted, node.fans_out)] if wanted.start > state.saved.get("made", 0) else []
    origins, offsets = state.origins(wanted, found)
    current, given = state.saved.get("input", 0), state.saved.get("given", 0)
    begun = {current: given} if given else {}
    inputs = IndexSet(np.union1d(origins, np.array(list(begun), np.int64)), current + len(begun))
    is_plain_filter = isinstance(node, Filter) and not node.has_changed
    parts = {} if is_plain_filter else _parts(inputs.held, origins, offsets, begun)
    resume_state = ExpansionResumeState(visit.address, inputs, parts, len(wanted.held))
    return visit.with_input(node, inputs, resume_state=resume_state)


def new_filter(node: Node, wanted: IndexSet, visit: Visit) -> Node:
    """Move the state down to the input, and put in its place that of a filter which has kept everything."""
    state = visit.state
    own: dict[str, Any] = {name: state.saved[name] for name in ("total", "known") if name in state.saved}
    state.saved.pop("known", None)  # This belongs to the last operator of a stream.
    state.children, state.saved = {0: replace(state)}, own
    if wanted.start:
        state.saved |= {"made": wanted.start, "input": wanted.start, "given": 0}
    if len(wanted.held):
        state.saved["held"] = np.stack([wanted.held, wanted.held, np.zeros_like(wanted.held)])
    return visit.with_input(node, wanted)


def _advance(state: OperatorState, wanted: IndexSet, fans_out: bool) -> Indices:
    """Consume the events up to `wanted.start`. Each lists some inputs, and how many more outputs each gave."""
    made, current, given = (state.saved.get(name, 0) for name in ("made", "input", "given"))
    events = [(NONE, NONE), *state.progress_events]
    inputs, counts = (np.concatenate(arrays, dtype=np.int64) for arrays in zip(*events, strict=True))
    ends = np.cumsum(counts) + made
    if not len(ends) or ends[-1] < wanted.start:
        raise StateMismatch("it does not say which input an element came from")
    outputs = np.append(held_between(wanted, made, wanted.start), wanted.start - 1)
    entries = ends.searchsorted(outputs, "right")
    origins = inputs[entries]
    offsets = outputs - (ends - counts)[inputs.searchsorted(origins)] + given * (origins == current)
    last = entries[-1]
    counts[last] = ends[last] - wanted.start
    current, given = int(origins[-1]), int(offsets[-1]) + 1
    if not fans_out and not counts[last]:
        current, given = current + 1, 0
    state.saved |= {"made": wanted.start, "input": current, "given": given}
    state.progress_events = [(inputs[last:].copy(), counts[last:].copy())]
    return np.stack([outputs, origins, offsets])[:, :-1]


def _parts(inputs: Indices, origins: Indices, offsets: Indices, begun: dict[int, int]) -> dict[int, IndexSet]:
    """Return the outputs that are still wanted of each input: its held ones, and the rest if it is still open."""
    held = {origin: offsets[rows] for origin, rows in places(origins)}
    parts = {}
    for number, origin in enumerate(inputs.tolist()):
        if origin in begun:
            parts[number] = IndexSet(held.get(origin, NONE), begun[origin])
        else:
            parts[number] = IndexSet.only(held[origin])
    return parts


def interleave(node: Interleave, wanted: IndexSet, visit: Visit) -> Node:
    cycle = _Cycle(node, visit.state, visit.into().total(node.input))
    origins, offsets = visit.state.origins(wanted, cycle.advance(wanted))
    begun = {entry[0]: entry[1] for entry in cycle.slots if entry}
    inputs = IndexSet(np.union1d(origins, np.array(list(begun), np.int64)), cycle.opened)
    resume_state = InterleaveResumeState(
        visit.address,
        inputs,
        _parts(inputs.held, origins, offsets, begun),
        len(wanted.held),
        inputs.held.searchsorted(origins).tolist(),
        [int(inputs.held.searchsorted(entry[0])) if entry else None for entry in cycle.slots],
        cycle.slot,
        cycle.given,
    )
    return visit.with_input(node, inputs, resume_state=resume_state)


class _Cycle:
    """Replays an interleave's turns from its inner datasets' lengths. A slot holds [input, outputs given]."""

    def __init__(self, node: Interleave, state: OperatorState, input_count: int | None) -> None:
        self._block, self._state, self._input_count = node.block_length, state, input_count
        self._lengths: dict[int, int] = dict(state.progress_events)
        self.slots: list[list[int] | None] = state.saved.get("cycle") or [None] * node.cycle_length
        self.made, self.opened, self.slot, self.given = state.saved.get("turn", (0, 0, 0, 0))

    def advance(self, wanted: IndexSet) -> list[Indices]:
        found: list[Indices] = []
        while self.made < wanted.start:
            if not self._whole_rounds(wanted, found):
                self._turn(wanted, found)
        if self.made:
            self._state.saved |= {
                "cycle": self.slots,
                "turn": [self.made, self.opened, self.slot, self.given],
            }
        self._state.progress_events = list(self._lengths.items())
        return found

    def _left(self, entry: list[int]) -> int:
        return self._lengths.get(entry[0], sys.maxsize) - entry[1]

    def _whole_rounds(self, wanted: IndexSet, found: list[Indices]) -> bool:
        if self.slot or self.given or (None in self.slots and self.opened != self._input_count):
            return False
        if not (slots := [entry for entry in self.slots if entry]):
            raise StateMismatch("an interleave has fewer elements than it says")
        rounds = min(min(map(self._left, slots)), (wanted.start - self.made) // len(slots)) // self._block
        self._take(slots, rounds, self._block, wanted, found)
        return rounds > 0

    def _turn(self, wanted: IndexSet, found: list[Indices]) -> None:
        if self.slots[self.slot] is None and self.opened != self._input_count:
            self.slots[self.slot] = [self.opened, 0]
            self.opened += 1
        if entry := self.slots[self.slot]:
            count = min(self._block - self.given, self._left(entry), wanted.start - self.made)
            self._take([entry], 1, count, wanted, found)
            self.given += count
            if self.given < self._block:
                if self.made == wanted.start:
                    return
                self.slots[self.slot] = None
                del self._lengths[entry[0]]
        self.slot, self.given = (self.slot + 1) % len(self.slots), 0

    def _take(
        self, slots: list[list[int]], rounds: int, block: int, wanted: IndexSet, found: list[Indices]
    ) -> None:
        count = rounds * len(slots) * block
        if len(wanted.held) and len(held := held_between(wanted, self.made, self.made + count)):
            blocks, within = np.divmod(held - self.made, block)
            inputs, given = np.array(slots)[blocks % len(slots)].T
            found.append(np.stack([held, inputs, given + blocks // len(slots) * block + within]))
        for entry in slots:
            entry[1] += rounds * block
        self.made += count
