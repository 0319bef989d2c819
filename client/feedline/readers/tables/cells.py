"""Converts the text of CSV cells to values. `Cells.value` is the rule; `Cells.column` is its fast form."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.readers.tables.rows import EXACT_IN_FLOAT, MISSING
from feedline_protocol.elements.collate import objects

TEXT = "str"
UNSEEN = "unseen"  # the kind of a column whose sample has only empty cells
_TRUTHS = {
    spelling(str(truth)): np.bool_(truth)
    for truth in (True, False)
    for spelling in (str, str.lower, str.upper)
}
_WHOLE = re.compile(r"-?(?:0|[1-9][0-9]{0,77})")
# A leading zero, or a plus before digits alone, marks a code such as a postcode or a phone number.
_REAL = re.compile(
    r"(?!\+?[0-9]+\Z|-[0-9]+\Z)[-+]?(?:(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_SWAP_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Cells:
    """How the cells of one column are converted."""

    name: str
    kind: str = UNSEEN  # or TEXT, or a numpy dtype's name
    #: Whether the user gave the kind. A value of another kind then fails its row.
    stated: bool = False
    nulls: tuple[str, ...] | None = None
    decimal: str = "."

    def value(self, text: str) -> Any:
        if self.nulls and text in self.nulls:
            return None
        if self.kind == TEXT:
            return text
        word = text.strip(" \t")
        if not word or (self.nulls is None and self.kind != UNSEEN and word in MISSING):
            return None
        if self.decimal != ".":
            word = word.translate(_SWAP_MARKS)
        if self.stated:
            return self._as_stated(word, text)
        if _WHOLE.fullmatch(word):
            number = int(word)
            if self.kind == "float64" and abs(number) <= EXACT_IN_FLOAT:
                return np.float64(word)
            return np.int64(number) if -(1 << 63) <= number < 1 << 63 else number
        if (_REAL.fullmatch(word) and math.isfinite(float(word))) or _NOT_FINITE.fullmatch(word):
            return np.float64(word)
        return _TRUTHS.get(word, text)

    def _as_stated(self, word: str, text: str) -> Any:
        with suppress(ValueError, OverflowError, KeyError, FloatingPointError), np.errstate(over="raise"):
            if self.kind == "bool":
                return _TRUTHS[{"0": "false", "1": "true"}.get(word, word)]
            dtype = np.dtype(self.kind)
            return dtype.type(float(word) if dtype.kind == "f" else int(word.removesuffix(".0")))
        raise ValueError(
            f"the column {self.name!r} holds {text!r:.80}, which is not {self.kind}. "
            "Change column_types=, or add it to null_values=."
        )

    def column(self, texts: Any) -> Any:
        """Convert an Arrow array of strings to a column for `table_of`."""
        if not (self.nulls and pc.any(pc.is_in(texts, pa.array(self.nulls))).as_py()):
            if self.kind == TEXT:
                return texts.to_numpy(zero_copy_only=False, writable=True)
            if (numbers := self._plain_numbers(texts)) is not None:
                return numbers
        distinct = texts.dictionary_encode()
        values = list(map(self.value, distinct.dictionary.to_pylist()))
        kinds, places = set(map(type, values)), distinct.indices.to_numpy()
        if kinds <= {str, type(None)}:
            return objects(values)[places]
        if len(kinds) == 1 and int not in kinds:
            return np.array(values)[places]
        return objects(values)[places].tolist()

    def _plain_numbers(self, texts: Any) -> Any:
        """Convert with Arrow, if all of the texts are numbers on which it agrees with `value`."""
        if self.kind in (UNSEEN, "bool", "float16") or self.decimal != ".":
            return None
        dtype = np.dtype(self.kind)
        try:
            numbers = texts.cast(pa.float64() if dtype.kind == "f" else pa.from_numpy_dtype(dtype))
        except pa.ArrowInvalid:
            return None
        numbers = numbers.to_numpy()
        if (dtype.kind == "f" and not np.abs(numbers).max() < EXACT_IN_FLOAT) or _has_code(texts):
            return None
        return numbers.astype(dtype)

    def kind_of(self, texts: Any) -> str:
        """Return the narrowest kind that holds a sample of the column exactly."""
        for kind in ("int64", "float64"):
            if len(texts) and Cells(self.name, kind, decimal=self.decimal)._plain_numbers(texts) is not None:
                return kind if not self.nulls else self._kind_by_value(texts)
        return self._kind_by_value(texts)

    def first_non_number(self, texts: Any) -> str | None:
        """Return the first value that makes text of a sample of mostly numbers. Codes such as 007 do not count."""
        shaped = pc.match_substring_regex(texts, r"^\s*[-+]?[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?\s*$")
        if 2 * shaped.true_count <= len(texts):
            return None
        odd = (text for text in texts.unique().to_pylist() if type(self.value(text)) is str)
        words = (text for text in odd if text.strip(" \t") not in MISSING)
        return next((text for text in words if not text.strip().lstrip("+-").isdecimal()), None)

    def _kind_by_value(self, texts: Any) -> str:
        kinds, words = set[type](), False
        for text in texts.unique().to_pylist():
            value = self.value(text)
            if type(value) is str and self.nulls is None and text.strip(" \t") in MISSING:
                words = True
            elif type(value) is str:
                return TEXT
            elif value is not None:
                kinds.add(type(value))
        if not kinds:
            return TEXT if words else UNSEEN
        if np.bool_ in kinds:
            return "bool" if len(kinds) == 1 else TEXT
        return "float64" if np.float64 in kinds else "int64"


def _has_code(numbers: Any) -> bool:
    """Whether any of some numerals starts with a plus, or with a zero before anything but a point."""
    _, offsets, data = numbers.buffers()
    edges = np.frombuffer(offsets, np.int32, len(numbers) + 1, 4 * numbers.offset)
    codes = np.frombuffer(data, np.uint8)
    firsts = edges[:-1] + (codes[edges[:-1]] == ord("-"))
    leading = codes[firsts]
    zeros = firsts[(leading == ord("0")) & (firsts + 1 < edges[1:])]
    return bool((leading == ord("+")).any() or (codes[zeros + 1] != ord(".")).any())
