"""Files of records that all have one length, between a header and a footer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.sources.files import BLOCK_BYTES, File
from feedline.sources.records import SpannedRecords
from feedline_protocol.hashing import Indices
from feedline_protocol.specs import TensorSpec


class FixedLengthRecords(SpannedRecords):
    """What is left over before the footer counts as one bad record."""

    def __init__(
        self, files: list[File], length: int, header: int, footer: int, split_bytes: int = BLOCK_BYTES
    ) -> None:
        self.record_bytes, self.header, self.footer = length, header, footer
        self._part_bytes = max(1, split_bytes // length) * length
        super().__init__(files)

    def _body(self, file: File) -> int:
        return file.size - self.header - self.footer

    def part_count(self, file: File) -> int:
        streamed = file.compressed or file.remote
        return 1 if streamed or self._body(file) < 0 else -(-self._body(file) // self._part_bytes)

    def _range(self, file: File, part: int) -> tuple[int, int]:
        start = self.header + part * self._part_bytes
        return start, min(start + self._part_bytes, file.size - self.footer)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        if file.compressed or file.remote:
            yield from self._stream(file)
        elif self._body(file) < 0:
            yield np.zeros(1, np.int64), [self._too_short(file.size)]
        else:
            start, stop = self._range(file, part)
            with file.open_raw() as raw:
                raw.seek(start)
                yield self._records(raw.read(stop - start), start)

    def _stream(self, file: File) -> Iterator[tuple[Indices, list[Any]]]:
        held, position, size = bytearray(), self.header, 0
        for block in file.blocks():
            held += block[max(0, self.header - size) :]
            size += len(block)
            # The last bytes so far may be the footer.
            if (ready := (len(held) - self.footer) // self.record_bytes * self.record_bytes) > 0:
                yield self._records(bytes(held[:ready]), position)
                del held[:ready]
                position += ready
        if size < self.header + self.footer:
            yield np.zeros(1, np.int64), [self._too_short(size)]
        elif rest := held[: len(held) - self.footer]:
            yield self._records(bytes(rest), position)

    def _records(self, data: bytes, position: int) -> tuple[Indices, list[Any]]:
        length = self.record_bytes
        records: list[Any] = [data[at : at + length] for at in range(0, len(data), length)]
        if rest := len(data) % length:
            records[-1] = self._partial(rest)
        return np.arange(position, position + len(data), length), records

    def find_spans(self, file: File, part: int) -> Indices:
        if self._body(file) < 0:
            return np.zeros((1, 2), np.int64)
        start, stop = self._range(file, part)
        starts = np.arange(start, stop, self.record_bytes)
        return np.stack([starts, np.diff(starts, append=stop)], axis=1)

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        if len(data) < self.record_bytes:
            raise self._partial(len(data)) if data else self._too_short(file.size)
        return data

    def _partial(self, length: int) -> ValueError:
        return ValueError(
            f"the last record has {length:,} of its {self.record_bytes:,} bytes. "
            "Check record_bytes, header_bytes and footer_bytes."
        )

    def _too_short(self, size: int) -> ValueError:
        return ValueError(
            f"the file holds {size:,} bytes, fewer than its header and footer "
            f"({self.header:,} and {self.footer:,}). Check header_bytes and footer_bytes."
        )

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)
