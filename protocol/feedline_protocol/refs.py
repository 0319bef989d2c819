"""References, which say how to make a run of elements, and can be reordered without making any element.

References from one stream always have the same tree of classes and nodes, so they can be joined.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.hashing import Hashes, Indices, Pass
from feedline_protocol.indices import places, runs

Chosen: TypeAlias = Indices | slice  # A slice must have no step.

KINDS: dict[str, type[Refs]] = {}


class Refs:
    """The base of all references. Each is a sequence that can be sliced, indexed by an array, and joined."""

    __slots__ = ()
    #: These fields stay in the coordinator, and are not sent to workers.
    local: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, chosen: Chosen) -> Self:
        raise NotImplementedError

    @classmethod
    def _join(cls, parts: Sequence[Self]) -> Self:
        raise NotImplementedError

    def wire_fields(self) -> tuple[Any, ...]:
        """Return the values that are sent to a worker, from which `from_wire` makes these references again."""
        return _wire_getter(type(self).__name__)(self)

    @classmethod
    def from_wire(cls, *values: Any) -> Self:
        return cls(*values)


@cache
def _wire_getter(name: str) -> Callable[[Refs], tuple[Any, ...]]:
    kind: Any = KINDS[name]
    return attrgetter(*(field.name for field in fields(kind) if field.name not in kind.local))


def join(parts: Sequence[Refs]) -> Refs:
    return parts[0] if len(parts) == 1 else type(parts[0])._join(parts)


def as_indices(positions: range | Indices) -> Indices:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, dtype=np.int64)
    return positions


def _joined_bounds(bounds: list[Indices]) -> Indices:
    joined, end = [bounds[0]], bounds[0][-1]
    for edges in bounds[1:]:
        joined.append(edges[1:] + end)
        end += edges[-1]
    return np.concatenate(joined)


def _take(array: Any, chosen: Chosen) -> Any:
    return None if array is None else array[chosen]


def _concatenate(arrays: list[Any]) -> Any:
    return None if arrays[0] is None else np.concatenate(arrays)


@dataclass(slots=True)
class Positions(Refs):
    """Elements of an indexed node, by position. A worker resolves them with the node's `locate`."""

    node: int
    positions: range | Indices
    pass_: Pass

    def wire_fields(self) -> tuple[Any, ...]:
        return self.node, self.positions, *self.pass_

    @classmethod
    def from_wire(cls, *values: Any) -> Self:
        node, positions, *salts = values
        return cls(node, positions, Pass(*salts))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Chosen) -> Positions:
        if isinstance(self.positions, range) and not isinstance(chosen, slice):
            return Positions(self.node, chosen + self.positions.start, self.pass_.take(chosen))
        return Positions(self.node, self.positions[chosen], self.pass_.take(chosen))  # type: ignore[arg-type]

    @classmethod
    def _join(cls, parts: Sequence[Positions]) -> Positions:
        positions = np.concatenate([as_indices(part.positions) for part in parts])
        salts: list[Any] = []
        for values in zip(*(part.pass_ for part in parts), strict=True):
            if all(isinstance(value, int) for value in values) and len(set(values)) == 1:
                salts.append(values[0])
            else:
                filled = [np.full(len(p), value, np.uint64) for p, value in zip(parts, values, strict=True)]
                salts.append(np.concatenate(filled))
        return cls(parts[0].node, positions, Pass(*salts))


@dataclass(slots=True)
class Records(Refs):
    """Records of a source. Only `locate` makes these, so they are never joined or sent."""

    node: int
    indices: Indices
    pass_: Pass

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: Chosen) -> Records:
        return Records(self.node, self.indices[chosen], self.pass_.take(chosen))


@dataclass(slots=True)
class Stored(Refs):
    """Rows that an earlier stage left in the heap. Each entry is one row or, with `bounds`, a run of them."""

    addresses: Indices  # This is the address of each entry's segment.
    rows: Indices  # This is each entry's first row in that segment.
    bounds: Indices | None = None
    holds: NDArray[np.object_] | None = None  # These objects keep the segments allocated.
    measures: NDArray[Any] | None = None  # There is one for each row, such as its size or length.

    local = ("holds", "measures")

    def __len__(self) -> int:
        return len(self.rows) if self.bounds is None else int(self.bounds[-1])

    def __getitem__(self, chosen: Chosen) -> Stored:
        entries, bounds = chosen, None
        into: Any = 0
        if self.bounds is not None and isinstance(chosen, slice):
            start, stop, _ = chosen.indices(len(self))
            edges = np.minimum(np.maximum(self.bounds, start), stop)
            (entries,) = (edges[1:] > edges[:-1]).nonzero()
            starts = edges[entries]
            into, bounds = starts - self.bounds[entries], np.concatenate((starts, [stop])) - start
        elif self.bounds is not None and not isinstance(chosen, slice):
            entries = self.bounds.searchsorted(chosen, "right") - 1
            into = chosen - self.bounds[entries]
        # A view of `holds` would keep every segment of its base array allocated.
        holds = None if self.holds is None else self.holds[entries].copy()
        return Stored(
            self.addresses[entries], self.rows[entries] + into, bounds, holds, _take(self.measures, chosen)
        )

    def row_by_row(self) -> Stored:
        return self if self.bounds is None else self[np.arange(len(self))]

    @classmethod
    def _join(cls, parts: Sequence[Stored]) -> Stored:
        edges = [part.bounds for part in parts if part.bounds is not None]
        in_runs = len(edges) == len(parts)
        parts = parts if in_runs else [part.row_by_row() for part in parts]
        return cls(
            np.concatenate([part.addresses for part in parts]),
            np.concatenate([part.rows for part in parts]),
            _joined_bounds(edges) if in_runs else None,
            _concatenate([part.holds for part in parts]),
            _concatenate([part.measures for part in parts]),
        )


