"""From Arrow's arrays to a table's columns. A row's value never depends on the rows beside it."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.sources.tables.rows import as_value, cells, table_of
from feedline_protocol.collate import objects
from feedline_protocol.columns import Columns, Values
from feedline_protocol.strings import Strings

_SHORT_TEXT = 256  # bytes a row


def values_of(batch: Any, names: tuple[str, ...]) -> Values:
    """The batch's rows, with None for a column that it lacks. A row that cannot be converted fails alone."""
    count, held = batch.num_rows, set(batch.schema.names)
    try:
        return table_of(
            {name: _outer_column(batch[name] if name in held else pa.nulls(count)) for name in names}, count
        )
    except (ValueError, OverflowError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        if count == 1:
            return [ValueError(f"the row holds text that is not UTF-8, or another bad value: {error}")]
        return [*values_of(batch[: count // 2], names), *values_of(batch[count // 2 :], names)]


def _outer_column(array: Any) -> Any:
    """Like `column_of`, but numbers and text stay in the buffers, which nothing else may use."""
    kind = array.type
    if array.null_count or not len(array):
        return column_of(array)
    if (types.is_integer(kind) or types.is_floating(kind)) and (data := array.buffers()[1]).is_mutable:
        dtype = array.to_numpy().dtype  # that view cannot be written to
        return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    return _strings(array) if _is_text(kind) else column_of(array)


def _strings(array: Any) -> Any:
    _, offsets, held = array.buffers()
    width = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
    edges = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :].astype(np.int64)
    data, bounds = np.frombuffer(held or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]
    if array.type in (pa.binary(), pa.large_binary()):
        return Strings.over("bytes", data, bounds)
    if data.max(initial=0) > 127:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # this gives Python's own error
            return column_of(array)
    if len(data) > _SHORT_TEXT * len(array) or not data.min(initial=1):
        return Strings.over("str", data, bounds)
    # With a NUL after each, short rows are split in one go, which spares the trainer.
    bounds += np.arange(len(bounds))
    terminated, is_text = np.zeros(bounds[-1], np.uint8), np.ones(bounds[-1], bool)
    is_text[bounds[1:] - 1] = False
    terminated[is_text] = data
    return Strings.over("terminated", terminated, bounds)


def column_of(array: Any) -> Any:
    """What `batch` would make of the values, where that holds for any run of them; else a list of them."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count and len(array):
        return array.to_numpy_ndarray().copy()
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return column_of(array.storage)
    if types.is_dictionary(kind):
        return column_of(array.dictionary_decode())
    if _is_text(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if array.null_count == len(array):
        return np.full(len(array), None)
    if array.null_count:
        return _with_nulls(array)
    if _is_dense(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if types.is_struct(kind):
        table = table_of(
            dict(zip((f.name for f in kind), map(column_of, array.flatten()), strict=True)), len(array)
        )
        return table.arrays if isinstance(table, Columns) else table
    if types.is_map(kind):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return [dict(pair.values() for pair in row) for row in _lists(pairs)]
    if _is_list(kind):
        return _lists(array)
    return objects(array.to_pylist())


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _is_dense(kind: Any) -> bool:
    return bool(types.is_primitive(kind) and not types.is_time(kind) and not types.is_null(kind))


def _is_list(kind: Any) -> bool:
    tests = "list", "large_list", "fixed_size_list", "list_view", "large_list_view"
    return any(getattr(types, f"is_{test}")(kind) for test in tests)


def _with_nulls(array: Any) -> list[Any]:
    valid = array.drop_null()
    found = iter(cells(column_of(valid), len(valid)))
    return [next(found) if present else None for present in array.is_valid().to_pylist()]


def _lists(array: Any) -> Any:
    flat, lengths = array.flatten(), array.value_lengths().to_numpy()
    spans = pairwise([0, *np.cumsum(lengths).tolist()])
    inner, levels = flat.type, 1
    while _is_list(inner):
        inner, levels = inner.value_type, levels + 1
    if not _is_dense(inner):
        items = list(cells(column_of(flat), len(flat)))
        return [as_value(items[start:stop]) for start, stop in spans]
    empty = np.empty((0,) * levels, pa.array([], inner).to_numpy(zero_copy_only=False).dtype)
    column = column_of(flat)
    if type(column) is np.ndarray and column.dtype != object:
        if lengths.min() == lengths.max():
            return column.reshape(len(array), lengths[0], *column.shape[1:])
        return [column[start:stop] if stop > start else empty for start, stop in spans]
    items = list(column)
    return [_array_if_regular(items[start:stop]) if stop > start else empty for start, stop in spans]


def _array_if_regular(items: list[Any]) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return as_value(items) if len(shapes) > 1 or None in shapes else np.array(items)


def depth_of(kind: Any) -> int:
    depth, level = 0, [kind]
    while level := [each.field(n).type for each in level for n in range(each.num_fields)]:
        depth += 1
    return depth
