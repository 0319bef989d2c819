"""The resume rules of operators that hold elements back: shuffles, reorderings and groupings by value."""

from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.ordering import BlockShuffle, Reordering, Shuffle
from feedline_engine.operators.picking import picked
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.permutation import permute
from feedline_engine.order.resume_states import BlockResumeState, GrouperResumeState, ShuffleResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import StateMismatch, Visit
from feedline_protocol.hashing import Indices, mix_all
from feedline_protocol.indices import runs

_LEAST_SCAN = 4096  # Looking back through a shuffle's turns takes at least this many at a time.
_NO_MORE = object()  # None cannot mark the end of the measures, since it is a failure's measure.


def shuffle(node: Shuffle, wanted: IndexSet, visit: Visit) -> Node:
    if not wanted.start:
        return visit.with_input(node, wanted)
    total, salt = visit.into().total(node.input), int(node.order_salt(visit.pass_))
    sizes = [size for size in (node.buffer_size, total) if size is not None]
    if not sizes:
        raise StateMismatch(f"it does not say how many elements {node.label} holds")
    size = min(sizes)
    turn = wanted.start if total is None else min(wanted.start, total - size)
    evicted = wanted.held[wanted.held < turn]
    if turn < wanted.start:  # The input has ended, and the buffer is draining.
        outputs = np.concatenate([wanted.held[len(evicted) :], np.arange(wanted.start, turn + size)])
        slots = permute(outputs - turn, size, salt)
    else:
        slots = np.arange(size)
    turns = np.concatenate([evicted, np.full(len(slots), turn)])
    inputs = _occupants(np.concatenate([_slots(salt, evicted, size), slots]), turns, salt, size)
    needed = np.sort(inputs)
    lead = len(inputs) if turn < wanted.start else len(evicted)
    resume_state = ShuffleResumeState(needed.searchsorted(inputs), lead, turn)
    return visit.with_input(node, IndexSet(needed, size + turn), resume_state=resume_state)


def _slots(salt: int, turns: Indices, size: int) -> Indices:
    return (mix_all(salt, turns) % size).astype(np.int64)


def _occupants(slots: Indices, turns: Indices, salt: int, size: int) -> Indices:
    """Return the position of the input that lay in each slot before each turn, by looking back for its last use."""
    found, unfound = slots.copy(), np.arange(len(slots))
    high = int(turns.max(initial=0))
    while len(unfound) and high:
        low = max(0, high - max(size, _LEAST_SCAN))
        span, used = high - low + 1, _slots(salt, np.arange(low, high), size)
        sought = np.zeros(size, bool)
        sought[slots[unfound]] = True
        uses = np.flatnonzero(sought[used])
        uses = np.append(-1, np.sort(used[uses] * span + uses))  # Sorted by slot, and then by turn.
        last = uses[uses.searchsorted(slots[unfound] * span + (turns[unfound] - low).clip(0, span - 1)) - 1]
        hit = last // span == slots[unfound]
        found[unfound[hit]] = size + low + last[hit] % span
        unfound, high = unfound[~hit], low
    return found


def block_shuffle(node: BlockShuffle, wanted: IndexSet, visit: Visit) -> Node:
    """Read again from the start of the first block that is still needed."""
    state = visit.state
    number, start, records, nbytes = state.saved.get("block", (0, 0, node.most_records, node.most_bytes))
    lengths, passed = state.progress_events, 0
    while passed < len(lengths) and start + lengths[passed][0] <= wanted.first:
        start, passed = start + lengths[passed][0], passed + 1
    del lengths[:passed]
    if wanted.start:  # The limits are saved, since they depend on how many shuffles the pipeline has.
        state.saved["block"] = [number + passed, start, records, nbytes]
    if min(records, nbytes) < 1 or start > wanted.first:
        raise StateMismatch(f"the block of {node.label} is {state.saved['block']}")
    fields = {"most_records": records, "most_bytes": nbytes}
    resume_state = BlockResumeState(visit.address, number + passed)
    resumed = visit.with_input(node, IndexSet.onward(start), resume_state=resume_state, **fields)
    return picked(resumed, wanted.after(start))


