"""`read_parquet`'s filter. pyarrow decides which rows match, and which files and row groups cannot."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import combinations
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as arrow_dataset
import pyarrow.fs
import pyarrow.parquet as pq

from feedline.readers.tables.schemas import Path, TableSchema, leaves_of, typed_column, without_views
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_ROW = "__row__"
_MOST_FLOATS = 6  # With more of them in a filter, too many cases would have to be tried to skip a row group.
_UNBOUND = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class RowFilter:
    _last_floats: tuple[Any, list[Path]] | None = None

    def __init__(self, given: Any) -> None:
        try:
            self._expression = given if isinstance(given, pc.Expression) else pq.filters_to_expression(given)
        except (IndexError, TypeError, ValueError):
            raise PipelineError(
                "read_parquet's filter must be a pyarrow expression such as pc.field('year') >= 2024, or a list "
                f"such as [('year', '>=', 2024)], not {given!r:.200}."
            ) from None
        #: The columns that it reads, with their types, once `bind` has been called.
        self.types: dict[str, Any] = {}

    def __repr__(self) -> str:
        return str(self._expression)

    def __fingerprint__(self) -> Any:
        return pickle.dumps(self._expression, 4)  # Its text leaves out the middle of a long list.

    def __sampled_fingerprint__(self) -> Any:
        return (repr(self),)  # Unlike its pickle, this is the same in other versions of pyarrow.

    def bind(self, table: TableSchema) -> None:
        kinds = {}
        for name in table.all_names:
            with suppress(PipelineError):  # A column with no one type can only be left alone.
                kinds[name] = without_views(table.common_type(name))
        if problem := self._problem(kinds):
            raise PipelineError(f"read_parquet cannot apply the filter {self!r:.200}: {problem:.400}")
        self.types = self._columns_read(kinds)

    def _columns_read(self, kinds: dict[str, Any]) -> dict[str, Any]:
        """Find the columns that the expression reads. pyarrow does not say, so each is taken away in turn."""
        text = repr(self)
        likely = {name: kind for name, kind in kinds.items() if name in text}
        read = kinds if self._problem(likely) else likely
        for name in list(read):
            if not self._problem(rest := {n: kind for n, kind in read.items() if n != name}):
                read = rest
        return read

    def _problem(self, kinds: Mapping[str, Any]) -> str | None:
        try:
            pa.schema([*kinds.items(), (_ROW, pa.int64())]).empty_table().filter(self._expression)
        except _UNBOUND as error:
            return str(error).partition("\n")[0]
        return None

    def rows(self, batch: Any) -> Indices:
        """Return the rows of a batch that match."""
        columns = {name: typed_column(batch, name, kind) for name, kind in self.types.items()}
        table = pa.table(columns | {_ROW: np.arange(batch.num_rows)})
        return np.sort(table.filter(self._expression)[_ROW].to_numpy())

    def may_match(self, schema: Any, known: Sequence[Mapping[str, Any]]) -> list[bool]:
        """Return whether a row can match, for each dict of values that it is known to have."""
        with suppress(*_UNBOUND):
            files = arrow_dataset.FileSystemDataset.from_paths(
                [f"/{number}" for number in range(len(known))],
                schema,
                arrow_dataset.ParquetFileFormat(),
                pyarrow.fs.LocalFileSystem(),
                list(map(_guarantee, known)),
            )
            kept = {int(file.path[1:]) for file in files.get_fragments(self._expression)}
            return [number in kept for number in range(len(known))]
        return [True] * len(known)

    def row_groups(self, footer: bytes, schema: Any, known: Mapping[str, Any]) -> list[int] | None:
        """Return the row groups whose statistics allow a match, or None if they cannot tell."""

        def kept(nans: tuple[Path, ...]) -> set[int]:
            given = reduce(and_, (pc.field(*path) == np.nan for path in nans), _guarantee(known))
            file = arrow_dataset.ParquetFileFormat().make_fragment(pa.py_buffer(footer), None, given)
            return {group.id for group in file.subset(self._expression, schema).row_groups}

        with suppress(*_UNBOUND):
            # Statistics leave out NaN, so any float may be one, whatever they say.
            if len(floats := self._floats(schema)) <= _MOST_FLOATS:
                cases = (each for count in range(len(floats) + 1) for each in combinations(floats, count))
                return sorted(set[int]().union(*map(kept, cases)))
        return None

    def _floats(self, schema: Any) -> list[Path]:
        """Return the floats that the expression may read. Files in a row nearly always share the answer."""
        if (last := self._last_floats) is None or not last[0].equals(schema):
            read = self._columns_read({field.name: field.type for field in schema})
            leaves = (leaf for name, kind in read.items() for leaf in leaves_of(name, kind))
            last = self._last_floats = schema, [path for path, kind in leaves if pa.types.is_floating(kind)]
        return last[1]


def _guarantee(values: Mapping[str, Any]) -> Any:
    each = [
        pc.field(name).is_null() if value is None else pc.field(name) == value
        for name, value in values.items()
    ]
    return reduce(and_, each) if each else pc.scalar(True)
