"""Stacking a batch whose elements arrive a few at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import tensors
from feedline_protocol.collate import LARGE, Allocate, common_dtype, stack, stack_leaves
from feedline_protocol.structure import array_bytes, fill, map_fields, zip_fields, zip_leaves

_BLANK = np.empty(0)


class Stacker:
    """Gives the result of `stack`, but moves large leaves into the batch while they are in the cache."""

    def __init__(self, size: int, allocate: Allocate) -> None:
        self._size, self._allocate = size, allocate
        self._like: Any = None  # the structure of the first element
        self._columns: list[_Column] = []  # one for each leaf, if any is large and all elements are alike
        self._whole: list[Any] = []  # the elements, otherwise

    def add(self, more: Iterable[Any]) -> None:
        elements = list(more)
        if not self._columns and not self._whole:
            firsts: list[Any] = []
            map_fields(firsts.append, elements[0])
            if any(array_bytes(leaf) >= LARGE for leaf in firsts):
                self._like = map_fields(lambda _: _BLANK, elements[0])
                self._columns = [_Column(leaf, self._size, self._allocate) for leaf in firsts]
        if not self._columns:
            self._whole += elements
            return
        by_leaf: list[list[Any]] = []
        try:
            zip_fields(lambda values, _: by_leaf.append(values[1:]), [self._like, *elements])
        except ValueError:  # `stack` will say which sample differs
            rows = zip(*(column.values() for column in self._columns), strict=True)
            self._whole, self._columns = [*(fill(self._like, row) for row in rows), *elements], []
        else:
            for column, values in zip(self._columns, by_leaf, strict=True):
                column.add(values)

    def result(self) -> Any:
        if not self._columns:
            return stack(self._whole, self._allocate)
        columns = iter(self._columns)
        return zip_leaves(lambda _, path: next(columns).result(self._allocate, path), [self._like])


class _Column:
    """One leaf of every element. Large arrays go into the batch for as long as they are like the first."""

    def __init__(self, first: Any, size: int, allocate: Allocate) -> None:
        self._batch: NDArray[Any] | None = None
        self._placed = 0
        self._rest: list[Any] = []
        self._tensor_dtype: str | None
        array, self._tensor_dtype = tensors.to_array(first) if tensors.is_any_tensor(first) else (first, None)
        if type(array) is np.ndarray and array.nbytes >= LARGE and array.dtype.kind in "biufc":
            self._batch = allocate((size, *array.shape), common_dtype([array]))
            self._form = array.shape, first.dtype

    def add(self, values: list[Any]) -> None:
        if self._batch is None or self._rest or not self._are_like_first(values):
            self._rest += values
            return
        arrays = [tensors.to_array(value)[0] for value in values] if self._tensor_dtype else values
        rows = self._batch[self._placed : self._placed + len(arrays)]
        # One call for all: each copy pushes the interpreter out of the cache.
        np.concatenate(arrays, out=rows.reshape(-1, *rows.shape[2:]))
        self._placed += len(arrays)

    def values(self) -> list[Any]:
        placed = () if self._batch is None else self._batch[: self._placed]
        return [*map(self._like_first, placed), *self._rest]

    def result(self, allocate: Allocate, path: str) -> Any:
        if self._batch is not None and not self._rest:
            return self._like_first(self._batch)
        return stack_leaves(allocate, self.values(), path)

    def _are_like_first(self, values: list[Any]) -> bool:
        same_kind = all(map(tensors.is_any_tensor, values)) if self._tensor_dtype else _are_arrays(values)
        return same_kind and {(value.shape, value.dtype) for value in values} == {self._form}

    def _like_first(self, array: NDArray[Any]) -> Any:
        return tensors.from_array(array, self._tensor_dtype) if self._tensor_dtype else array


def _are_arrays(values: list[Any]) -> bool:
    return set(map(type, values)) == {np.ndarray}
