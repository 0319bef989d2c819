"""Telling, from its first bytes, that a file is of another kind than its reader takes."""

import re

_COMPRESSED = "is compressed with {0}, but its name does not say so. Set compression='{0}'."
_PROBLEMS = {
    rb"\x1f\x8b\x08": _COMPRESSED.format("gzip"),
    rb"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd"),
    rb"BZh[1-9]1AY&SY": _COMPRESSED.format("bz2"),
    rb"\xfd7zXZ\x00": _COMPRESSED.format("xz"),
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "is an Office document. Save it as CSV or text.",
    rb"PAR1\x15": "is a Parquet file. Use read_parquet.",
}


def other_kind(start: bytes) -> str | None:
    """What such a file is and what to do, worded to follow its name."""
    return next((problem for pattern, problem in _PROBLEMS.items() if re.match(pattern, start)), None)
