"""Writes a cache's chunks only as far as its limit and its disk allow."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.storage import files
from feedline_protocol.elements.structure import rough_size

# A cache leaves this much of its disk, or this share of a small one, for checkpoints and logs.
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.05


def put_what_fits(
    folder: str, values: list[Any], build: Callable[[int], tuple[str, list[bytes]]], max_bytes: int | None
) -> int:
    """Write as many of the first `values` as fit, and return how many. `build(n)` makes the chunk of n."""
    os.makedirs(folder, exist_ok=True)
    room = _room(folder, max_bytes)
    count = int(np.cumsum(list(map(rough_size, values))).searchsorted(room, "right"))
    while count:
        name, parts = build(count)
        if (size := sum(map(len, parts))) <= room:
            return count if _put(folder, name, parts, max_bytes) else 0
        count = min(count - 1, count * room // size)
    return 0


def _put(folder: str, name: str, parts: list[bytes], max_bytes: int | None) -> bool:
    try:
        with files.draft(folder, parts) as path:
            # Drafts count, so writers that saw the same room cannot all take it.
            if fits := max_bytes is None or _used(folder) <= max_bytes:
                os.replace(path, os.path.join(folder, name))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return fits


def _room(folder: str, max_bytes: int | None) -> int:
    disk = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    room = disk.free - min(_SPARE_BYTES, int(_SPARE_SHARE * disk.total)) if disk.total else 1 << 62
    return max(0, room if max_bytes is None else min(room, max_bytes - _used(folder)))


def _used(folder: str) -> int:
    used = 0
    for name in files.names_in(folder):
        if name.endswith(".chunk"):
            with suppress(ValueError, IndexError):
                used += int(name.split("-")[-2])
        elif files.DRAFT.fullmatch(name):
            with suppress(FileNotFoundError):
                used += os.stat(os.path.join(folder, name)).st_size
    return used
