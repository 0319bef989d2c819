"""Cutting a CSV file into parts of whole rows. A row belongs to the part in which it starts."""

from collections.abc import Iterator
from typing import Any

from feedline.io.files import BLOCK_BYTES, File, Stamp
from feedline.readers.tables.encodings import EncodedLines, start_of
from feedline.readers.tables.header import Header, Layout
from feedline_protocol.hashing import Indices

LONGEST_ROW = 1 << 26
_HEADER_BYTES = BLOCK_BYTES - 1


class CsvRows(EncodedLines):
    def __init__(self, files: list[File], layout: Layout, encoding: str, split_bytes: int) -> None:
        self.layout = layout
        super().__init__(files, encoding, split_bytes)

    def _use(self, files: list[File]) -> None:
        super()._use(files)
        # What this process has learnt, by file.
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
        if file.stamp not in self._headers:
            data, whole = start_of(file, _HEADER_BYTES)
            if (header := self.layout.header(data, self.text, file.path)) is None and not whole:
                for _ in zip(range(2), file.blocks(), strict=False):  # raises if damage is the cause
                    pass
                raise ValueError(
                    f"there is no header in the first {BLOCK_BYTES:,} bytes. Is this a CSV file?"
                )
            self._headers[file.stamp] = header
        return self._headers[file.stamp]

    def _lines(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        """The part's lines below the header."""
        if header := self.header(file):
            for data, first in super().whole_lines(file, part):
                if data := data[max(0, header.end - first) :]:
                    yield data, max(first, header.end)

    def _starts_inside(self, file: File, part: int) -> bool:
        """Whether a part's first line is inside quotes. It looks back only as far as it must."""
        known = self._inside.setdefault(file.stamp, {0: False})
        steps: list[tuple[bool, bool]] = []
        at = part
        while at not in known:
            step = False, True
            for data, _ in self._lines(file, at - 1):
                outcomes = self.layout.dialect.outcomes(data)
                step = outcomes[step[0]], outcomes[step[1]]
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
        dialect, inside = self.layout.dialect, self._starts_inside(file, part)
        begun: list[bytes] = []  # a row of this part, whose quote is open
        begun_at = 0
        for current in range(part, self.part_count(file)):
            for data, first in self._lines(file, current):
                after = dialect.outcomes(data)[inside]
                if not inside and not after:
                    yield data, first
                    continue
                edges = dialect.row_starts(data, inside).tolist() + [len(data)] * (not after)
                low, high = (edges[0], edges[-1]) if edges else (len(data), len(data))
                inside = after
                if begun:
                    begun.append(data[:low])
                    if sum(map(len, begun)) > LONGEST_ROW:
                        raise ValueError(
                            f"the row at byte {begun_at} is over the limit of {LONGEST_ROW:,} bytes. "
                            "If quotes are ordinary characters in this file, set quote=None."
                        )
                    if not edges:
                        continue
                    yield b"".join(begun), begun_at
                    if current > part:
                        return
                if high > low:
                    yield data[low:high], first + low
                begun, begun_at = [data[high:]] * (high < len(data)), first + high
            if not begun:
                return
        if begun:
            yield b"".join(begun), begun_at

    def record_starts(self, data: bytes) -> Indices:
        return self.layout.dialect.row_starts(data)

    def holds_record(self, data: bytes, starts: Indices) -> Any:
        return self.layout.dialect.filled(data, starts)
