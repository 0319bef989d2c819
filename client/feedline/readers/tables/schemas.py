"""Gives each column of a table's files one type, and settles what becomes of its nulls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.readers.tables.arrow_values import (
    is_bytes,
    is_dense,
    is_list,
    is_text,
    numpy_dtype,
    stored_type,
)
from feedline.readers.tables.rows import DEEPEST, require_columns, too_deep
from feedline_protocol.elements.nulls import HAS_NULLS, MAY_HAVE_NULLS, NullColumns
from feedline_protocol.errors import PipelineError

Path: TypeAlias = tuple[str, ...]  # a column's name, and those of the fields that lead into it


class FileSchema(NamedTuple):
    path: str
    schema: Any
    #: `HAS_NULLS` or `MAY_HAVE_NULLS`, for each leaf but those that are known to have none.
    nulls: dict[Path, str]
    has_rows: bool = True


def leaves_of(name: str, kind: Any) -> Iterator[tuple[Path, Any]]:
    """Yield the parts of a column that are not structs. A list is one part."""
    if types.is_struct(kind := stored_type(kind)):
        for field in kind:
            yield from (((name, *path), leaf) for path, leaf in leaves_of(field.name, field.type))
    else:
        yield (name,), kind


def depth_of(kind: Any) -> int:
    depth, level = 0, [kind]
    while level := [each.field(n).type for each in level for n in range(each.num_fields)]:
        depth += 1
    return depth


class TableSchema:
    """The columns that a reader gives. `fill` is its `fill_nulls`, and `fixed` has the columns of partition folders."""

    def __init__(
        self,
        files: Sequence[FileSchema],
        columns: tuple[str, ...] | None,
        fill: Any,
        fixed: Sequence[Any] = (),
    ) -> None:
        self._kinds: dict[str, dict[Any, str]] = {}  # each column's types, with a file that has each
        self._files = files = _distinct(files)
        for file in files:
            for field in file.schema:
                self._kinds.setdefault(field.name, {}).setdefault(field.type, file.path)
        #: The names that come from folders. A file's own column of that name takes precedence.
        self.from_folders = [field.name for field in fixed if field.name not in self._kinds]
        self._kinds |= {field.name: {field.type: ""} for field in fixed if field.name in self.from_folders}
        self._fill: dict[str, Any] = {}
        self._named = isinstance(fill, Mapping)  # whether `fill` names its columns
        if files:
            require_columns(columns or (), self._kinds, files[0].path)
        self.names = columns or tuple(self._kinds)
        self.types = {name: self.common_type(name) for name in self.names}
        if files and fill is not None:
            self._fill = self._checked_fill(fill)
            self.types |= {
                n: pa.scalar(v).type for n, v in self._fill.items() if types.is_null(self.types[n])
            }

    @property
    def all_names(self) -> list[str]:
        return list(self._kinds)

    @property
    def casts(self) -> dict[str, str]:
        """The type of each column that has several in the files."""
        several = [
            name for name in self.names if len(set(map(_plain, self._kinds.get(name, ()))) - {pa.null()}) > 1
        ]
        return {name: str(self.types[name]) for name in several}

    def common_type(self, name: str) -> Any:
        kinds = self._kinds.get(name, {pa.null(): ""})
        if len(kinds) == 1:
            return next(iter(kinds))
        try:
            schemas = [pa.schema([(name, _plain(kind))]) for kind in kinds]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            if is_bytes(common) and any(map(is_text, kinds)):
                raise TypeError
            return common
        except (pa.ArrowException, TypeError):
            seen = " but ".join(
                [f"{kind} in {path}" for kind, path in kinds.items() if kind != pa.null()][:3]
            )
            raise PipelineError(
                f"the column {name!r} is {seen}. Leave it out with columns=, or read those files separately."
            ) from None

    def _checked_fill(self, fill: Any) -> dict[str, Any]:
        if not isinstance(fill, Mapping | Number | np.bool_ | str | bytes):
            raise PipelineError(
                f"fill_nulls must be a value, or a dict of one for each column, not {fill!r:.80}."
            )
        given = fill if isinstance(fill, Mapping) else dict.fromkeys(self.names, fill)
        require_columns(map(str, given), self._kinds, self._files[0].path)
        chosen = {name: given[name] for name in self.names if name in given}
        with_nulls = {path[0] for path in self._nulls()}
        for name, value in list(chosen.items()):
            kinds = [kind for _, kind in leaves_of(name, self.types[name])]
            if not any(
                types.is_null(kind) or _filler(kind, value, self._named) is not None for kind in kinds
            ):
                numeric = isinstance(value, Number) and any(types.is_integer(kind) for kind in kinds)
                if self._named or (numeric and name in with_nulls):
                    raise PipelineError(
                        f"fill_nulls gives {value!r:.80} for the column {name!r}, which is {self.types[name]}. "
                        "Give a dict with a value that each column can hold."
                    )
                del chosen[name]
        return chosen

    def _nulls(self) -> dict[Path, str]:
        found: dict[Path, str] = {}
        for name in (name for name in self.names if name not in self.from_folders):
            for path, _ in leaves_of(name, self.types[name]):
                for file in (file for file in self._files if file.has_rows):
                    lacking = name not in file.schema.names or types.is_null(file.schema.field(name).type)
                    known = HAS_NULLS if lacking else file.nulls.get(path)
                    if known and found.get(path) != HAS_NULLS:
                        found[path] = known
        return found

    def null_columns(self, more: Mapping[Path, str] = {}) -> NullColumns:
        """Return the columns whose batches would otherwise differ in dtype. `more` adds those of folders."""
        nulls, found = self._nulls() | dict(more), []
        for name in self.names:
            for path, kind in leaves_of(name, self.types[name]):
                filled = name in self._fill and _filler(kind, self._fill[name], self._named) is not None
                if path in nulls and not filled:
                    if is_dense(kind):
                        found.append((path, nulls[path]))
                    elif is_list(kind) and is_dense(kind.value_type):
                        found.append((path, numpy_dtype(kind.value_type).str))
        return tuple(found)

    def check_depth(self) -> None:
        for name, kind in self.types.items():
            if depth_of(kind) >= DEEPEST:
                raise too_deep(f"the column {name!r}")

    def arrays_of(self, batch: Any) -> dict[str, Any]:
        """Return a batch's columns, each with its one type, and with nulls for a column that it lacks."""
        arrays = {name: typed_column(batch, name, kind) for name, kind in self.types.items()}
        return arrays | {
            name: _filled(arrays[name], value, self._named) for name, value in self._fill.items()
        }


