"""Converts the text of CSV cells to values. `Cells.value` is the rule; `Cells.column` is its fast form."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.readers.tables.arrow_values import column_of
from feedline.readers.tables.rows import EXACT_IN_FLOAT, MISSING
from feedline_protocol.elements.collate import objects
from feedline_protocol.elements.lazy import Nullable, Objects

TEXT = "str"
UNSEEN = "unseen"  # the kind of a column whose sample has only empty cells
UNKNOWN_MARK = ""  # the decimal mark of a column in which 1.250 could be either number
_SPACES = " \xa0\u202f"
_BOOLEANS = {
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
_MARKED = re.compile(rf"[-+]?[0-9]+([.,'{_SPACES}][0-9]+)+")
_SWAP_MARKS, _NO_MARKS = str.maketrans(",.", ".,"), str.maketrans(".", ",")


@dataclass(frozen=True)
class Cells:
    """How the cells of one column are converted."""

    name: str
    kind: str = UNSEEN  # or TEXT, or a numpy dtype's name
    #: Whether the user gave the kind. A number of another kind then fails its row too.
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
        word = self.without_marks(word)
        if self.stated:
            return self._as_stated(word, text)
        value = self._as_inferred(word, text)
        if self.kind != UNSEEN and (type(value) is str or (type(value) is np.bool_) != (self.kind == "bool")):
            marks = "set thousands= or decimal=, " if _MARKED.fullmatch(text.strip()) else ""
            raise ValueError(
                f"the column {self.name!r} holds {text!r:.80} among {'truths' if self.kind == 'bool' else 'numbers'}. "
                f"Add it to null_values=, {marks}drop such rows with ignore_errors(), or read the column as text with "
                f"column_types={{{self.name!r}: str}}."
            )
        return value

    def without_marks(self, word: str) -> str:
        """Return a number as Python writes it."""
        return word if self.decimal == "." else word.translate(_SWAP_MARKS if self.decimal else _NO_MARKS)

    def _as_inferred(self, word: str, text: str) -> Any:
        if _WHOLE.fullmatch(word):
            number = int(word)
            if self.kind == "float64" and abs(number) <= EXACT_IN_FLOAT:
                return np.float64(word)
            return np.int64(number) if -(1 << 63) <= number < 1 << 63 else number
        if (_REAL.fullmatch(word) and math.isfinite(float(word))) or _NOT_FINITE.fullmatch(word):
            return np.float64(word)
        return _BOOLEANS.get(word, text)

    def _as_stated(self, word: str, text: str) -> Any:
        with suppress(ValueError, OverflowError, KeyError, FloatingPointError), np.errstate(over="raise"):
            if self.kind == "bool":
                return _BOOLEANS[{"0": "false", "1": "true"}.get(word, word)]
            dtype = np.dtype(self.kind)
            return dtype.type(float(word) if dtype.kind == "f" else int(word.removesuffix(".0")))
        raise ValueError(
            f"the column {self.name!r} holds {text!r:.80}, which is not {self.kind}. "
            "Change column_types=, or add it to null_values=."
        )

    def column(self, texts: Any) -> Any:
        """Convert an Arrow array of strings to a leaf of `Columns`."""
        if self.kind == TEXT:
            nulls: Collection[str] = self.nulls or ()
        else:
            nulls = MISSING if self.nulls is None else (*self.nulls, "")
        gaps = pc.is_in(texts, pa.array(nulls, pa.string()))
        if self.kind == TEXT:
            return column_of(pc.if_else(gaps, None, texts) if gaps.true_count else texts)
        numbers = self._plain_numbers(pc.if_else(gaps, "0", texts) if gaps.true_count else texts)
        if numbers is not None:
            return Nullable(numbers, ~gaps.to_numpy(zero_copy_only=False)) if gaps.true_count else numbers
        distinct = texts.dictionary_encode()
        values = list(map(self.value, distinct.dictionary.to_pylist()))
        kinds, places = set(map(type, values)), distinct.indices.to_numpy()
        if len(kinds) == 1 and issubclass(kinds.pop(), np.generic):
            return np.array(values)[places]
        return Objects(objects(values)[places].tolist())

    def _plain_numbers(self, texts: Any) -> Any:
        """Convert with Arrow, if all of the texts are numbers on which it agrees with `value`."""
        if self.kind in (UNSEEN, "bool", "float16") or self.decimal == UNKNOWN_MARK:
            return None
        if self.decimal == "," and pc.match_substring(texts, ".").true_count:
            return None
        texts = texts if self.decimal == "." else pc.replace_substring(texts, ",", ".")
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


@dataclass(frozen=True)
class GroupedCells(Cells):
    """The cells of a column whose numbers may have a mark between groups of digits."""

    thousands: str = ","

    def without_marks(self, word: str) -> str:
        if grouped := re.match(rf"{grouped_digits(self.thousands)}(?![0-9])", word):
            word = re.sub("[^-0-9]", "", grouped[0]) + word[grouped.end() :]
        return super().without_marks(word)


def grouped_digits(mark: str) -> str:
    """Return a pattern for 1,250,000, and for 12,50,000 as India writes it."""
    marks, inner = _SPACES if mark == " " else mark, "2,3" if mark == "," else "3"
    return f"-?[1-9][0-9]{{0,2}}([{marks}][0-9]{{{inner}}})*[{marks}][0-9]{{3}}"


def _has_code(numbers: Any) -> bool:
    """Whether any of some numerals starts with a plus, or with a zero before anything but a point."""
    _, offsets, data = numbers.buffers()
    edges = np.frombuffer(offsets, np.int32, len(numbers) + 1, 4 * numbers.offset)
    codes = np.frombuffer(data, np.uint8)
    firsts = edges[:-1] + (codes[edges[:-1]] == ord("-"))
    leading = codes[firsts]
    zeros = firsts[(leading == ord("0")) & (firsts + 1 < edges[1:])]
    return bool((leading == ord("+")).any() or (codes[zeros + 1] != ord(".")).any())
