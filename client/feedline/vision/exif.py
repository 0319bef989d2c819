"""Reads the one EXIF tag that matters here. Pillow's parser takes a tenth as long as a whole crop."""

import struct
from contextlib import suppress

_ORIENTATION = 0x0112
_SHORT, _ENTRY_BYTES = 3, 12

#: For each orientation: whether to flip the stored rows, to flip the columns, and then to transpose.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def orientation_in(exif: bytes) -> int:
    """Return a key of `ORIENTATIONS`. Metadata that is broken means upright."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("H" if kind == _SHORT else "I"), exif, at + 8)
                return int(value) if value in ORIENTATIONS else 1
    return 1