@dataclass(slots=True)
class Applied(Refs):
    """An operator applied to each element of `input`. `numbers` gives each an argument, if the operator needs one."""

    node: int
    input: Refs
    numbers: Indices | None = None

    def __len__(self) -> int:
        return len(self.input)

    def __getitem__(self, chosen: Chosen) -> Applied:
        return Applied(self.node, self.input[chosen], _take(self.numbers, chosen))

    @classmethod
    def _join(cls, parts: Sequence[Applied]) -> Applied:
        return cls(parts[0].node, join([p.input for p in parts]), _concatenate([p.numbers for p in parts]))


@dataclass(slots=True)
class Grouped(Refs):
    """Groups of elements. Group i is made of `members[bounds[i]:bounds[i + 1]]`, and of `numbers[i]` if given."""

    node: int
    members: Refs
    bounds: Indices
    numbers: Indices | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, chosen: Chosen) -> Grouped:
        if isinstance(chosen, slice):
            start, stop, _ = chosen.indices(len(self))
            edges = self.bounds[start : stop + 1]
            members, bounds = self.members[int(edges[0]) : int(edges[-1])], edges - edges[0]
        else:
            starts = self.bounds[chosen]
            indices, bounds = runs(starts, self.bounds[chosen + 1] - starts)
            members = self.members[indices]
        return Grouped(self.node, members, bounds, _take(self.numbers, chosen))

    @classmethod
    def _join(cls, parts: Sequence[Grouped]) -> Grouped:
        bounds = _joined_bounds([part.bounds for part in parts])
        members = join([part.members for part in parts])
        return cls(parts[0].node, members, bounds, _concatenate([part.numbers for part in parts]))


@dataclass(slots=True)
class Zipped(Refs):
    """Element i holds element i of each part, in the structure that the node gives."""

    node: int
    parts: tuple[Refs, ...]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, chosen: Chosen) -> Zipped:
        return Zipped(self.node, tuple(part[chosen] for part in self.parts))

    @classmethod
    def _join(cls, parts: Sequence[Zipped]) -> Zipped:
        return cls(parts[0].node, tuple(map(join, zip(*(part.parts for part in parts), strict=True))))


@dataclass(slots=True)
class Merged(Refs):
    """Element i is `parts[which[i]][within[i]]`. Each part is used whole and in order."""

    which: Indices
    within: Indices
    parts: dict[int, Refs]
    node: int = -1  # This is the mixing operator, if its choices are to be counted.

    @classmethod
    def of(cls, which: Indices, part: Callable[[int, Indices], Refs], node: int = -1) -> Merged:
        """Merge branches. `part(branch, chosen)` returns the references for the elements from one branch."""
        within, parts = np.empty(len(which), np.int64), {}
        for branch, chosen in places(which):
            within[chosen] = np.arange(len(chosen))
            parts[branch] = part(branch, chosen)
        return cls(which, within, parts, node)

    def __len__(self) -> int:
        return len(self.which)

    def __getitem__(self, chosen: Chosen) -> Merged:
        within = self.within[chosen]
        return Merged.of(self.which[chosen], lambda branch, rows: self.parts[branch][within[rows]], self.node)

    @classmethod
    def _join(cls, parts: Sequence[Merged]) -> Merged:
        which = np.concatenate([part.which for part in parts])
        return cls.of(
            which,
            lambda branch, _: join([p.parts[branch] for p in parts if branch in p.parts]),
            parts[0].node,
        )


@dataclass(slots=True)
class Relabelled(Refs):
    """Elements with new keys. With `records`, they also count as those records of the node `source`."""

    input: Refs
    keys: Hashes
    source: int = -1
    records: Indices | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, chosen: Chosen) -> Relabelled:
        return Relabelled(self.input[chosen], self.keys[chosen], self.source, _take(self.records, chosen))

    @classmethod
    def _join(cls, parts: Sequence[Relabelled]) -> Relabelled:
        keys, records = _concatenate([p.keys for p in parts]), _concatenate([p.records for p in parts])
        return cls(join([part.input for part in parts]), keys, parts[0].source, records)


def leaves(refs: Refs) -> Iterator[Refs]:
    """Yield the parts of `refs` that are made of no others."""
    match refs:
        case Applied() | Relabelled():
            yield from leaves(refs.input)
        case Grouped():
            yield from leaves(refs.members)
        case Zipped():
            for part in refs.parts:
                yield from leaves(part)
        case Merged():
            for part in refs.parts.values():
                yield from leaves(part)
        case _:
            yield refs


def with_leaves(refs: Refs, change: Callable[[Refs], Refs]) -> Refs:
    """Return `refs` with each of its `leaves` replaced by what `change` returns for it."""
    match refs:
        case Applied():
            return Applied(refs.node, with_leaves(refs.input, change), refs.numbers)
        case Grouped():
            return Grouped(refs.node, with_leaves(refs.members, change), refs.bounds, refs.numbers)
        case Zipped():
            return Zipped(refs.node, tuple(with_leaves(part, change) for part in refs.parts))
        case Merged():
            return replace(refs, parts={n: with_leaves(part, change) for n, part in refs.parts.items()})
        case Relabelled():
            return replace(refs, input=with_leaves(refs.input, change))
    return change(refs)
