"""Reads CSV files. Arrow parses runs of rows at once, and a run with a bad row is parsed row by row."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from feedline.io.files import BLOCK_BYTES, File, Stamp
from feedline.readers.lines import Rewrite
from feedline.readers.tables.cells import TEXT, Cells
from feedline.readers.tables.dialect import has_lone_return
from feedline.readers.tables.header import SEPARATOR_LINE, Header, Layout
from feedline.readers.tables.inference import refine_columns
from feedline.readers.tables.rows import for_sampling, require_columns, start_of
from feedline.readers.tables.sniffing import has_stray_quotes, sniffed_delimiter, with_spaces
from feedline.readers.text import EncodedLines
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

LONGEST_ROW = 1 << 26
_HEADER_BYTES = BLOCK_BYTES - 1
_SAMPLE_BYTES = 1 << 22
_SNIFFED_BYTES = 1 << 16
_FILES_SAMPLED = 8
_AROUND_NAMES = " \t\ufeff"
_QUOTED = re.compile(rb'"[^"]*(?:"|\Z)')


class Csv(EncodedLines):
    """A row belongs to the part in which it starts. A quoted field may carry it into later parts."""

    thousands: str | None = None

    def __init__(
        self,
        files: list[File],
        layout: Layout,
        columns: tuple[str, ...] | None = None,
        kinds: Mapping[str, str] | None = None,
        nulls: tuple[str, ...] | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str = "utf-8",
        split_bytes: int = BLOCK_BYTES,
        placed: bool = False,
        sniffs_quote: bool = False,
    ) -> None:
        """`placed` says that `skip_rows` leads to the header, and `sniffs_quote` that the quote is only the default."""
        self.layout = self._layout = layout
        self._placed, self._sniffs_quote = placed, sniffs_quote
        super().__init__(files, encoding, split_bytes)
        self.columns = columns
        self.cells: tuple[Cells, ...] = ()
        self.set_if_given(thousands=thousands)
        starts = self._starts()
        if first := next(((file, data) for file, data in starts if data.strip()), None):
            self._sniff(*first)
        samples = self._infer_columns(starts, kinds or {}, Cells("", nulls=nulls, decimal=decimal or "."))
        # `layout` and `cells` are in stored fingerprints, so refinements go into `_layout` and `_cells`.
        semicolons = self.layout.dialect.delimiter == ";"
        self._cells = refine_columns(self.cells, samples, decimal, thousands, semicolons)
        if (self._layout, self._cells) != (self.layout, self.cells):
            self.inferred = self._layout.dialect.spaces, self._cells

    def _starts(self) -> list[tuple[File, bytes]]:
        """Return some files, spread over all, with their first lines."""
        filled = [number for number, file in enumerate(self.files) if file.size]
        spread = [
            filled[at] for at in np.linspace(0, len(filled) - 1, min(len(filled), _FILES_SAMPLED)).astype(int)
        ]
        size = _SAMPLE_BYTES // max(1, len(spread))
        for number in spread:
            self.files[number] = for_sampling(self.files[number], size)
        return [(self.files[number], start_of(self.blocks(self.files[number]), size)[0]) for number in spread]

    def _sniff(self, file: File, data: bytes) -> None:
        dialect, table = self.layout.dialect, data[self.layout.start(data) :]
        head = table[: table.find(b"\n", _SNIFFED_BYTES) + 1 or None]
        if not self.layout.stated:
            delimiter = sniffed_delimiter(
                data if SEPARATOR_LINE.match(data) else head, dialect.delimiter, dialect.quote, file.path
            )
            dialect = replace(dialect, delimiter=delimiter)
        if self._sniffs_quote and has_stray_quotes(table, dialect):
            dialect = replace(dialect, quote=None)
        self.layout = replace(self.layout, dialect=dialect)
        self._layout = replace(self.layout, dialect=with_spaces(head, dialect))

    def _infer_columns(
        self, starts: list[tuple[File, bytes]], kinds: Mapping[str, str], model: Cells
    ) -> list[Any]:
        """Choose each column's type once, so that all workers read a cell alike. Return each column's sample."""
        samples: list[list[Any]] = []
        for file, data in starts:
            try:
                if (header := self._layout.header(data, self.text, file.path, self._placed)) is None:
                    continue
                if not self.cells:
                    require_columns([*(self.columns or ()), *kinds], header.places, file.path)
                    self.cells = tuple(replace(model, name=name) for name in self.columns or header.places)
                self._check_names(header, file)
            except PipelineError:
                if not samples:
                    raise
                continue  # A later file's error is raised when it is read, where it can be ignored.
            samples.append(self._sample(data[header.end :], header))
        if not samples:
            self.cells = tuple(replace(model, name=name) for name in self.columns or ())
        joined = [
            pa.concat_arrays([pa.array([], pa.string()), *texts])
            for _, *texts in zip(self.cells, *samples, strict=True)
        ]
        self.cells = tuple(
            replace(cells, kind=kinds[cells.name], stated=True)
            if cells.name in kinds
            else replace(cells, kind=cells.kind_of(sample))
            for cells, sample in zip(self.cells, joined, strict=True)
        )
        return joined

    def rewrite_for(self, start: bytes) -> Rewrite | None:
        # Excel for Mac ends rows with CR, and the lines inside a cell with LF.
        return super().rewrite_for(_QUOTED.sub(b"", start) if b"\r" in start else start)

    def _sample(self, data: bytes, header: Header) -> list[Any]:
        """Return the chosen columns of the good rows in `data`, as Arrow strings."""
        rows = []
        if data:
            if texts := self._parse_with_arrow(data, header)[1]:
                return texts
            for start, length in self._spans(data).tolist():
                with suppress(ValueError):
                    rows.append(self._fields(data[start : start + length], header))
        return [pa.array([row[header.places[c.name]] for row in rows], pa.string()) for c in self.cells]

    def _check_names(self, header: Header, file: File) -> None:
        names = [cells.name for cells in self.cells]
        require_columns(names, header.places, file.path)
        if not self.columns and (extra := [name for name in header.places if name not in names]):
            raise PipelineError(
                f"{file.path} has the column {extra[0]!r}, which the first file lacks. Choose with columns=."
            )

    def _use(self, files: list[File]) -> None:
        super()._use(files)
        # Each process caches, by file, the header and which parts start inside quotes.
        self._headers: dict[Stamp, Header | None] = {}
        self._inside: dict[Stamp, dict[int, bool]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_headers": {}, "_inside": {}}

    def part_count(self, file: File) -> int:
        # Finding where a row starts can take reading all that comes before it.
        return 1 if file.remote else super().part_count(file)

    def _part_bytes(self, file: File) -> int:
        return max(1, file.size) if file.remote else self._split_bytes

    def header(self, file: File) -> Header | None:
        """Return the file's header, or None if it has no rows. Raise if it does not fit the first file's."""
        if file.stamp not in self._headers:
            data, whole = start_of(self.blocks(file), _HEADER_BYTES)
            if header := self._layout.header(data, self.text, file.path, self._placed):
                self._check_names(header, file)
            elif not whole:
                list(islice(self.blocks(file), 2))  # This raises if damage is the cause.
                raise ValueError(
                    f"there is no header in the first {BLOCK_BYTES:,} bytes. Is this a CSV file?"
                )
            self._headers[file.stamp] = header
        return self._headers[file.stamp]

    def _lines(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        """Yield the part's lines below the header."""
        if header := self.header(file):
            for data, first in super().whole_lines(file, part):
                if data := data[max(0, header.end - first) :]:
                    yield data, max(first, header.end)

    def _starts_inside(self, file: File, part: int) -> bool:
        """Whether a part's first line is inside quotes. It looks back only as far as it must."""
        known = self._inside.setdefault(file.stamp, {0: False})
        # A step says whether a part ends inside quotes if it starts outside them, and if it starts inside.
        steps: list[tuple[bool, bool]] = []
        at = part
        while at not in known:
            step = False, True
            for data, _ in self._lines(file, at - 1):
                ends_inside = self._layout.dialect.ends_inside(data)
                step = ends_inside[step[0]], ends_inside[step[1]]
            if step[0] == step[1]:
                known[at] = step[0]
            else:
                steps.append(step)
                at -= 1
        for earlier, step in enumerate(reversed(steps), at):
            known[earlier + 1] = step[known[earlier]]
        return known[part]

    def whole_lines(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        """Yield a part's content in runs of whole rows, each with its position."""
        if file.stamp not in self._headers:
            file = for_sampling(file, _HEADER_BYTES)
        try:
            if self.header(file) is None:
                return
        except ValueError:
            if part:
                return  # A bad header fails its file once, in the first part.
            raise
        dialect, inside = self._layout.dialect, self._starts_inside(file, part)
        open_row: list[bytes] = []  # a row of this part, whose quote is open
        open_at = 0
        for current in range(part, self.part_count(file)):
            for data, first in self._lines(file, current):
                after = dialect.ends_inside(data)[inside]
                if not inside and not after:
                    yield data, first
                    continue
                edges = dialect.row_starts(data, inside).tolist()
                if not after:
                    edges.append(len(data))
                low, high = (edges[0], edges[-1]) if edges else (len(data), len(data))
                inside = after
                if open_row:
                    open_row.append(data[:low])
                    if sum(map(len, open_row)) > LONGEST_ROW:
                        raise ValueError(
                            f"the row at byte {open_at} is over the limit of {LONGEST_ROW:,} bytes. "
                            "If quotes are ordinary characters in this file, set quote=None."
                        )
                    if not edges:
                        continue
                    yield b"".join(open_row), open_at
                    if current > part:
                        return
                if high > low:
                    yield data[low:high], first + low
                open_row = [data[high:]] if high < len(data) else []
                open_at = first + high
            if not open_row:
                return
        if open_row:
            yield b"".join(open_row), open_at

    def record_starts(self, data: bytes) -> Indices:
        return self._layout.dialect.row_starts(data)

    def holds_record(self, data: bytes, starts: Indices) -> Any:
        return self._layout.dialect.filled(data, starts)

    def decode_lines(self, data: bytes, file: File, first: int) -> tuple[Indices, Values]:
        header = self.header(file)
        assert header
        offsets, texts = self._parse_with_arrow(data, header)
        if texts and not self._may_repeat_header(texts):
            with suppress(ValueError):
                columns = {c.name: c.column(text) for c, text in zip(self._cells, texts, strict=True)}
                return first + offsets, Columns(len(offsets), columns)
        return super().decode_lines(data, file, first)

    def _may_repeat_header(self, texts: list[Any]) -> bool:
        """Whether a row may repeat the header. If any column holds numbers, such a row fails anyway."""
        if any(cells.kind != TEXT for cells in self._cells):
            return False
        return bool(pc.equal(pc.utf8_trim(texts[-1], _AROUND_NAMES), self._cells[-1].name).true_count)

    def decode_span(self, data: bytes, file: File, position: int) -> dict[str, Any]:
        header = self._headers.get(file.stamp) or self.header(file)
        assert header
        fields, places = self._fields(data, header), header.places
        if len(places) > 1 and all(
            fields[place].strip(_AROUND_NAMES) == name for name, place in places.items() if name != "index"
        ):
            raise ValueError(
                "the row repeats the header, as where files were joined. Remove it, or drop such rows with "
                "ignore_errors()."
            )
        return {cells.name: cells.value(fields[places[cells.name]]) for cells in self._cells}

    def _fields(self, row: bytes, header: Header) -> list[str]:
        fields = self._layout.dialect.fields(text := self.text(row))
        if len(fields) != header.width:
            raise ValueError(
                f"the row has {len(fields)} fields, but the table has {header.width} columns: "
                f"{text.rstrip()!r:.120}. Mend it, or drop such rows with ignore_errors()."
            )
        lines = text.rstrip("\r\n").split("\n") if self._may_merge_rows else ()
        if len(lines) > 1 and header.width > 1 and _are_whole_rows(lines, header.width):
            raise ValueError(
                f"a quote joins {len(lines):,} lines that are each a whole row, from {lines[0]!r:.120}. Set "
                """quote=None if quotes are ordinary characters in this file, and otherwise quote='"'."""
            )
        return fields

    @property
    def _may_merge_rows(self) -> bool:
        """Most files of tabs do no quoting, so two quotes may enclose rows by chance."""
        return self._sniffs_quote and self.layout.dialect.delimiter == "\t"

    def _parse_with_arrow(self, data: bytes, header: Header) -> tuple[Indices, list[Any] | None]:
        """Return where the rows start, and the chosen columns as Arrow strings.

        The columns are None unless Arrow is sure to read what `_fields` would.
        """
        dialect = self._layout.dialect
        starts, well_quoted = dialect.scan(data)
        filled = dialect.filled(data, starts)
        if not filled.all():
            keep = np.repeat(filled, np.diff(starts, append=len(data)))
            data, starts = np.frombuffer(data, np.uint8)[keep].tobytes(), starts[filled]
        if not data or not well_quoted or data.startswith(codecs.BOM_UTF8) or has_lone_return(data):
            return starts, None
        if self._may_merge_rows and data.count(b"\t") != len(starts) * (header.width - 1):
            return starts, None
        if dialect.spaces and dialect.quote and dialect.quote.encode() in data:
            return starts, None
        wanted = [str(header.places[cells.name]) for cells in self.cells]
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
            return starts, None
        if table.num_rows != len(starts):
            return starts, None
        texts = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
        return starts, [pc.ascii_trim(each, dialect.spaces) for each in texts] if dialect.spaces else texts


def _are_whole_rows(lines: Iterable[str], width: int) -> bool:
    return all(line.count("\t") == width - 1 for line in lines if line.strip())
