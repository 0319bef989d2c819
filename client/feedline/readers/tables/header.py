"""Finds the header of a CSV file below any title, and refuses a file whose first rows leave that in doubt."""

import codecs
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from feedline.readers.tables.dialect import Dialect
from feedline.readers.tables.rows import MISSING
from feedline_protocol.errors import PipelineError

#: Excel takes the delimiter from such a first line.
SEPARATOR_LINE = re.compile(rb'(?:\xef\xbb\xbf)?"?(?i:sep)=([\t -~])"?[,;\t|]*\r*\n')

_ROWS_CHECKED = 100
_MOST_NOTES = 8
_LONGEST_SHAPED = 500  # Longer text is not matched, since that could be slow.
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"[0-9]+[-/.:][0-9][-+0-9/.: TZ]*")
#: Text of these shapes is seldom a column's name: a URL, a mail address, a file's name, and a sentence.
_VALUE_SHAPES = [
    re.compile(pattern)
    for pattern in (r"\w+://\S+", r"[^@\s]+@\w\S+", r"\S*[\d/]\S*\.[A-Za-z]\w{1,3}", r"(\S+ ){4,}\S+[.!]")
]
_YEAR = re.compile(r"(19|20)[0-9][0-9]")


class Header(NamedTuple):
    places: dict[str, int]  # each name's field number
    width: int
    end: int  # the position of the first row


class Row(NamedTuple):
    text: str
    fields: list[str]  # without spaces around them; empty if its quotes are broken
    start: int
    stop: int
    after_blank: bool


@dataclass(frozen=True)
class Layout:
    """Where the names and the fields of a CSV file are."""

    dialect: Dialect
    #: Whether the delimiter is the user's choice.
    stated: bool = False
    skip_rows: int = 0
    names: tuple[str, ...] | None = None

    def start(self, data: bytes) -> int:
        """Return the position after the lines that are skipped."""
        start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        skipped = self.skip_rows or (1 if SEPARATOR_LINE.match(data) else 0)
        for _ in range(min(skipped, len(data))):
            start = data.find(b"\n", start) + 1 or len(data)
        return start

    def header(self, data: bytes, decode: Callable[[bytes], str], path: str, placed: bool) -> Header | None:
        """Read the start of a file. One with no rows has no header. With `placed`, the user has said where it is."""
        start = self.start(data)
        rows = rows_in(data, start, self.dialect)
        if not rows:
            return None
        if self.names:
            if all(len(row.fields) != len(self.names) for row in rows):
                raise PipelineError(
                    f"column_names has {len(self.names)} names, but {path} has rows such as {rows[0].text!r:.200}."
                )
            return Header({name: n for n, name in enumerate(self.names)}, len(self.names), start)
        place = 0 if placed else _below_titles(rows)
        top, *below = rows[place:]
        try:
            names = [name.strip() for name in self.dialect.fields(decode(data[top.start : top.stop]))]
        except ValueError as error:
            raise PipelineError(f"cannot read the header of {path}: {error}") from None
        problem = _problem(names, below) or _sign_of_data(top, below, placed) or _table_in(rows[:place])
        if problem is None:
            # pandas leaves its index unnamed. Other unnamed columns are empty here.
            places = {
                name or "index": n
                for n, name in enumerate(names)
                if name or (n == 0 and "index" not in names)
            }
            return Header(places, len(names), top.stop)
        line = data.count(b"\n", 0, top.start)
        raise PipelineError(
            f"the header of {path}, {top.text!r:.200} on line {line + 1}, {problem}. Set skip_rows= to the number "
            "of lines above the real header. To name the columns yourself, set column_names=, and count any header "
            "in skip_rows=. For another separator, or for one column, set delimiter=."
        )


def rows_in(data: bytes, offset: int, dialect: Dialect) -> list[Row]:
    """Return the first rows from `offset` on that are not blank."""
    rows: list[Row] = []
    if data := data[offset:]:
        starts, after_blank = dialect.row_starts(data), False
        spans = pairwise([*starts.tolist(), len(data)])
        for (start, stop), filled in zip(spans, dialect.filled(data, starts), strict=True):
            if filled:
                text = data[start:stop].decode(errors="replace").rstrip("\r\n")
                try:
                    fields = [field.strip() for field in dialect.fields(text)]
                except ValueError:
                    fields = []
                rows.append(Row(text, fields, offset + start, offset + stop, after_blank))
                if len(rows) == _ROWS_CHECKED:
                    break
            after_blank = not filled
    return rows


def usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.fields) for row in rows if row.fields)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _sort_of(text: str) -> str | None:
    if text in MISSING:
        return None
    if text.lower() in ("true", "false"):
        return "boolean"
    if is_number(text):
        return "number"
    return "date" if _DATE.fullmatch(text) else "word"


def _typed_columns(rows: list[Row], width: int) -> dict[int, str]:
    """Return the sort of each column whose cells are mostly not words."""
    columns = zip(*(row.fields for row in rows if len(row.fields) == width), strict=True)
    sorts = [Counter(filter(None, map(_sort_of, column))).most_common(1) for column in columns]
    return {place: found[0][0] for place, found in enumerate(sorts) if found and found[0][0] != "word"}


