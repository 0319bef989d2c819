"""JSON Lines and JSON arrays. Each line is parsed alone, so a row's types never depend on its neighbours."""

import codecs
import json
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.io.files import BLOCK_BYTES, File
from feedline.readers.lines import Rewrite
from feedline.readers.tables import json_array
from feedline.readers.tables.rows import (
    DEEPEST,
    EXACT_IN_FLOAT,
    as_value,
    for_sampling,
    nearest,
    require_columns,
    start_of,
    too_deep,
)
from feedline.readers.text import EncodedLines
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_BLANK = b" \t\r\n"
_parse = json.JSONDecoder().raw_decode


class JsonLines(EncodedLines):
    def __init__(
        self,
        files: list[File],
        columns: tuple[str, ...] | None = None,
        encoding: str = "utf-8",
        split_bytes: int = BLOCK_BYTES,
    ) -> None:
        self.columns = columns
        super().__init__(files, encoding, split_bytes)

    def rewrite_for(self, start: bytes) -> Rewrite | None:
        return json_array.as_lines if json_array.is_array(start) else super().rewrite_for(start)

    def rewritten_span(self, data: bytes, rewrite: Rewrite) -> bytes:
        if rewrite is json_array.as_lines:
            return json_array.as_line(data)
        return super().rewritten_span(data, rewrite)

    def holds_record(self, data: bytes, starts: Indices) -> Any:
        holds = np.frombuffer(data, np.uint8)[starts] > ord(" ")
        stops = np.append(starts[1:], len(data))
        for line in np.flatnonzero(~holds).tolist():
            holds[line] = bool(data[starts[line] : stops[line]].strip(_BLANK))
        return holds

    def decode_lines(self, data: bytes, file: File, first: int) -> tuple[Indices, list[Any]]:
        # Splitting is about a tenth quicker than the base class's slicing.
        rows: list[Any] = []
        for line in data.split(b"\n"):
            if line := line.strip(_BLANK):
                try:
                    rows.append(self._row(line))
                except ValueError as error:
                    rows.append(error)
        starts = self.record_starts(data)
        return first + starts[self.holds_record(data, starts)], rows

    def decode_span(self, data: bytes, file: File, position: int) -> dict[str, Any]:
        return self._row(data.strip(_BLANK))

    def _row(self, line: bytes) -> dict[str, Any]:
        text = self.text(line)
        row = _object(text)
        if self.columns:
            row = {name: row.get(name) for name in self.columns}
        return _with_arrays(row, 1) if "[" in text or text.count("{") > DEEPEST else row

    def check_start(self) -> None:
        """Refuse a JSON document that is one object, and a column's name that looks like a typo."""
        file, size = self.files[0], BLOCK_BYTES // 4
        self.files[0] = file = for_sampling(file, size)
        data, whole = start_of(self.blocks(file), size)
        lines = data.removeprefix(codecs.BOM_UTF8).strip(_BLANK).split(b"\n")
        if lines[0].strip() in (b"[", b"{"):
            raise PipelineError(
                f"{file.path} starts with {lines[0].strip().decode()!r}, like one JSON document. read_jsonl needs an "
                "object on each line, or one array of objects. `jq '.data'` takes the array from a key `data`."
            )
        if self.columns:
            known: dict[str, Any] = {}
            for line in lines:
                with suppress(ValueError):
                    known |= _object(self.text(line.strip(_BLANK)))
            # Unless the sample is all the data, a later row may be the first to have a key.
            certain = whole and len(self.files) == 1
            others = known.keys() - set(self.columns)
            if known:
                require_columns([n for n in self.columns if certain or nearest(n, others)], known, file.path)


def _object(text: str) -> dict[str, Any]:
    try:
        row, end = _parse(text.removeprefix("\ufeff"))  # Joined files keep their byte order marks.
    except RecursionError:
        raise too_deep("the row") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"the line is not JSON: {error.msg}, at column {error.colno} of {text!r:.80}"
        ) from None
    if type(row) is not dict or end != len(text.removeprefix("\ufeff")):
        raise ValueError(f"each line must hold one JSON object, but this one is {text!r:.80}")
    return row


def _with_arrays(value: Any, depth: int) -> Any:
    """Make an array of each list of numbers."""
    if depth > DEEPEST:
        raise too_deep("the row")
    if type(value) is dict:
        for key, part in value.items():
            if type(part) in (dict, list):
                value[key] = _with_arrays(part, depth + 1)
        return value
    kinds = set(map(type, value))
    if dict in kinds or list in kinds:
        parts = [_with_arrays(part, depth + 1) if type(part) in (dict, list) else part for part in value]
        if kinds == {list}:
            return _stacked(parts)
        return as_value(parts) if list in kinds else parts
    if kinds in ({float}, {bool}):
        return np.array(value)
    if kinds == {int}:
        with suppress(OverflowError):
            return np.array(value, np.int64)
    if kinds == {int, float} and all(abs(n) <= EXACT_IN_FLOAT for n in value if type(n) is int):
        return np.array(value, np.float64)
    return value


def _stacked(parts: list[Any]) -> Any:
    """Stack arrays of one shape, unless that would round an integer or turn a bool into a number."""
    if any(type(part) is not np.ndarray or part.shape != parts[0].shape for part in parts):
        return as_value(parts)
    kinds = {part.dtype.kind for part in parts}
    exact = len(kinds) == 1 or (
        "b" not in kinds
        and all(
            p.min() >= -EXACT_IN_FLOAT and p.max() <= EXACT_IN_FLOAT for p in parts if p.dtype.kind == "i"
        )
    )
    return np.array(parts) if exact else as_value(parts)
