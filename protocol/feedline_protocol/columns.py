"""Many elements held leaf by leaf, so that no Python object is made for a row until one is needed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeAlias

from feedline_protocol.structure import is_nested, map_leaves, parts_of, rebuild


@dataclass(frozen=True, slots=True)
class Columns:
    """`length` elements, as a structure of arrays whose first axis counts them.

    `arrays` must be what `batch` would make of the rows.
    """

    length: int
    arrays: Any

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(_rows(self.arrays, self.length))

    def between(self, start: int, stop: int) -> Any:
        return map_leaves(lambda array: array[start:stop], self.arrays)


Values: TypeAlias = list[Any] | Columns


def join_rows(like: Any, parts: list[Iterable[Any]], count: int) -> Iterable[Any]:
    """Yield containers of the kind of `like`, each with the next value of every part."""
    rows: Iterable[Any] = zip(*parts, strict=False) if parts else repeat((), count)
    if type(like) is tuple:
        return rows
    if isinstance(like, Mapping):
        return map(dict, map(zip, repeat(tuple(like)), rows))
    return map(rebuild, repeat(like), rows)


def _rows(arrays: Any, count: int) -> Iterable[Any]:
    if is_nested(arrays):
        return join_rows(arrays, [_rows(part, count) for part in parts_of(arrays)], count)
    return arrays  # type: ignore[no-any-return]
