"""Settles a CSV file's dialect from its first lines. CleverCSV finds the delimiter."""

import re
from collections import Counter

from feedline.readers.tables.dialect import Dialect, SpacedDialect
from feedline.readers.tables.header import SEPARATOR_LINE, is_number, rows_in, usual_width
from feedline_protocol.errors import PipelineError

_DELIMITERS = ",;\t|"
_LINES_SNIFFED, _CHARACTERS_SNIFFED = 50, 1 << 14


def sniffed_delimiter(data: bytes, default: str, quote: str | None, path: str) -> str:
    if stated := SEPARATOR_LINE.match(data):
        return stated[1].decode()
    rows = rows_in(data, 0, Dialect(default, quote))[:_LINES_SNIFFED]
    text = "\n".join(row.text for row in rows)[:_CHARACTERS_SNIFFED]
    others = [each for each in _DELIMITERS if each != default and each != quote and each in text]
    widths = {each: _widths(data, Dialect(each, quote)) for each in (default, *others)}
    even = [each for each, found in widths.items() if len(found) == 1 and 1 not in found]
    if not others or even == [default]:
        if default not in text:
            _refuse_spaces(text.split("\n"), path)
        return default
    from clevercsv import Detector

    dialect = Detector().detect(text, delimiters=[default, *others])
    found: str = dialect.delimiter if dialect and dialect.delimiter else default
    if found == "," and found in even and (rivals := {";", "\t"}.intersection(even)):
        raise PipelineError(
            f"{path} could be separated by ',' or by {min(rivals)!r}: it starts with {rows[0].text!r:.200}. "
            "Set delimiter=."
        )
    if even and found not in even:
        return even[0]
    lower_half = rows_in(data, 0, Dialect(found, quote))
    return found if usual_width(lower_half[len(lower_half) // 2 :]) > 1 else default


def _widths(data: bytes, dialect: Dialect) -> Counter[int]:
    return Counter(len(row.fields) or 1 for row in rows_in(data, 0, dialect))


def _refuse_spaces(lines: list[str], path: str) -> None:
    """Refuse a table that spaces separate. One column of phrases seldom has equal word counts and a number in each."""
    words = list(map(str.split, lines))
    is_grid = len(words) > 1 and len(words[0]) > 1 and len(set(map(len, words))) == 1
    if is_grid and all(any(map(is_number, line)) for line in words[1:]):
        raise PipelineError(
            f"{path} may be separated by spaces: it has the line {lines[1]!r:.200}. Set delimiter=' ', "
            "or delimiter=',' if it is one column."
        )


def has_stray_quotes(data: bytes, dialect: Dialect) -> bool:
    """Whether a file of tabs does no quoting: its lines are whole rows, which its quotes would break or merge."""
    if dialect.delimiter != "\t" or b'"' not in data:
        return False
    starts, well_quoted = dialect.scan(data)
    tabs = {line.count(b"\t") for line in data.split(b"\n") if line.strip()}
    return (
        len(tabs) == 1 and 0 not in tabs and (not well_quoted or len(starts) < data.count(b"\n", 0, -1) + 1)
    )


def with_spaces(data: bytes, dialect: Dialect) -> Dialect:
    """Return a dialect that drops the spaces around fields, if one follows each delimiter of the table's rows."""
    if dialect.delimiter == " ":
        return dialect
    spaced = SpacedDialect(dialect.delimiter, dialect.quote)
    rows = rows_in(data, 0, spaced)
    width, delimiter = usual_width(rows), re.escape(dialect.delimiter)
    text = "\n".join(row.text for row in rows if len(row.fields) == width)
    if dialect.quote:
        text = re.sub("{0}[^{0}]*{0}".format(re.escape(dialect.quote)), " x", text)
    tight = re.search(f"{delimiter}[^ \n{delimiter}]", text)
    return spaced if dialect.delimiter + " " in text and not tight else dialect
