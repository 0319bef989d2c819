"""Operators that form batches by the elements' lengths or keys."""

import operator as builtin_operator
from bisect import bisect_right
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.batching import (
    batched_spec,
    padded_spec,
    row_spec,
    trial_batches,
    trial_groups,
)
from feedline_engine.order.groupers import Group, Grouper, InOrder, Skip
from feedline_engine.plan import operator
from feedline_engine.spec_inference import InferredSpec, try_each
from feedline_protocol.elements.collate import Allocate, as_array, stack
from feedline_protocol.elements.padding import pad
from feedline_protocol.elements.specs import DatasetSpec, spec_of
from feedline_protocol.elements.structure import call, leaves, map_leaves, with_arrays
from feedline_protocol.hashing import Pass


class _ByKey(Grouper):
    """Groups rows by key. A measure is a key and its group's size. Incomplete groups come last, by key."""

    def __init__(self, drop_remainder: bool) -> None:
        self._drop_remainder = drop_remainder
        self._open: dict[Any, list[Any]] = {}

    def add(self, row: Any, measure: tuple[Any, int]) -> list[Group]:
        key, size = measure
        rows = self._open.setdefault(key, [])
        rows.append(row)
        return [self._close(key)] if len(rows) >= size else []

    def finish(self) -> list[Group]:
        keys = sorted(self._open, key=lambda key: (type(key).__name__, key))
        return [] if self._drop_remainder else list(map(self._close, keys))

    def save(self) -> tuple[list[Any], list[Any]]:
        return list(chain(*self._open.values())), [[key, len(rows)] for key, rows in self._open.items()]

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        remaining = iter(rows)
        self._open = {key: list(islice(remaining, count)) for key, count in notes}

    def _close(self, key: Any) -> Group:
        return self._open.pop(key), key if type(key) is int else 0


@operator
class GroupByKey(GroupingByValue):
    """Makes (key, window) pairs. The payload is three functions, for the key, the size and the window."""

    size: int | None

    calls_user = True

    def measure(self, value: Any) -> tuple[Any, int]:
        key = self._key(value)
        size = self.size or int(self.user[1](key))
        if size < 1:
            raise ValueError(f"window_size_func must return at least 1, but gave {size} for the key {key!r}")
        return int(key) if isinstance(key, np.integer) else key, size

    def _key(self, value: Any) -> Any:
        key = call(self.user[0], value)
        if isinstance(key, str | bytes):
            return str(key) if isinstance(key, str) else bytes(key)
        try:
            return np.int64(key if isinstance(key, np.bool_) else builtin_operator.index(key))
        except TypeError:
            raise TypeError(f"key_func must return a whole number or text, not {key!r:.80}") from None

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _ByKey(drop_remainder=False)

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return np.int64(number) if number else self._key(members[0]), self.user[2](members, None)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        samples, spec = inputs[0].samples(), inputs[0].spec
        keys = try_each(self._key, samples)[0] or [np.int64(0)]
        examples = [(key, self.user[2](samples[: n + 1], spec)) for n, key in enumerate(keys[:3])]
        return InferredSpec((spec_of(keys[0]), DatasetSpec(spec)), examples)


@operator
class Bucket(GroupingByValue):
    """Batches elements of similar length. The payload is the length function, padded shapes and padding values."""

    boundaries: tuple[int, ...]
    sizes: tuple[int, ...]
    to_boundary: bool
    no_padding: bool
    drop_remainder: bool

    calls_user = True
    keeps_members = False

    def measure(self, value: Any) -> tuple[int, int]:
        length = int(call(self.user[0], value))
        bucket = bisect_right(self.boundaries, length)
        if self.to_boundary and bucket == len(self.boundaries):
            raise ValueError(
                f"its length is {length}, and pad_to_bucket_boundary needs a boundary above that"
            )
        return bucket, self.sizes[bucket]

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _ByKey(self.drop_remainder)

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        if self.no_padding:
            return stack(list(map(with_arrays, members)), allocate)
        length = self.boundaries[number] - 1 if self.to_boundary else None
        return pad(members, allocate, self.user[1], self.user[2], length)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        size = self.sizes[0] if self.drop_remainder and len(set(self.sizes)) == 1 else None
        batches = trial_batches(self, inputs[0], [size or 2, size or 1])
        if self.no_padding:
            return InferredSpec(batched_spec(inputs[0].sequence_spec(), size), batches)
        spec = padded_spec(inputs[0], size, self.user[1], self.user[2], keep_known=not self.to_boundary)
        return InferredSpec(spec, batches)