def typed_column(batch: Any, name: str, kind: Any) -> Any:
    if (place := batch.schema.get_field_index(name)) < 0:
        if name in batch.schema.names:
            raise ValueError(f"the file has two columns called {name!r}")
        return pa.nulls(batch.num_rows, kind)
    array = batch.column(place)
    if array.type == kind:
        return array
    return pa.nulls(len(array), kind) if array.type == pa.null() else array.cast(kind)


def _distinct(files: Sequence[FileSchema]) -> list[FileSchema]:
    """Leave out each file that is like the one before, as nearly all are."""
    kept = list(files[:1])
    for file in files[1:]:
        if not file.schema.equals(kept[-1].schema) or file.has_rows != kept[-1].has_rows:
            kept.append(file)
        elif file.nulls != kept[-1].nulls:
            certain = {path: kind for path, kind in kept[-1].nulls.items() if kind != MAY_HAVE_NULLS}
            kept[-1] = kept[-1]._replace(nulls=kept[-1].nulls | file.nulls | certain)
    return kept


def without_views(kind: Any) -> Any:
    """Return the plain type for views of text or bytes, which pyarrow can neither fill nor filter."""
    if kind == pa.string_view():
        return pa.large_string()
    return pa.large_binary() if kind == pa.binary_view() else kind


def _plain(kind: Any) -> Any:
    """Drop the differences between types that make none to the values."""
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if is_text(kind):
        return pa.large_string()
    if is_list(kind) and not types.is_fixed_size_list(kind):
        return pa.large_list(_plain(kind.value_type))
    return pa.timestamp(kind.unit) if types.is_timestamp(kind) else kind


def _filler(kind: Any, value: Any, named: bool) -> Any:
    """Return `value` as a scalar for the nulls of a type, or None if it does not suit.

    A value for all columns suits only those of its own sort. For a list, the scalar is an item or a whole list.
    """
    kind = stored_type(kind)
    if is_list(kind) and not isinstance(value, list | tuple | np.ndarray):
        return _filler(kind.value_type, value, named)
    numeric = (
        types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_boolean(kind)
    )
    if is_text(kind):
        suits = isinstance(value, str)
    elif is_bytes(kind):
        suits = isinstance(value, bytes) or (named and isinstance(value, str))
    elif numeric:
        suits = isinstance(value, Number | np.bool_) and (value in (0, 1) or not types.is_boolean(kind))
    else:
        suits = named and value is not None
    if suits:
        with suppress(pa.ArrowException, ArithmeticError, TypeError, ValueError):
            if types.is_decimal(kind):
                return pa.scalar(Decimal(str(value)), kind)
            return pa.scalar(value, kind) if is_list(kind) else pa.scalar(value).cast(kind)
    return None


def _filled(array: Any, value: Any, named: bool) -> Any:
    kind = array.type
    if types.is_dictionary(kind):
        return _filled(array.dictionary_decode(), value, named)
    if isinstance(kind, pa.BaseExtensionType):
        storage = _filled(array.storage, value, named)
        return pa.ExtensionArray.from_storage(kind, storage) if storage.type == kind.storage_type else storage
    if types.is_struct(kind) and kind.num_fields:
        parts = [_filled(part, value, named) for part in array.flatten()]
        return pa.StructArray.from_arrays(parts, [field.name for field in kind])
    if (filler := _filler(kind, value, named)) is None:
        return array
    if kind != without_views(kind):
        return _filled(array.cast(without_views(kind)), value, named)
    if filler.type == kind:
        return array.fill_null(filler) if array.null_count else array
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        items = array.values[array.offset * size :][: len(array) * size]
        gaps = np.repeat(~array.is_valid().to_numpy(zero_copy_only=False), size)
        items = items.take(pa.array(np.arange(len(items)), mask=gaps)) if array.null_count else items
        return pa.FixedSizeListArray.from_arrays(_filled(items, value, named), size).cast(kind)
    bounds = np.append(np.int64(0), array.value_lengths().fill_null(0).to_numpy()).cumsum()
    return pa.LargeListArray.from_arrays(bounds, _filled(array.flatten(), value, named))
