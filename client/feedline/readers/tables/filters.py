"""`read_parquet`'s filter. pyarrow decides which rows match, and which files and row groups cannot."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as arrow_dataset
import pyarrow.fs
import pyarrow.parquet as pq

from feedline.readers.tables.schemas import TableSchema, typed_column
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_ROW = "__row__"
_UNBOUND = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class RowFilter:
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
        """Find the columns that the expression reads. pyarrow does not say, so each is taken away in turn."""
        kinds = {}
        for name in table.all_names:
            with suppress(PipelineError):  # A column with no one type can only be left alone.
                kinds[name] = table.common_type(name)
        if problem := self._problem(kinds):
            raise PipelineError(f"read_parquet cannot apply the filter {self!r:.200}: {problem:.400}")
        text = repr(self)
        likely = {name: kind for name, kind in kinds.items() if name in text}
        self.types = kinds if self._problem(likely) else likely
        for name in list(self.types):
            if not self._problem(rest := {n: kind for n, kind in self.types.items() if n != name}):
                self.types = rest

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
        with suppress(*_UNBOUND):
            file = arrow_dataset.ParquetFileFormat().make_fragment(
                pa.py_buffer(footer), None, _guarantee(known)
            )
            return [group.id for group in file.subset(self._expression, schema).row_groups]
        return None


def _guarantee(values: Mapping[str, Any]) -> Any:
    each = [
        pc.field(name).is_null() if value is None else pc.field(name) == value
        for name, value in values.items()
    ]
    return reduce(and_, each) if each else pc.scalar(True)
