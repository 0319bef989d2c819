"""Packing documents into sequences of one length."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.batching import trial_groups
from feedline_engine.order.groupers import Group, Grouper, InOrder, Skip
from feedline_engine.plan import operator
from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.elements.collate import Allocate, as_array, like_inputs
from feedline_protocol.elements.padding import (
    IGNORED,
    check_filler,
    label_dtype,
    labels_equal_tokens,
    shared_dtype,
)
from feedline_protocol.elements.structure import outline, with_arrays
from feedline_protocol.failure import is_dropped
from feedline_protocol.hashing import Pass

Overflow: TypeAlias = Literal["split", "truncate", "drop", "error"]
OVERFLOWS = get_args(Overflow)
_TOKEN_FIELDS = ("tokens", "input_ids", "labels")
_ADDED_FIELDS = ("segment_ids", "positions")


@operator
class Pack(GroupingByValue):
    """The payload is (eos, pad). A group's number is how much of its first document earlier groups have used."""

    length: int
    overflow: str

    keeps_members = False
    counts_tokens = True

    def measure(self, value: Any) -> int:
        shapes = _shapes(value)
        if taken := [name for name in _ADDED_FIELDS if name in shapes]:
            raise ValueError(f"pack makes the field {taken[0]!r} itself. Remove or rename yours.")
        for what, setting in zip(("eos", "pad"), self.user, strict=True):
            if isinstance(setting, Mapping) and not setting.keys() <= shapes.keys():
                raise ValueError(
                    f"{what} names the fields {list(setting)}, but the document has {list(shapes)}"
                )
        size = int(next(iter(shapes.values()))[0]) + (self.user[0] is not None)
        if size > self.length and self.overflow == "error":
            raise ValueError(
                f"it has {size} tokens, more than the length of {self.length}. Use overflow='split'."
            )
        return size

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _Packer(self)

    def losses(self, measures: list[Any]) -> dict[str, int]:
        if self.overflow not in ("truncate", "drop"):
            return {}
        long = [measure for measure in measures if measure and measure > self.length]
        if self.overflow == "drop":
            return {"dropped_documents": len(long), "dropped_tokens": sum(long)}
        return {"cut_documents": len(long), "cut_tokens": sum(long) - len(long) * self.length}

    def without_dropped(self, members: list[Any], number: int) -> tuple[list[Any], int]:
        # A last document that goes on in the next sequence would grow into the gap, and so repeat tokens.
        may_continue = self.overflow == "split" and type(self) is Pack
        kept, _ = super().without_dropped(members[:-1] if may_continue else members, number)
        return kept, 0 if is_dropped(members[0]) else number

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        documents = list(map(_fields, members))
        names = list(documents[0])
        if any(document.keys() != documents[0].keys() for document in documents):
            raise ValueError("the documents of one sequence have different fields")
        token_names = [name for name in names if name in _TOKEN_FIELDS] or names[:1]
        packed = {}
        for name in names:
            fields = [document[name] for document in documents]
            eos, pad = (_setting(setting, name, name in token_names) for setting in self.user)
            if name == "labels" and (inputs := inputs_of(names)):
                tokens = [as_array(document[inputs]) for document in documents]
                result, sizes = self._pack_labels(fields, tokens, inputs, number)
            else:
                result, sizes = self._pack_field(fields, name, eos, pad, number)
            packed[name] = like_inputs(result, fields)
        segments, positions = np.zeros(self.length, np.int32), np.zeros(self.length, np.int32)
        used = sum(sizes)
        segments[:used] = np.repeat(np.arange(1, len(sizes) + 1), sizes)
        positions[:used] = np.arange(used) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return packed | dict(zip(_ADDED_FIELDS, (segments, positions), strict=True))

    def _pack_labels(
        self, fields: list[Any], tokens: list[NDArray[Any]], inputs: str, start: int
    ) -> tuple[NDArray[Any], list[int]]:
        """Pack labels so that the loss covers only what it would cover in each document alone."""
        arrays = list(map(as_array, fields))
        eos, pad = _setting(self.user[0], "labels", True), _setting(self.user[1], "labels", False)
        if (dtype := label_dtype(shared_dtype(arrays))) is None:
            return self._pack_field(fields, "labels", eos, pad, start)
        # A long document is in many sequences, so each looks only at its own part.
        parts = [slice(max(start - 1, 0), start + self.length), *[slice(self.length)] * (len(arrays) - 1)]
        labels = [array[part] for array, part in zip(arrays, parts, strict=True)]
        tokens = [array[part] for array, part in zip(tokens, parts, strict=True)]
        shifted = labels_equal_tokens(labels, tokens)
        if eos is None and shifted:
            eos = _setting(self.user[0], inputs, True)
        result, sizes = self._pack_field(fields, "labels", eos, IGNORED if pad is None else pad, start, dtype)
        ignored = check_filler(IGNORED, result.dtype, fields[0], "the ignored label")
        used = 0
        for array, size in zip(arrays, sizes, strict=True):
            if size > len(array) - start and len(array):  # The segment ends with `eos`.
                end = slice(used + size - 1, used + size)
                result[end][array[-1:] == ignored] = ignored
            if shifted:  # Otherwise the model would predict this token from the document before.
                result[used] = ignored
            used, start = used + size, 0
        return result, sizes

    def _pack_field(
        self, fields: list[Any], name: Any, eos: Any, pad: Any, start: int, dtype: np.dtype[Any] | None = None
    ) -> tuple[NDArray[Any], list[int]]:
        arrays = list(map(as_array, fields))
        dtype = shared_dtype(arrays) if dtype is None else dtype
        if eos is not None and dtype == np.float64 and not any(array.size for array in arrays):
            dtype = as_array(eos).dtype  # numpy takes an empty document for floats.
        eos, pad = (
            None if filler is None else check_filler(filler, dtype, fields[0], f"the {what} of {name!r}")
            for what, filler in (("eos", eos), ("pad", pad))
        )
        result: NDArray[Any] = np.empty((self.length, *arrays[0].shape[1:]), dtype)
        sizes, used = [], 0
        for array in arrays:
            part = array[start : start + self.length - used]
            size = len(part)
            result[used : used + size] = part
            if self.user[0] is not None and used + size < self.length:
                if eos is not None:
                    result[used + size] = eos
                else:  # A field with no `eos`, such as a mask, repeats its last value.
                    result[used + size] = array[-1] if len(array) else 0
                size += 1
            sizes.append(size)
            used, start = used + size, 0
        result[used:] = pad or 0
        return result, sizes

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        def pack_alone(group: list[Any]) -> Any:
            _shapes(group[0])
            return self.combine(group, 0, np.empty)

        return InferredSpec(None, trial_groups(inputs[0], [1, 1])).through(pack_alone, self.label)


