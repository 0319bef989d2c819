"""Resuming operators whose inputs each give any number of elements."""

import sys
from dataclasses import replace

import numpy as np

from feedline_engine.kinds import Expanding
from feedline_engine.operators.expanding import Filter, Interleave
from feedline_engine.order.index_set import NONE, IndexSet
from feedline_engine.order.resume_states import ExpansionResumeState, InterleaveResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import OperatorState, Place, StateMismatch, held_between
from feedline_protocol.hashing import Indices
from feedline_protocol.refs import places


def expand(node: Expanding, wanted: IndexSet, place: Place) -> Node:
    mark = place.mark
    found = [_advance(mark, wanted, node.fans_out)] if wanted.start > mark.facts.get("made", 0) else []
    origins, offsets = mark.origins(wanted, found)
    current, given = mark.facts.get("input", 0), mark.facts.get("given", 0)
    begun = {current: given} if given else {}
    inputs = IndexSet(np.union1d(origins, np.array(list(begun), np.int64)), current + len(begun))
    parts = {} if isinstance(node, Filter) else _parts(inputs.held, origins, offsets, begun)
    resume_state = ExpansionResumeState(place.address, inputs, parts, len(wanted.held))
    return replace(node, inputs=(place.into().resume(node.input, inputs),), resume_state=resume_state)


def _advance(mark: OperatorState, wanted: IndexSet, fans_out: bool) -> Indices:
    """Use the news up to `wanted.start`. Each piece of it lists inputs, and how many more each has given."""
    made, current, given = (mark.facts.get(name, 0) for name in ("made", "input", "given"))
    inputs, counts = (
        np.concatenate([NONE, *(segment[n] for segment in mark.progress_events)], dtype=np.int64)
        for n in (0, 1)
    )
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
    mark.facts |= {"made": wanted.start, "input": current, "given": given}
    mark.progress_events = [(inputs[last:].copy(), counts[last:].copy())]
    return np.stack([outputs, origins, offsets])[:, :-1]


def _parts(inputs: Indices, origins: Indices, offsets: Indices, begun: dict[int, int]) -> dict[int, IndexSet]:
    held = {origin: offsets[rows] for origin, rows in places(origins)}
    return {
        number: IndexSet(held.get(origin, NONE), begun[origin])
        if origin in begun
        else IndexSet.only(held[origin])
        for number, origin in enumerate(inputs.tolist())
    }


def interleave(node: Interleave, wanted: IndexSet, place: Place) -> Node:
    inner = place.into()
    cycle = _Cycle(node, place.mark, inner.total(node.input))
    origins, offsets = place.mark.origins(wanted, cycle.advance(wanted))
    begun = {lane[0]: lane[1] for lane in cycle.lanes if lane}
    inputs = IndexSet(np.union1d(origins, np.array(list(begun), np.int64)), cycle.opened)
    resume_state = InterleaveResumeState(
        place.address,
        inputs,
        _parts(inputs.held, origins, offsets, begun),
        len(wanted.held),
        inputs.held.searchsorted(origins).tolist(),
        [int(inputs.held.searchsorted(lane[0])) if lane else None for lane in cycle.lanes],
        cycle.slot,
        cycle.given,
    )
    return replace(node, inputs=(inner.resume(node.input, inputs),), resume_state=resume_state)


class _Cycle:
    """An interleave's turns, from the news of its lanes' lengths. A lane is an input, and how many it has given."""

    def __init__(self, node: Interleave, mark: OperatorState, input_count: int | None) -> None:
        self._block, self._mark, self._input_count = node.block_length, mark, input_count
        self._lengths: dict[int, int] = dict(mark.progress_events)
        self.lanes: list[list[int] | None] = mark.facts.get("cycle") or [None] * node.cycle_length
        self.made, self.opened, self.slot, self.given = mark.facts.get("turn", (0, 0, 0, 0))

    def advance(self, wanted: IndexSet) -> list[Indices]:
        found: list[Indices] = []
        while self.made < wanted.start:
            if not self._whole_rounds(wanted, found):
                self._turn(wanted, found)
        if self.made:
            self._mark.facts |= {"cycle": self.lanes, "turn": [self.made, self.opened, self.slot, self.given]}
        self._mark.progress_events = list(self._lengths.items())
        return found

    def _left(self, lane: list[int]) -> int:
        return self._lengths.get(lane[0], sys.maxsize) - lane[1]

    def _whole_rounds(self, wanted: IndexSet, found: list[Indices]) -> bool:
        if self.slot or self.given or (None in self.lanes and self.opened != self._input_count):
            return False
        if not (lanes := [lane for lane in self.lanes if lane]):
            raise StateMismatch("an interleave has fewer elements than it says")
        rounds = min(min(map(self._left, lanes)), (wanted.start - self.made) // len(lanes)) // self._block
        self._take(lanes, rounds, self._block, wanted, found)
        return rounds > 0

    def _turn(self, wanted: IndexSet, found: list[Indices]) -> None:
        if self.lanes[self.slot] is None and self.opened != self._input_count:
            self.lanes[self.slot] = [self.opened, 0]
            self.opened += 1
        if lane := self.lanes[self.slot]:
            count = min(self._block - self.given, self._left(lane), wanted.start - self.made)
            self._take([lane], 1, count, wanted, found)
            self.given += count
            if self.given < self._block:
                if self.made == wanted.start:
                    return
                self.lanes[self.slot] = None
                del self._lengths[lane[0]]
        self.slot, self.given = (self.slot + 1) % len(self.lanes), 0

    def _take(
        self, lanes: list[list[int]], rounds: int, block: int, wanted: IndexSet, found: list[Indices]
    ) -> None:
        count = rounds * len(lanes) * block
        if len(wanted.held) and len(held := held_between(wanted, self.made, self.made + count)):
            blocks, within = np.divmod(held - self.made, block)
            inputs, given = np.array(lanes)[blocks % len(lanes)].T
            found.append(np.stack([held, inputs, given + blocks // len(lanes) * block + within]))
        for lane in lanes:
            lane[1] += rounds * block
        self.made += count
