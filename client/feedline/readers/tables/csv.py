"""CSV files. Arrow parses runs of sound rows; a run with a bad row in it is parsed row by row."""

import codecs
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from feedline.io.files import BLOCK_BYTES, File
from feedline.readers.tables.cells import TEXT, Cells
from feedline.readers.tables.csv_rows import CsvRows
from feedline.readers.tables.dialect import has_lone_return
from feedline.readers.tables.encodings import start_of
from feedline.readers.tables.header import Header, Layout
from feedline.readers.tables.rows import require_columns, table_of
from feedline_protocol.elements.columns import Values
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_SAMPLE_BYTES = 1 << 22
_FILES_SAMPLED = 8


class Csv(CsvRows):
    def __init__(
        self,
        files: list[File],
        layout: Layout,
        columns: tuple[str, ...] | None = None,
        kinds: Mapping[str, str] | None = None,
        nulls: tuple[str, ...] | None = None,
        decimal: str = ".",
        encoding: str = "utf-8",
        split_bytes: int = BLOCK_BYTES,
    ) -> None:
        super().__init__(files, layout, encoding, split_bytes)
        self.columns = columns
        self.cells: tuple[Cells, ...] = ()
        self._settle_columns(kinds or {}, Cells("", nulls=nulls, decimal=decimal))

    def _settle_columns(self, kinds: Mapping[str, str], model: Cells) -> None:
        """Types are settled once, from a sample, so that all workers read a cell alike."""
        filled = [file for file in self.files if file.size]
        spread = np.linspace(0, len(filled) - 1, min(len(filled), _FILES_SAMPLED)).astype(int)
        samples: list[list[Any]] = []
        for file in (filled[number] for number in spread):
            data, _ = start_of(file, _SAMPLE_BYTES // len(spread))
            try:
                if (header := self.layout.header(data, self.text, file.path)) is None:
                    continue
                if not self.cells:
                    require_columns([*(self.columns or ()), *kinds], header.places, file.path)
                    self.cells = tuple(replace(model, name=name) for name in self.columns or header.places)
                self._check_names(header, file)
            except PipelineError:
                if not samples:
                    raise
                continue  # a later file's error comes in its place, where it can be ignored
            samples.append(self._sample(data[header.end :], header))
        if not samples:
            self.cells = tuple(replace(model, name=name) for name in self.columns or ())
        self.cells = tuple(
            replace(cells, kind=kinds[cells.name], stated=True)
            if cells.name in kinds
            else _inferred(cells, pa.concat_arrays([pa.array([], pa.string()), *texts]))
            for cells, *texts in zip(self.cells, *samples, strict=True)
        )

    def _sample(self, data: bytes, header: Header) -> list[Any]:
        rows = []
        if data:
            data, starts, _, sound = self._rows(data)
            if sound and (texts := self._parse(data, len(starts), header)):
                return texts
            for row in _cut(data, starts):
                with suppress(ValueError):
                    rows.append(self._fields(row, header))
        return [pa.array([row[header.places[c.name]] for row in rows], pa.string()) for c in self.cells]

    def _check_names(self, header: Header, file: File) -> None:
        names = [cells.name for cells in self.cells]
        require_columns(names, header.places, file.path)
        if not self.columns and (extra := [name for name in header.places if name not in names]):
            raise PipelineError(
                f"{file.path} has the column {extra[0]!r}, which the first file lacks. Choose with columns=."
            )

    def header(self, file: File) -> Header | None:
        new = file.stamp not in self._headers
        if (header := super().header(file)) and new:
            del self._headers[file.stamp]  # so that a refused header is refused again
            self._check_names(header, file)
            self._headers[file.stamp] = header
        return header

    def _has_header(self, file: File, part: int) -> bool:
        """A bad header fails its file once, not once for each part."""
        try:
            return self.header(file) is not None
        except ValueError:
            if part == 0:
                raise
            return False

    def whole_lines(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        if self._has_header(file, part):
            yield from super().whole_lines(file, part)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Values]]:
        for data, first in self.whole_lines(file, part):
            positions, values = self.decode_lines(data, file, np.array([first]))
            if len(positions):
                yield positions, values

    def decode_lines(self, data: bytes, file: File, positions: Indices) -> tuple[Indices, Values]:
        header = self.header(file)
        assert header
        data, starts, offsets, sound = self._rows(data)
        if sound and (texts := self._parse(data, len(starts), header)):
            with suppress(ValueError):
                columns = {c.name: c.column(text) for c, text in zip(self.cells, texts, strict=True)}
                return positions[0] + offsets, table_of(columns, len(starts))
        rows: list[Any] = []
        for row in _cut(data, starts):
            try:
                rows.append(self.decode_span(row, file, 0))
            except ValueError as error:
                rows.append(error)
        return positions[0] + offsets, rows

    def decode_span(self, data: bytes, file: File, position: int) -> dict[str, Any]:
        header = self._headers.get(file.stamp) or self.header(file)
        assert header
        fields, places = self._fields(data, header), header.places
        return {cells.name: cells.value(fields[places[cells.name]]) for cells in self.cells}

    def _rows(self, data: bytes) -> tuple[bytes, Indices, Indices, bool]:
        """The data less its blank rows, where rows start in that and in `data`, and whether quotes are sound."""
        starts, sound = self.layout.dialect.scan(data)
        if (filled := self.layout.dialect.filled(data, starts)).all():
            return data, starts, starts, sound
        lengths = np.diff(starts, append=len(data))
        kept = np.frombuffer(data, np.uint8)[np.repeat(filled, lengths)].tobytes()
        return kept, np.cumsum(lengths[filled]) - lengths[filled], starts[filled], sound

    def _fields(self, row: bytes, header: Header) -> list[str]:
        fields = self.layout.dialect.fields(text := self.text(row))
        if len(fields) != header.width:
            raise ValueError(
                f"the row has {len(fields)} fields, but the table has {header.width} columns: "
                f"{text.rstrip()!r:.120}. Mend it, or drop such rows with ignore_errors()."
            )
        return fields

    def _parse(self, data: bytes, count: int, header: Header) -> list[Any] | None:
        """The chosen columns as Arrow strings, or None unless Arrow is sure to read what `_fields` would."""
        if not count or data.startswith(codecs.BOM_UTF8) or has_lone_return(data):
            return None
        dialect, wanted = self.layout.dialect, [str(header.places[cells.name]) for cells in self.cells]
        try:
            data = data if data.isascii() else self.text(data).encode()
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=list(map(str, range(header.width))),
                ),
                arrow_csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
                ),
            )
        except ValueError:
            return None
        if table.num_rows != count:
            return None
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
        ]


def _inferred(cells: Cells, sample: Any) -> Cells:
    kind = cells.kind_of(sample)
    if kind == TEXT and (spoiler := cells.spoiler(sample)) is not None:
        warnings.warn(
            f"read_csv reads the column {cells.name!r} as text because of {spoiler!r:.80}, although most of "
            "it is numbers. Set column_types=, null_values= or decimal= to say what is meant.",
            stacklevel=6,
        )
    return replace(cells, kind=kind)


def _cut(data: bytes, starts: Indices) -> Iterator[bytes]:
    edges = starts.tolist()
    return map(data.__getitem__, map(slice, edges, [*edges[1:], len(data)]))