def reorder(node: Reordering, wanted: IndexSet, visit: Visit) -> Node:
    """Read again each span that has a held output or is half given, and pick the wanted outputs from those."""
    length, total = node.span_length() or 0, visit.into().total(node.input)
    outputs = node.output_count(length)
    numbers, offsets = np.divmod(np.append(wanted.held, wanted.start), outputs)
    begun = -(-wanted.start // outputs)
    spans = IndexSet(np.unique(numbers[numbers < begun]), begun)
    starts = spans.held * length
    lengths = np.full(len(starts), length) if total is None else (total - starts).clip(0, length)
    resumed = visit.with_input(node, IndexSet(runs(starts, lengths)[0], begun * length), numbering=spans)
    positions = spans.held.searchsorted(numbers) * outputs + offsets
    return picked(resumed, IndexSet(positions[:-1], int(positions[-1])))


def group_by_value(node: GroupingByValue, wanted: IndexSet, visit: Visit) -> Node:
    saved, held = visit.state.saved, set(wanted.held.tolist())
    if visit.walk.restoring and "notes" in saved:
        _check_notes(node, visit)
    if wanted.start > saved.get("made", 0):
        _advance(node, wanted.start, held, visit)
    visit.walk.counts[node.id] = _losses(node, wanted, visit)
    groups = [group for group in saved.pop("groups", ()) if group[0] >= wanted.start or group[0] in held]
    if groups:
        saved["groups"] = groups
    waiting = saved.get("waiting", [])
    needed = sorted({*waiting, *chain.from_iterable(members for _, _, members in groups)})
    numbers = {position: number for number, position in enumerate(needed)}
    resume_state = GrouperResumeState(
        visit.address,
        len(needed),
        [([numbers[member] for member in members], number) for _, number, members in groups],
        [numbers[row] for row in waiting],
        saved.get("notes"),
    )
    inputs = IndexSet(np.array(needed, np.int64), saved.get("offered", 0))
    return visit.with_input(node, inputs, resume_state=resume_state)


def _losses(node: GroupingByValue, wanted: IndexSet, visit: Visit) -> dict[str, int]:
    """Count what has been cut or dropped so far. At the end, that includes the inputs after the last group."""
    state = visit.state
    has_ended = state.total is not None and wanted.start >= state.total
    trailing = _measures_in(state.progress_events) if has_ended else []
    return _added(state.saved.get("losses", {}), node.losses(trailing))


def _added(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {name: int(one.get(name, 0)) + count for name, count in other.items()}


def _measures_in(events: list[Any]) -> list[Any]:
    return list(chain.from_iterable(event for event in events if not isinstance(event, dict)))


def _check_notes(node: GroupingByValue, visit: Visit) -> None:
    """Refuse damaged notes here, or the daemon would be the first to read them."""
    saved, grouper = visit.state.saved, node.grouper(visit.pass_, lambda *_: None)
    pairs = zip(grouper.save()[1], saved["notes"], strict=False)
    if any(isinstance(fresh, Real) and not isinstance(note, Real) for fresh, note in pairs):
        raise StateMismatch(f"the notes of {node.label} are {saved['notes']!r:.80}")
    grouper.restore(list(saved["waiting"]), saved["notes"])


def _advance(node: GroupingByValue, goal: int, held: set[int], visit: Visit) -> None:
    """Run the grouper over the reported measures, with positions as its rows, until it has made `goal` groups."""
    state = visit.state
    grouper = node.grouper(visit.pass_, lambda *_: None)
    if "notes" in state.saved:
        grouper.restore(state.saved["waiting"], state.saved["notes"])
    drops = [event for event in state.progress_events if isinstance(event, dict)]
    grouper.drop([place for event in drops for place in event["dropped"]])
    made, offered = state.saved.get("made", 0), state.saved.get("offered", 0)
    kept = state.saved.get("groups", [])
    reported, before = _measures_in(state.progress_events), offered
    measures, offer = iter(reported), grouper.offer
    while made < goal:
        if (measure := next(measures, _NO_MORE)) is not _NO_MORE:
            groups = offer(offered, measure)
            offered += 1
        elif not (groups := grouper.finish()):
            raise StateMismatch(f"it does not say what {node.label} made of its input")
        for members, number in groups:
            if made >= goal or made in held:
                kept.append([made, number, list(members)])
            made += 1
    waiting, notes = grouper.save()
    state.saved |= {"made": made, "offered": offered, "groups": kept, "waiting": waiting, "notes": notes}
    losses = _added(state.saved.get("losses", {}), node.losses(reported[: offered - before]))
    if any(losses.values()):
        state.saved["losses"] = losses
    state.progress_events = [list(measures)]
