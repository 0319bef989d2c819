"""CSV's syntax: where rows end, and a row's fields.

A quote opens only at the start of a field. So a run of quotes of even length changes nothing; an odd one
after a delimiter or a newline flips between inside and outside; and any other odd one leaves the text
outside quotes, whatever came before. That last kind lets a reader start in the middle of a file.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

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
    #: The characters that are dropped around a field.
    spaces: ClassVar[str] = ""

    def _runs(self, data: bytes, inside: bool) -> _Runs:
        if not self.quote or self.quote.encode() not in data:
            return _Runs(np.empty(0, np.int64), np.empty(0, bool), np.array([inside]))
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == ord(self.quote))
        apart = np.diff(quotes) > 1
        starts, stops = quotes[np.append(True, apart)], quotes[np.append(apart, True)] + 1
        before = self._neighbours(codes, starts - 1, -1)
        opening = (before == ord(self.delimiter)) | (before == _LF)
        odd = ((stops - starts) & 1).astype(bool)
        flips = np.cumsum(odd & opening) + inside
        since_reset = flips - np.maximum.accumulate(flips * (odd & ~opening))
        return _Runs(stops, opening, np.append(inside, (since_reset & 1).astype(bool)))

    def _neighbours(self, codes: Any, places: Indices, step: int) -> Any:
        """Return the bytes at `places` beside quotes, with LF for what lies beyond the data."""
        return np.where((places < 0) | (places >= len(codes)), _LF, codes[places.clip(0, len(codes) - 1)])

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
        after = self._neighbours(np.frombuffer(data, np.uint8), closing, 1)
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
            found = row.split(self.delimiter)
            return [field.strip(" ") for field in found] if self.spaces else found
        found, at, pattern = [], 0, _field_pattern(quote, self.delimiter, self.spaces)
        while match := pattern.match(row, at):
            quoted, bare, end = match.groups()
            found.append(bare.strip(self.spaces) if quoted is None else quoted.replace(quote * 2, quote))
            if end is not None:
                return found
            at = match.end()
        lines = row.count("\n") + 1
        extent = f", and takes {lines:,} lines with it" if lines > 1 else ""
        raise ValueError(
            f"the quote that opens {row[at : at + 40]!r} is not closed at the end of a field{extent}. "
            "If quotes are ordinary characters in this file, set quote=None."
        )


class SpacedDialect(Dialect):
    """A dialect as people type it, with spaces around the fields."""

    spaces = " "

    def _neighbours(self, codes: Any, places: Indices, step: int) -> Any:
        others = np.concatenate([[-1], np.flatnonzero(codes != ord(" ")), [len(codes)]])
        nearest = others.searchsorted(places) if step > 0 else others.searchsorted(places, "right") - 1
        return super()._neighbours(codes, others[nearest], step)


@cache
def _field_pattern(quote: str, delimiter: str, spaces: str) -> re.Pattern[str]:
    quote, delimiter, gap = re.escape(quote), re.escape(delimiter), spaces and f"[{spaces}]*+"
    quoted = f"{quote}((?:[^{quote}]++|{quote}{quote})*+){quote}{gap}"
    return re.compile(f"{gap}(?:{quoted}|(?!{quote})([^{delimiter}]*+))(?:{delimiter}|(\\Z))")


def has_lone_return(data: bytes) -> bool:
    if b"\r" not in data:
        return False
    codes = np.frombuffer(data, np.uint8)
    after = codes[1:][codes[:-1] == _CR]
    return bool(((after != _LF) & (after != _CR)).any())
