"""Resuming operators that hold elements back: shuffle buffers, and those that group by value."""

from dataclasses import replace
from itertools import chain
from numbers import Real

import numpy as np

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.permutation import permute
from feedline_engine.order.resume_states import GrouperResumeState, ShuffleResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import Place, StateMismatch
from feedline_protocol.hashing import Indices, mix_all

_LEAST_SCAN = 4096


def shuffle(node: Shuffle, wanted: IndexSet, place: Place) -> Node:
    inner = place.into()
    if not wanted.start:
        return replace(node, inputs=(inner.resume(node.input, wanted),))
    total, salt = inner.total(node.input), int(node.order_salt(place.reading))
    sizes = [size for size in (node.buffer_size, total) if size is not None]
    if not sizes:
        raise StateMismatch(f"it does not say how many elements {node.label} holds")
    size = min(sizes)
    turn = wanted.start if total is None else min(wanted.start, total - size)
    evicted = wanted.held[wanted.held < turn]
    if turn < wanted.start:  # it is draining
        outputs = np.concatenate([wanted.held[len(evicted) :], np.arange(wanted.start, turn + size)])
        slots = permute(outputs - turn, size, salt)
    else:
        slots = np.arange(size)
    turns = np.concatenate([evicted, np.full(len(slots), turn)])
    inputs = _occupants(np.concatenate([_slots(salt, evicted, size), slots]), turns, salt, size)
    needed = np.sort(inputs)
    resume_state = ShuffleResumeState(
        needed.searchsorted(inputs), len(inputs) if turn < wanted.start else len(evicted), turn
    )
    return replace(
        node, inputs=(inner.resume(node.input, IndexSet(needed, size + turn)),), resume_state=resume_state
    )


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
        uses = np.append(-1, np.sort(used[uses] * span + uses))  # by slot, and then by turn
        last = uses[uses.searchsorted(slots[unfound] * span + (turns[unfound] - low).clip(0, span - 1)) - 1]
        hit = last // span == slots[unfound]
        found[unfound[hit]] = size + low + last[hit] % span
        unfound, high = unfound[~hit], low
    return found


def group_by_value(node: GroupingByValue, wanted: IndexSet, place: Place) -> Node:
    facts, held = place.mark.facts, set(wanted.held.tolist())
    if place.opening and "notes" in facts:
        _check_notes(node, place)
    if wanted.start > facts.get("made", 0):
        _advance(node, wanted.start, held, place)
    groups = [group for group in facts.pop("groups", ()) if group[0] >= wanted.start or group[0] in held]
    if groups:
        facts["groups"] = groups
    waiting = facts.get("waiting", [])
    needed = sorted({*waiting, *chain.from_iterable(members for _, _, members in groups)})
    numbers = {position: number for number, position in enumerate(needed)}
    resume_state = GrouperResumeState(
        place.address,
        len(needed),
        [([numbers[member] for member in members], number) for _, number, members in groups],
        [numbers[row] for row in waiting],
        facts.get("notes"),
    )
    source = place.into().resume(node.input, IndexSet(np.array(needed, np.int64), facts.get("offered", 0)))
    return replace(node, inputs=(source,), resume_state=resume_state)


def _check_notes(node: GroupingByValue, place: Place) -> None:
    """Otherwise the daemon would be the first to read them."""
    facts, grouper = place.mark.facts, node.grouper(place.reading, lambda *_: None)
    pairs = zip(grouper.save()[1], facts["notes"], strict=False)
    if any(isinstance(fresh, Real) and not isinstance(saved, Real) for fresh, saved in pairs):
        raise StateMismatch(f"the notes of {node.label} are {facts['notes']!r:.80}")
    grouper.restore(list(facts["waiting"]), facts["notes"])


def _advance(node: GroupingByValue, goal: int, held: set[int], place: Place) -> None:
    mark = place.mark
    grouper = node.grouper(place.reading, lambda *_: None)
    if "notes" in mark.facts:
        grouper.restore(mark.facts["waiting"], mark.facts["notes"])
    made, offered, kept = (
        mark.facts.get("made", 0),
        mark.facts.get("offered", 0),
        mark.facts.get("groups", []),
    )
    measures, offer = chain.from_iterable(mark.progress_events), grouper.offer
    while made < goal:
        if (measure := next(measures, measures)) is not measures:
            groups = offer(offered, measure)
            offered += 1
        elif not (groups := grouper.finish()):
            raise StateMismatch(f"it does not say what {node.label} made of its input")
        for members, number in groups:
            if made >= goal or made in held:
                kept.append([made, number, list(members)])
            made += 1
    waiting, notes = grouper.save()
    mark.facts |= {"made": made, "offered": offered, "groups": kept, "waiting": waiting, "notes": notes}
    mark.progress_events = [list(measures)]
