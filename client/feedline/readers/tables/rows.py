"""What the table readers share: sampling a file, choosing columns, and making rows of them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import numpy as np

from feedline.io.files import BLOCK_BYTES, File
from feedline.io.ranges import BUFFER_BYTES
from feedline_protocol.elements.structure import ListValue
from feedline_protocol.errors import PipelineError

DEEPEST = 64  # levels of lists and dicts in a row
EXACT_IN_FLOAT = 1 << 53
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"])


def as_value(items: list[Any]) -> list[Any]:
    """Mark a list of arrays as one cell's value, so that `batch` keeps it in its row."""
    return items if {np.ndarray, ListValue}.isdisjoint(map(type, items)) else ListValue(items)


def checked_names(given: Any, what: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not found or not all(isinstance(name, str) for name in found) or len(set(found)) < len(found):
        raise PipelineError(f"{what} must be a list of different names, not {given!r:.200}.")
    return found


def nearest(name: str, known: Collection[str]) -> str | None:
    folded = {each.casefold(): each for each in known}
    return next((folded[match] for match in get_close_matches(name.casefold(), folded, 1)), None)


def require_columns(wanted: Iterable[str], known: Collection[str], path: str) -> None:
    for name in wanted:
        if name not in known:
            hint = f" Did you mean {match!r}?" if (match := nearest(name, known)) else ""
            raise PipelineError(f"{path} has no column {name!r}.{hint} It has {list(known)!r:.400}.")


def too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested more than {DEEPEST} levels deep, which is the limit")


def for_sampling(file: File, size: int) -> File:
    """Fetch what `start_of` will read of a remote file, so that an epoch does not fetch it again."""
    with suppress(OSError, ValueError):  # Reading reports it later.
        return file.with_head((size // BLOCK_BYTES + 1) * BLOCK_BYTES + BUFFER_BYTES)
    return file


def start_of(blocks: Iterator[bytes], size: int) -> tuple[bytes, bool]:
    """Return about `size` bytes of whole lines, and whether that is all. Reading reports any damage later."""
    data = b""
    with suppress(Exception):
        for block in blocks:
            data += block
            if len(data) > size:
                break
        else:
            return data, True
    return data[: (data.find(b"\n", size) + 1) or (data.rfind(b"\n") + 1)], False
