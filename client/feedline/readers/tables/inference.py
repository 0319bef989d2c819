"""Finds the columns of a CSV sample that are numbers in spite of a few odd cells, and how they write them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from feedline.readers.tables.cells import TEXT, UNKNOWN_MARK, Cells, GroupedCells, grouped_digits
from feedline.readers.tables.rows import MISSING

_WHOLE = r"-?(0|[1-9]\d*)"
_SPECIAL = r"(?i:[-+]?(nan|inf|infinity))|[-+]?\d+[eE][-+]?\d+"
_SPREADSHEET_ERROR = r"#[^#\s]+[!?]|#N/?[AVD]|#+|Err:\d+"
_CODE = r"-?0\d+|\+\d+"
_LIST = r"\d+(,\d+){2,}"
_IP_ADDRESS = r"\.".join([r"(1?\d?\d|2[0-4]\d|25[0-5])"] * 4)
# A part of a colour, such as 255,128,100, or of a version, such as 1.100.200.
_SMALL_GROUP = r"(1\d\d|2[0-4]\d|25[0-5])"
# Each is a thousands mark, and a decimal mark.
_GROUPINGS = ((",", "."), (".", ","), (" ", ","), (" ", "."), ("'", "."))
# With more words than both of these, a column holds identifiers of which many are numbers.
_MOST_WORDS, _MOST_WORD_SHARE = 3, 0.05


class _Style(NamedTuple):
    """How a column's own cells show its numbers to be written."""

    decimal: str | None = None
    thousands: str | None = None
    #: Whether it has cells such as 1.250, and no others with a mark.
    in_doubt: bool = False


def _fraction(mark: str) -> str:
    return rf"[-+]?((0|[1-9]\d*)[{mark}]\d*|[{mark}]\d+)([eE][-+]?\d+)?"


def _matches(texts: Any, pattern: str) -> Any:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _count(texts: Any, pattern: str) -> int:
    return int(_matches(texts, pattern).true_count)


def _present(cells: Cells, sample: Any) -> Any:
    texts = pc.utf8_trim(sample, " \t")
    return texts.filter(
        pc.invert(pc.is_in(texts, pa.array([*(MISSING if cells.nulls is None else cells.nulls), ""])))
    )


def _holds_numbers(texts: Any) -> bool:
    """Whether a column that is not all numbers is mostly so."""
    if not _count(texts[:1000], r"[-+]?[\d.,].*") or _count(texts, _CODE):
        return False
    if 2 * _count(texts, _IP_ADDRESS) > len(texts):
        return False
    grouped = "|".join(rf"{grouped_digits(mark)}([{point}]\d+)?" for mark, point in _GROUPINGS)
    # Where some cells are lists such as 4,7,9, a cell such as 8,20 is one too.
    has_lists = _count(texts.filter(pc.invert(_matches(texts, grouped_digits(",")))), _LIST)
    shapes = [_WHOLE, _SPECIAL, _fraction("."), *(() if has_lists else (_fraction(","), grouped))]
    is_number = _matches(texts, "|".join(shapes))
    numbers = texts.filter(is_number)
    words = texts.filter(pc.invert(pc.or_(is_number, _matches(texts, _SPREADSHEET_ERROR))))
    kinds = len(words.unique())
    if not len(numbers) or (
        kinds > _MOST_WORDS and len(words) > max(_MOST_WORDS + 1, _MOST_WORD_SHARE * len(texts))
    ):
        return False
    return 2 * len(words) < len(texts) or len(numbers.unique()) >= 10 * kinds


def _style(texts: Any) -> _Style:
    proofs = {}
    for mark, point in _GROUPINGS:
        digits = grouped_digits(mark)
        # Groups of digits with spaces may be a telephone number, unless a fraction follows.
        in_doubt = rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}|([1-9]\d?|{_SMALL_GROUP})([{mark}]{_SMALL_GROUP})+"
        several = _count(texts, digits) - _count(texts, in_doubt) if mark != " " else 0
        proofs[mark, point] = _count(texts, rf"{digits}[{point}]\d+") + several
    if any(proofs.values()):
        mark, point = max(proofs, key=proofs.__getitem__)
        return _Style(point, mark)
    either = {mark: _count(texts, rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ".,"}
    sure = {mark: _count(texts, _fraction(mark)) - either[mark] for mark in ".,"}
    return _Style(max(sure, key=sure.__getitem__)) if any(sure.values()) else _Style(in_doubt=either["."] > 0)


def _may_be_pairs(texts: Any) -> bool:
    """Whether cells such as 8,20 may each be two labels, and not one number."""
    marked = texts.filter(pc.match_substring(texts, ",")).unique()
    if _count(marked, r"(0|[1-9]\d{0,8}),(0|[1-9]\d{0,8})") < len(marked):
        return False
    pairs = [tuple(map(int, text.split(","))) for text in marked.to_pylist()]
    seconds = {second for _, second in pairs}
    # A program writes zeros at the end of a fraction only to give all fractions one length.
    if len({len(str(each)) for each in seconds}) > 1 and any(each and not each % 10 for each in seconds):
        return True
    return len(seconds) > 1 and any(first for first, _ in pairs) and all(a < b for a, b in pairs)


def refine_columns(
    columns: Sequence[Cells],
    samples: Sequence[Any],
    decimal: str | None,
    thousands: str | None,
    semicolons: bool,
) -> tuple[Cells, ...]:
    """Return how to convert each column, given the kinds that hold every cell of the `samples` as it is written.

    `decimal` and `thousands` are the user's. `semicolons` separate the files of countries that write 1,5.
    """
    styles, present = {}, {}
    for cells, sample in zip(columns, samples, strict=True):
        if (cells.kind == TEXT and not cells.stated) or cells.kind.startswith(("int", "uint", "float")):
            present[cells] = texts = _present(cells, sample)
            if cells.kind != TEXT or _holds_numbers(texts):
                styles[cells] = _Style() if cells.kind == "int64" and not cells.stated else _style(texts)
    if not semicolons and not decimal:
        # A column that may hold pairs such as 8,20 is left to fail, unless another surely has decimal commas.
        commas = [cells for cells, style in styles.items() if style.decimal == ","]
        if all(_may_be_pairs(present[cells]) for cells in commas):
            styles |= dict.fromkeys(commas, _Style("."))
    marks = {style.decimal for style in styles.values()} - {None}

    def converted(cells: Cells, style: _Style) -> Cells:
        if decimal or thousands in (".", ","):
            point = decimal or {".": ",", ",": "."}[str(thousands)]
        elif style.decimal:
            # Beside decimal points, 8,20 may be a pair of labels, so it is left to fail.
            point = "." if "." in marks and not semicolons and not style.thousands else style.decimal
        elif marks == {","}:
            point = ","
        else:
            point = UNKNOWN_MARK if style.in_doubt and semicolons and not marks else "."
        mark = thousands or (style.thousands if style.decimal == point else None)
        kind = cells.kind
        if not cells.stated and (kind == TEXT or point != cells.decimal or mark):
            fraction = rf"(-?\d[\d.,' \x{{a0}}\x{{202f}}]*|[-+]?)[{point}]\d*([eE][-+]?\d+)?|{_SPECIAL}"
            kind = "float64" if _count(present[cells], fraction if point else _SPECIAL) else "int64"
        changed = replace(cells, kind=kind, decimal=point)
        return GroupedCells(**vars(changed), thousands=mark) if mark else changed

    return tuple(converted(cells, styles[cells]) if cells in styles else cells for cells in columns)
