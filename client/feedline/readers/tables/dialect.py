"""CSV's syntax: where rows end, and a row's fields.

A quote opens only at the start of a field. So a run of quotes of even length changes nothing; an odd one
after a delimiter or a newline flips between inside and outside; and any other odd one leaves the text
outside quotes, whatever came before. That last kind lets a reader start in the middle of a file.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.readers.lines import line_starts
from feedline_protocol.hashing import Indices

_LF, _CR = b"\n\r"
_TAIL_BYTES = 1 << 12


class _Runs(NamedTuple):
    """The runs of consecutive quotes in some data."""

    stops: Indices
    opening: NDArray[np.bool_]  # whether each follows a delimiter or a newline
    inside: NDArray[np.bool_]  # before each, and then after the last


@dataclass(frozen=True)
class Dialect:
    """A delimiter and a quote. The `data` that a method takes must begin at the start of a line."""

    delimiter: str = ","
    quote: str | None = '"'

    def _runs(self, data: bytes, inside: bool) -> _Runs:
        if not self.quote or self.quote.encode() not in data:
            return _Runs(np.empty(0, np.int64), np.empty(0, bool), np.array([inside]))
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == ord(self.quote))
        apart = np.diff(quotes) > 1
        starts, stops = quotes[np.append(True, apart)], quotes[np.append(apart, True)] + 1
        before = codes[starts - 1]
        opening = (before == ord(self.delimiter)) | (before == _LF) | (starts == 0)
        odd = ((stops - starts) & 1).astype(bool)
        flips = np.cumsum(odd & opening) + inside
        since_reset = flips - np.maximum.accumulate(flips * (odd & ~opening))
        return _Runs(stops, opening, np.append(inside, (since_reset & 1).astype(bool)))

    def ends_inside(self, data: bytes) -> tuple[bool, bool]:
        """Whether `data` ends inside quotes if it starts outside them, and if it starts inside."""
        last = data.rfind(self.quote.encode()) if self.quote else -1
        if last < 0:
            return False, True
        tail = data[data.rfind(b"\n", 0, max(0, last - _TAIL_BYTES)) + 1 : last + 1]
        for part in (tail, data):
            found = bool(self._runs(part, False).inside[-1]), bool(self._runs(part, True).inside[-1])
            if found[0] == found[1]:
                break
        return found

    def row_starts(self, data: bytes, inside: bool = False) -> Indices:
        return self.scan(data, inside)[0]

    def scan(self, data: bytes, inside: bool = False) -> tuple[Indices, bool]:
        """Return where rows start, and whether all quotes are closed, each at the end of its field."""
        starts, runs = line_starts(data), self._runs(data, inside)
        if not len(runs.stops):
            return starts[: 0 if inside else None], not inside
        closing = runs.stops[(runs.inside[:-1] | runs.opening) & ~runs.inside[1:]]
        after = np.frombuffer(data, np.uint8)[closing[closing < len(data)]]
        well_quoted = ((after == ord(self.delimiter)) | (after == _LF) | (after == _CR)).all()
        outside = ~runs.inside[np.searchsorted(runs.stops, starts, "right")]
        return starts[outside], bool(well_quoted and not runs.inside[-1])

    def filled(self, data: bytes, starts: Indices) -> Any:
        """Return a mask of the rows that are not blank. A spreadsheet saves a blank row as delimiters alone."""
        content = np.ones(256, bool)
        content[list(f" \t\r\n{self.delimiter}".encode())] = False
        codes = np.frombuffer(data, np.uint8)
        found = content[codes[starts]]
        return found if found.all() else np.logical_or.reduceat(content[codes], starts)

    def fields(self, row: str) -> list[str]:
        row, quote = row.rstrip("\r\n"), self.quote
        if not quote or quote not in row:
            return row.split(self.delimiter)
        found, at, pattern = [], 0, _field_pattern(quote, self.delimiter)
        while match := pattern.match(row, at):
            quoted, bare, end = match.groups()
            found.append(bare if quoted is None else quoted.replace(quote * 2, quote))
            if end is not None:
                return found
            at = match.end()
        lines = row.count("\n") + 1
        raise ValueError(
            f"the quote that opens {row[at : at + 40]!r} is not closed at the end of a field"
            + f", and takes {lines:,} lines with it" * (lines > 1)
            + ". If quotes are ordinary characters in this file, set quote=None."
        )


@cache
def _field_pattern(quote: str, delimiter: str) -> re.Pattern[str]:
    quote, delimiter = re.escape(quote), re.escape(delimiter)
    quoted = f"{quote}((?:[^{quote}]++|{quote}{quote})*+){quote}"
    return re.compile(f"(?:{quoted}|(?!{quote})([^{delimiter}]*+))(?:{delimiter}|(\\Z))")


def has_lone_return(data: bytes) -> bool:
    if b"\r" not in data:
        return False
    codes = np.frombuffer(data, np.uint8)
    after = codes[1:][codes[:-1] == _CR]
    return bool(((after != _LF) & (after != _CR)).any())
