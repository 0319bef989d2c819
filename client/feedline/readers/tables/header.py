"""Reads the header of a CSV file, and refuses a file whose first rows show that it would be misread."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from feedline.readers.tables.dialect import Dialect
from feedline.readers.tables.rows import MISSING
from feedline_protocol.errors import PipelineError

_ROWS_CHECKED = 100
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    places: dict[str, int]  # each name's field number
    width: int
    end: int  # the position of the first row


class _Row(NamedTuple):
    text: str
    fields: list[str]  # empty if its quotes are broken
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    """The arguments of `read_csv` that say where the names and the fields are."""

    dialect: Dialect
    #: Whether the delimiter is the user's choice rather than the default.
    stated: bool = False
    skip_rows: int = 0
    names: tuple[str, ...] | None = None

    def header(self, data: bytes, decode: Callable[[bytes], str], path: str) -> Header | None:
        """Read the start of a file. One with no rows at all has no header."""
        start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
        for _ in range(min(self.skip_rows, len(data))):
            start = data.find(b"\n", start) + 1 or len(data)
        if not (rows := list(islice(self._rows(data, start), _ROWS_CHECKED))):
            return None
        self._check_delimiter(rows, path)
        top = rows[0]
        if self.names:
            if all(len(row.fields) != len(self.names) for row in rows):
                raise PipelineError(
                    f"column_names has {len(self.names)} names, but {path} has rows such as {top.text!r:.200}."
                )
            return Header({name: n for n, name in enumerate(self.names)}, len(self.names), start)
        try:
            names = [name.strip() for name in self.dialect.fields(decode(data[top.start : top.stop]))]
        except ValueError as error:
            raise PipelineError(f"cannot read the header of {path}: {error}") from None
        if (problem := _problem(names, rows[1:]) or _title_with_commas(rows)) is None:
            # pandas leaves its index unnamed. Other unnamed columns are empty here.
            places = {
                name or "index": n
                for n, name in enumerate(names)
                if name or (n == 0 and "index" not in names)
            }
            return Header(places, len(names), top.stop)
        width = _usual_width(rows[1:])
        likely = next((row for row in rows[1:] if len(row.fields) == width and all(row.fields[1:2])), None)
        above = data.count(b"\n", 0, likely.start) if likely else ""
        raise PipelineError(
            f"the header of {path}, {top.text!r:.200}, {problem}. If it is a title, set skip_rows={above} "
            "to pass the lines above the header. To name the columns yourself, set column_names=, and "
            "count any header in skip_rows=. For another separator, set delimiter=."
        )

    def _rows(self, data: bytes, offset: int) -> Iterator[_Row]:
        if not (data := data[offset:]):
            return
        starts = self.dialect.row_starts(data)
        spans = pairwise([*starts.tolist(), len(data)])
        for (start, stop), filled in zip(spans, self.dialect.filled(data, starts), strict=True):
            if filled:
                text = data[start:stop].decode(errors="replace").rstrip("\r\n")
                try:
                    fields = self.dialect.fields(text)
                except ValueError:
                    fields = []
                yield _Row(text, fields, offset + start, offset + stop)

    def _check_delimiter(self, rows: list[_Row], path: str) -> None:
        # `csv.Sniffer` cannot replace this. It finds no delimiter under a title or in ragged rows, and picks
        # the comma in "Price, net;Qty, kg", so such files would be misread with no error.
        used, top = self.dialect.delimiter, rows[0]
        if len(top.fields) > 1 and not self.names and top.text.count(";") < len(top.fields):
            return
        if self.names and len(self.names) == _usual_width(rows):
            return
        for other in _DELIMITERS.replace(used, "") + " ":
            widths = [_width(Dialect(other, self.dialect.quote), row.text) for row in rows]
            width, count = Counter(widths).most_common(1)[0]
            if other == " ":  # a column of phrases has spaces too, but seldom a number in each
                sign = count == len(rows) > 1 and all(any(map(_is_number, r.text.split())) for r in rows[1:])
            else:
                sign = count > len(rows) / 2 or widths[0] == width
            if width > 1 and sign and not (self.stated and (used == "," or len(top.fields) > 1)):
                raise PipelineError(
                    f"{path} seems to be separated by {other!r}, not {used!r}: it has the line "
                    f"{rows[widths.index(width)].text!r:.200}. Set delimiter={other!r}"
                    + ", and decimal=',' if its numbers are written like 1,5" * (other == ";")
                    + ". If it is separated by commas, or is one column, set delimiter=','."
                )


def _problem(names: list[str], rows: list[_Row]) -> str | None:
    alike = [row.fields for row in rows if len(row.fields) == len(names)]
    width = _usual_width(rows)
    if width and sum(len(row.fields) == width for row in rows) > len(alike):
        return f"has {len(names)} fields where most rows have {width}"
    for place, name in enumerate(names):
        if place and not name and any(fields[place].strip() for fields in alike):
            return f"gives column {place + 1} no name"
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        return f"has the name {repeated[0]!r} twice"
    named = [name for name in names if name]
    if all(map(_is_number, named)) and named != list(map(str, range(len(named)))):
        return "holds only numbers"
    return None


def _title_with_commas(rows: list[_Row]) -> str | None:
    """Detect a title with as many commas as the table: spaces follow them, then come names, then numbers."""
    if len(rows) < 3 or ", " not in rows[0].text or ", " in rows[1].text:
        return None
    second = rows[1].fields
    if not all(name.strip() and not _is_number(name) for name in second):
        return None
    below = zip(*(row.fields for row in rows[2:] if len(row.fields) == len(second)), strict=True)
    for name, column in zip(second, below, strict=False):
        if name not in MISSING and all(map(_is_number, column)):
            return f"is followed by what looks like the header, {rows[1].text!r:.200}"
    return None


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.fields) for row in rows if row.fields)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _width(dialect: Dialect, row: str) -> int:
    try:
        return len(dialect.fields(row))
    except ValueError:
        return 0


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdecimal()
