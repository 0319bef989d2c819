"""Lines by tf.data's rules: bytes, with a byte order mark kept and every CR deleted."""

from typing import Any

from feedline.sources.files import File
from feedline.sources.lines import Lines
from feedline_protocol.hashing import Indices
from feedline_protocol.specs import TensorSpec


class ByteLines(Lines):
    drops_mark = False
    refuses_utf16 = False

    def decode_lines(self, data: bytes, file: File, positions: Indices) -> tuple[Indices, list[Any]]:
        lines = data.replace(b"\r", b"").split(b"\n")
        if not lines[-1]:
            lines.pop()
        return positions[: len(lines)], lines

    def holds_record(self, data: bytes, starts: Indices) -> slice:
        # CRs alone after the last newline are not a line.
        return slice(None if data[starts[-1] :].strip(b"\r") else -1)

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        return data.replace(b"\r", b"").removesuffix(b"\n")

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)
