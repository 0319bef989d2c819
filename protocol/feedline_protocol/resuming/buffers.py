"""Resuming a shuffle buffer. What it held follows from its seed and its turn, so a checkpoint stores nothing."""

from dataclasses import replace

import numpy as np

from feedline_protocol.courses import ShuffleCourse
from feedline_protocol.hashing import Indices, mix_all
from feedline_protocol.operators.ordering import Shuffle
from feedline_protocol.permutation import permute
from feedline_protocol.plan import Node
from feedline_protocol.resuming.marks import Misfit, Place
from feedline_protocol.wanted import Wanted

_LEAST_SCAN = 4096


def shuffle(node: Shuffle, wanted: Wanted, place: Place) -> Node:
    inner = place.into()
    if not wanted.start:
        return replace(node, inputs=(inner.resume(node.input, wanted),))
    total, salt = inner.total(node.input), int(node.order_salt(place.reading))
    sizes = [size for size in (node.buffer_size, total) if size is not None]
    if not sizes:
        raise Misfit(f"it does not say how many elements {node.label} holds")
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
    course = ShuffleCourse(
        needed.searchsorted(inputs), len(inputs) if turn < wanted.start else len(evicted), turn
    )
    return replace(node, inputs=(inner.resume(node.input, Wanted(needed, size + turn)),), course=course)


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