@operator
class PackBestFit(Pack):
    """Packs whole documents, which it chooses among the next `lookahead`."""

    lookahead: int

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _BestFitPacker(self)


def inputs_of(names: Collection[Any]) -> str | None:
    """Return the name of the field of tokens that `labels` belong to."""
    return next((name for name in ("input_ids", "tokens") if name in names), None)


def _setting(setting: Any, name: Any, takes_single: bool) -> Any:
    """Return a field's `eos` or `pad`. One that is a single value, and no dict, applies only with `takes_single`."""
    if isinstance(setting, Mapping):
        return setting.get(name)
    return setting if takes_single else None


def _shapes(value: Any) -> dict[Any, tuple[int, ...]]:
    shapes = {name: as_array(field).shape for name, field in _fields(value).items()}
    if not shapes or not all(shapes.values()) or len({shape[0] for shape in shapes.values()}) > 1:
        raise ValueError(
            f"the fields must be sequences of one length, but have the shapes {shapes!r:.200}. Drop the others first."
        )
    return shapes


def _fields(value: Any) -> Mapping[Any, Any]:
    value = with_arrays(value)
    if isinstance(value, tuple | list | str | bytes):
        raise TypeError(f"pack takes a sequence of tokens or a dict of sequences, not {outline(value)}")
    return value if isinstance(value, Mapping) else {"tokens": value}


class _Packer(InOrder):
    saved = ("_start", "_used")

    def __init__(self, node: Pack) -> None:
        super().__init__()
        self._length, self._overflow = node.length, node.overflow
        self._start = self._used = 0

    def add(self, row: Any, measure: int) -> list[Group]:
        groups = []
        if self._overflow != "split":
            if measure > self._length and self._overflow == "drop":
                return []
            measure = min(measure, self._length)
            if self._used + measure > self._length:
                groups += self.finish()
        placed = 0
        while placed < measure:
            if not self.rows:
                self._start = placed
            size = min(measure - placed, self._length - self._used)
            self.rows.append(row)
            self._used, placed = self._used + size, placed + size
            if self._used == self._length:
                groups += self.finish()
        return groups

    def drop(self, places: list[int]) -> None:
        if len(places) == len(self.rows):
            self.finish()

    def finish(self) -> list[Group]:
        rows, self.rows, self._used = self.rows, [], 0
        return [(rows, self._start)] if rows else []


class _BestFitPacker(Grouper):
    """Starts each sequence with the oldest document, so that none waits long, and adds the longest that fit."""

    def __init__(self, node: PackBestFit) -> None:
        super().__init__()
        self._length, self._overflow, self._lookahead = node.length, node.overflow, node.lookahead
        #: Each waiting row and its length, by the number of its arrival.
        self._waiting: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        #: Sorted pairs of a length and an arrival, which is negated so that the oldest of a length is last.
        self._by_length: list[tuple[int, int]] = []
        self._arrivals = 0

    def add(self, row: Any, measure: int) -> list[Group]:
        if measure > self._length and self._overflow == "split":
            pieces, rest = divmod(measure, self._length)
            groups: list[Group] = [([row], piece * self._length) for piece in range(pieces)]
            return [*groups, (self._filled(row, rest), measure - rest)] if rest else groups
        if not measure or (measure > self._length and self._overflow == "drop"):
            return []
        self._hold(row, min(measure, self._length))
        return [self._next_sequence()] if len(self._waiting) >= self._lookahead else []

    def finish(self) -> list[Group]:
        groups = []
        # With no more to come, the longest go first, and leave the short ones to fill gaps.
        while self._waiting:
            groups.append((self._filled(*self._take(-self._by_length[-1][1])), 0))
        return groups

    def _hold(self, row: Any, length: int) -> None:
        self._waiting[self._arrivals] = row, length
        insort(self._by_length, (length, -self._arrivals))
        self._arrivals += 1

    def _take(self, arrival: int) -> tuple[Any, int]:
        row, length = self._waiting.pop(arrival)
        del self._by_length[bisect_left(self._by_length, (length, -arrival))]
        return row, length

    def _next_sequence(self) -> Group:
        return self._filled(*self._take(next(iter(self._waiting)))), 0

    def _filled(self, first: Any, used: int) -> list[Any]:
        rows = [first]
        while fitting := bisect_left(self._by_length, (self._length - used, 1)):
            row, length = self._take(-self._by_length[fitting - 1][1])
            rows.append(row)
            used += length
        return rows

    def drop(self, places: list[int]) -> None:
        for place in places:
            self._take(place)

    def save(self) -> tuple[list[Any], list[Any]]:
        return [row for row, _ in self._waiting.values()], [length for _, length in self._waiting.values()]

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        for row, length in zip(rows, notes, strict=True):
            self._hold(row, int(length))
