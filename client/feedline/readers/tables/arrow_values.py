"""Converts Arrow's arrays to the leaves of `Columns`, with no Python object for a row wherever that can be."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from feedline.readers.tables.rows import as_value
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.lazy import Lists, Nullable, Objects, batches_as_objects, rows_of
from feedline_protocol.elements.strings import Strings

_SHORT_TEXT = 256  # bytes a row
_LIST_TESTS = [
    getattr(types, f"is_{name}")
    for name in ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
]


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or (
        types.is_fixed_size_binary(kind) and not types.is_decimal(kind)
    )


def is_dense(kind: Any) -> bool:
    """Whether numpy has a dtype for a type."""
    unlike = types.is_time(kind) or types.is_null(kind) or types.is_interval(kind) or is_bytes(kind)
    return bool(types.is_primitive(kind) and not unlike)


def is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LIST_TESTS)


def stored_type(kind: Any) -> Any:
    """Return the type of the values behind a dictionary or an extension."""
    if types.is_dictionary(kind):
        return stored_type(kind.value_type)
    return stored_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


@cache
def numpy_dtype(kind: Any) -> np.dtype[Any]:
    empty: NDArray[Any] = pa.array([], kind).to_numpy(zero_copy_only=False)
    return empty.dtype


def taken(batch: Any, rows: Any) -> Any:
    """Return a copy of some of a batch's rows. pyarrow's `take` fails on views of text, which Polars writes."""

    def of(array: Any) -> Any:
        try:
            return array.take(rows)
        except pa.ArrowNotImplementedError:
            return pa.concat_arrays([array[:0], *(array.slice(row, 1) for row in rows.tolist())])

    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        return pa.record_batch(list(map(of, batch.columns)), schema=batch.schema)


def values_of(batch: Any, arrays_of: Callable[[Any], dict[str, Any]]) -> Values:
    """Convert the arrays that `arrays_of` takes from a batch. A row that cannot be converted fails alone.

    Numbers and text are not copied if their buffers can be written to, so nothing else may use those.
    """
    count = batch.num_rows
    try:
        return Columns(count, {name: column_of(array) for name, array in arrays_of(batch).items()})
    except (ValueError, OverflowError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        if count == 1:
            return [ValueError(f"the row holds text that is not UTF-8, or another bad value: {error}")]
        return [*values_of(batch[: count // 2], arrays_of), *values_of(batch[count // 2 :], arrays_of)]


def column_of(array: Any) -> Any:
    kind = array.type
    if types.is_dictionary(kind):
        return column_of(array.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return column_of(array.storage)
    if (values := _with_placeholders(array)) is None:
        return Objects(_objects(array))
    return Nullable(values, array.is_valid().to_numpy(zero_copy_only=False)) if array.null_count else values


def _with_placeholders(array: Any) -> Any:
    """Convert an array with anything in the rows that are null, or return None if its rows must be objects."""
    kind = array.type
    if types.is_integer(kind) or types.is_floating(kind):
        return _numbers(array)
    if is_dense(kind):
        whole = array.fill_null(False) if types.is_boolean(kind) and array.null_count else array
        return whole.to_numpy(zero_copy_only=False, writable=True)
    if is_text(kind) or is_bytes(kind):
        return _strings(array)
    if types.is_decimal(kind):
        return replace(
            _terminated(*_buffers(array.cast(pa.large_string()).fill_null("0"))), encoding="decimal"
        )
    if types.is_struct(kind):
        return dict(zip((field.name for field in kind), map(column_of, array.flatten()), strict=True))
    if isinstance(kind, pa.FixedShapeTensorType):
        return None if array.null_count else _tensors(array)
    return _lists(array) if is_list(kind) else None


def _numbers(array: Any) -> Any:
    dtype, data = numpy_dtype(array.type), array.buffers()[1]
    if not len(array):
        return np.empty(0, dtype)
    view = np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    return view if data.is_mutable else view.copy()


def _buffers(array: Any) -> tuple[Any, Any]:
    """Return the bytes of an array of text, and the bounds of its rows in them."""
    _, offsets, held = array.buffers()
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    width = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
    edges = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :].astype(np.int64)
    return np.frombuffer(held or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def _strings(array: Any) -> Strings:
    text = is_text(array.type)
    if array.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        array = array.cast(pa.large_string() if text else pa.large_binary())
    if array.null_count:
        array = array.fill_null("" if text else b"")
    data, bounds = _buffers(array)
    if not text:
        return Strings.over("bytes", data, bounds)
    if data.max(initial=0) > 127:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            array.to_pylist()  # This raises Python's clearer error.
            raise
    if len(data) > _SHORT_TEXT * len(array) or not data.min(initial=1):
        return Strings.over("str", data, bounds)
    return _terminated(data, bounds)


def _terminated(data: Any, bounds: Any) -> Strings:
    """With a NUL after each, short rows are split in one go, which saves the trainer time."""
    bounds = bounds + np.arange(len(bounds))
    terminated, is_content = np.zeros(bounds[-1], np.uint8), np.ones(bounds[-1], bool)
    is_content[bounds[1:] - 1] = False
    terminated[is_content] = data
    return Strings.over("terminated", terminated, bounds)


def _tensors(array: Any) -> Any:
    kind, flat = array.type, column_of(array.storage.flatten())
    if type(flat) is not np.ndarray:  # It has nulls.
        return column_of(array.storage)
    order = [axis + 1 for axis in kind.permutation or range(len(kind.shape))]
    return np.ascontiguousarray(flat.reshape(len(array), *kind.shape).transpose(0, *order))


def _lists(array: Any) -> Any:
    items, lengths = column_of(array.flatten()), array.value_lengths().fill_null(0).to_numpy()
    bounds = np.append(np.int64(0), lengths).cumsum()
    inner = items.values if type(items) is Nullable else items
    if batches_as_objects(items) or type(inner) is dict:
        return Lists("list", items, bounds)
    if (
        type(items) is not np.ndarray
        or not _holds_numbers(array.type)[0]
        or (items.ndim > 1 and not lengths.all())
    ):
        return None
    if len(array) and not array.null_count and lengths.min() == lengths.max():
        return items.reshape(len(array), lengths[0], *items.shape[1:])
    return Lists("array", items, bounds)


def _holds_numbers(kind: Any) -> tuple[bool, Any, int]:
    """Return whether a list's innermost items have a dtype, their type, and the levels of lists around them."""
    levels = 0
    while is_list(kind):
        kind, levels = kind.value_type, levels + 1
    return is_dense(kind), kind, levels


def _objects(array: Any) -> list[Any]:
    kind = array.type
    if array.null_count:
        valid = array.drop_null()
        found = iter(rows_of(column_of(valid), len(valid)))
        return [next(found) if present else None for present in array.is_valid().to_pylist()]
    if types.is_map(kind):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return [dict(pair.values() for pair in row) for row in rows_of(column_of(pairs), len(pairs))]
    if not is_list(kind):
        return list(array.to_pylist())
    flat = array.flatten()
    items = list(rows_of(column_of(flat), len(flat)))
    spans = pairwise([0, *np.cumsum(array.value_lengths().to_numpy()).tolist()])
    numbers, inner, levels = _holds_numbers(kind)
    if not numbers:
        return [as_value(items[start:stop]) for start, stop in spans]
    empty = np.empty((0,) * levels, numpy_dtype(inner))
    return [_array_if_regular(items[start:stop]) if stop > start else empty for start, stop in spans]


def _array_if_regular(items: list[Any]) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return as_value(items) if len(shapes) > 1 or None in shapes else np.array(items)