@operator
class BatchByTokens(GroupingByValue):
    """The payload is the length function and the collate function, either of which may be None.

    Padding values follow only if there are any, since the payload is part of fingerprints and checkpoints.
    """

    most: int

    calls_user = True
    counts_tokens = True

    @property
    def padding_values(self) -> Any:
        return self.user[2] if len(self.user) > 2 else None

    def measure(self, value: Any) -> int:
        length = int(call(self.user[0], value)) if self.user[0] else _longest(value)
        if length > self.most:
            raise ValueError(
                f"it has {length} tokens, more than max_tokens={self.most}. Cut it or filter it out first."
            )
        return max(1, length)

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _ByTokens(self.most)

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return self.user[1](members) if self.user[1] else pad(members, allocate, None, self.padding_values)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        groups = InferredSpec(None, trial_groups(inputs[0], [1, 2, 3]))
        made = groups.through(lambda group: self.combine(group, 0, np.empty), self.label)
        if self.user[1]:
            return made
        return InferredSpec(padded_spec(inputs[0], None, None, self.padding_values), made.examples)


@operator
class BatchLikeLengths(BatchByTokens):
    lookahead: int

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _LikeLengths(self.most, self.lookahead)


def _longest(value: Any) -> int:
    lengths = [len(array) for array in leaves(map_leaves(as_array, with_arrays(value))) if array.ndim]
    if not lengths:
        raise ValueError("it holds no sequence. Tokenise it first, or give length_fn.")
    return max(lengths)


class _ByTokens(InOrder):
    saved = ("_longest",)

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._longest = most, 0

    def add(self, row: Any, measure: int) -> list[Group]:
        full = (len(self.rows) + 1) * max(self._longest, measure) > self._most
        groups = self.finish() if full else []
        self.rows.append(row)
        self._longest = max(self._longest, measure)
        return groups

    def finish(self) -> list[Group]:
        rows, self.rows, self._longest = self.rows, [], 0
        return [(rows, 0)] if rows else []


class _LikeLengths(Grouper):
    """Sorts each `lookahead` rows, up and down in turn, so that the batches of one step are alike on all ranks."""

    saved = ("_falling", "_lengths", "_due")

    def __init__(self, most: int, lookahead: int) -> None:
        super().__init__()
        self._most, self._lookahead = most, lookahead
        self._falling, self._due = 0, lookahead
        self._lengths: list[int] = []

    def add(self, row: Any, measure: int) -> list[Group]:
        self.rows.append(row)
        self._lengths.append(measure)
        self._due -= 1
        return [] if self._due else self._full_batches()

    def _full_batches(self) -> list[Group]:
        """The last batch may have room left, so its rows wait. They are the first of the next order."""
        batcher, rows, lengths = _ByTokens(self._most), self.rows, self._lengths
        order = sorted(range(len(rows)), key=lengths.__getitem__, reverse=bool(self._falling))
        groups = [group for number in order for group in batcher.add(number, lengths[number])]
        self.rows, self._lengths = [rows[n] for n in batcher.rows], [lengths[n] for n in batcher.rows]
        self._falling, self._due = 1 - self._falling, self._lookahead
        return [([rows[n] for n in numbers], 0) for numbers, _ in groups]

    def finish(self) -> list[Group]:
        groups = self._full_batches()
        rows, self.rows, self._lengths = self.rows, [], []
        return [*groups, (rows, 0)] if rows else groups


@operator
class BatchInTurn(GroupingByValue):
    """Makes batches of each of `sizes` in turn, for `rebatch`."""

    sizes: tuple[int, ...]
    drop_remainder: bool

    keeps_members = False

    def measure(self, value: Any) -> int:
        return 0

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _InTurn(self)

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return stack(members, allocate)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        batches = trial_batches(self, inputs[0], self.sizes[:2])
        return InferredSpec(batched_spec(row_spec(inputs[0]), None), batches)


class _InTurn(_ByKey):
    def __init__(self, node: BatchInTurn) -> None:
        super().__init__(node.drop_remainder)
        self._sizes, self._turn = node.sizes, 0

    def offer(self, row: Any, measure: Any) -> list[Group]:
        """A failure takes a row like any element, and fails its batch."""
        groups = self.add(row, (0, self._sizes[self._turn % len(self._sizes)]))
        self._turn += len(groups)
        return groups

    def save(self) -> tuple[list[Any], list[Any]]:
        rows, notes = super().save()
        return rows, [self._turn, notes]

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        self._turn = notes[0]
        super().restore(rows, notes[1])