def _are_labels(names: list[str], typed: dict[int, str], below: list[Row]) -> bool:
    """Whether names that are numbers are positions, years above other figures, or a scale above fractions."""
    named, numbers = [name for name in names if name], [names[place] for place in typed]
    if named == list(map(str, range(len(named)))) or (
        len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    ):
        return True
    cells = [row.fields[place] for row in below if len(row.fields) == len(names) for place in typed]
    if len(numbers) > 2 and cells and all(map(str.isdecimal, numbers)):
        rising = all(float(low) < float(high) for low, high in pairwise(numbers))
        if rising and not any(cell.lstrip("-").isdecimal() for cell in cells):
            return True
    return all(map(_YEAR.fullmatch, numbers)) and 2 * sum(map(bool, map(_YEAR.fullmatch, cells))) < len(cells)


def _below_titles(rows: list[Row]) -> int:
    """Return the header's place among the rows. A row is passed over only if a later one shows itself to be it."""
    lower = rows[len(rows) // 2 :]
    width = usual_width(lower)
    typed = _typed_columns(lower, width)

    def heads_values(number: int) -> bool:
        names = rows[number].fields
        words = all(
            _sort_of(names[place]) not in (sort, None) for place, sort in typed.items() if place or names[0]
        )
        return bool(typed) and (words or _are_labels(names, typed, rows[number + 1 :]))

    def is_above_data(number: int) -> bool:
        return (
            len(rows[number].fields) != width
            or not typed
            or heads_values(number)
            or _is_note(rows[number], width)
        )

    for number in takewhile(is_above_data, range(len(rows) - 1)):
        row, above = rows[number], rows[:number]
        if (
            not above
            or (width < 2 and not typed)
            or len(row.fields) != width
            or _problem(row.fields, rows[number + 1 :])
        ):
            continue
        set_apart = row.after_blank and not rows[number + 1].after_blank
        if all(_is_note(each, width) for each in above):
            padded = len(above[-1].fields) == width or above[-1].text.startswith("#")
            if heads_values(number) or (
                not typed and (set_apart or padded or (width > 2 and ", " not in row.text))
            ):
                return number
        elif heads_values(number) and (set_apart or (", " in above[-1].text and ", " not in row.text)):
            return number
    return 0


def _table_in(titles: list[Row]) -> str | None:
    """Refuse to pass over another table. A few rows of a word and a value are only notes."""
    for width, run in groupby(titles, lambda row: sum(map(bool, row.fields))):
        rows = [row for row in run if not row.text.startswith("#") and ", " not in row.text]
        if width > 1 and len(rows) > 2:
            has_keys = width == 2 and 0 not in _typed_columns(rows[1:], len(rows[0].fields))
            if not has_keys or (
                len(rows) > _MOST_NOTES and len({_sort_of(row.fields[1]) for row in rows[1:]}) == 1
            ):
                return f"has another table above it, from {rows[0].text!r:.200}"
    return None


def _is_note(row: Row, width: int) -> bool:
    """Whether a row is unlike the table's. R's header, which is one name short, is not a note."""
    filled = sum(map(bool, row.fields))
    if len(row.fields) == width:
        return filled == 1 and bool(row.fields[0]) and width > 1
    return filled < max(2, width - 1) or row.text.startswith("#") or ", " in row.text or ": " in row.text


def _problem(names: list[str], rows: list[Row]) -> str | None:
    alike = [row.fields for row in rows if len(row.fields) == len(names)]
    width = usual_width(rows)
    if width and sum(len(row.fields) == width for row in rows) > len(alike):
        return f"has {len(names)} fields where most rows have {width}"
    for place, name in enumerate(names):
        if place and not name and any(fields[place] for fields in alike):
            return f"gives column {place + 1} no name"
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        return f"has the name {repeated[0]!r} twice"
    return None


def _sign_of_data(top: Row, below: list[Row], placed: bool) -> str | None:
    names = top.fields
    typed = _typed_columns(below or [top], len(names))
    sorts = [_sort_of(names[place]) for place in typed]
    if any(sorts) and all(sort in (None, usual) for sort, usual in zip(sorts, typed.values(), strict=True)):
        whole = all(names[place].lstrip("-").isdecimal() for place in typed)
        if not (placed and whole) and not _are_labels(names, typed, below):
            return "looks like a row of data, since it has values such as those below it"
    if not typed and not placed:
        rows = [row.fields for row in below if len(row.fields) == len(names) and row.fields != names]
        for place, name in enumerate(names):
            if name and sum(fields[place] == name for fields in rows) > 1:
                return f"looks like a row of data, since {name!r} is also a value in its column"
            if _is_shaped_like(name, [fields[place] for fields in rows]):
                return f"looks like a row of data, since {name!r:.80} is like the values below it"
    return None


def _is_shaped_like(name: str, cells: list[str]) -> bool:
    """Whether a column's name and most of its cells have the same one of `_VALUE_SHAPES`."""
    if len(name) >= _LONGEST_SHAPED:
        return False
    return any(
        2 * sum(bool(shape.fullmatch(cell[:_LONGEST_SHAPED])) for cell in cells) > len(cells)
        for shape in _VALUE_SHAPES
        if shape.fullmatch(name)
    )
