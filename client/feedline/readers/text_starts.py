"""Judges a text file by its first bytes: whether it is something else, and whether its lines end in CR alone."""

import codecs
import re
from collections.abc import Iterator

from feedline.io.files import File

CHECKED_BYTES = 1 << 12
#: How far to look for a line's end, if there is none in the first bytes.
SEARCHED_BYTES = 1 << 16

_COMPRESSED = "is compressed with {0}, but its name does not say so. Set compression='{0}'."
_NOT_TEXT = {
    rb"\x1f\x8b\x08": _COMPRESSED.format("gzip"),
    rb"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd"),
    rb"BZh[1-9]1AY&SY": _COMPRESSED.format("bz2"),
    rb"\xfd7zXZ\x00": _COMPRESSED.format("xz"),
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "is an Office document. Save it as CSV or text.",
    rb"PAR1\x15": "is a Parquet file. Use read_parquet.",
    rb"ARROW1\x00\x00": "is an Arrow file. Use read_arrow.",
    rb"\x93NUMPY": "is a numpy array. Use read_npy.",
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|%PDF-\d": "is a picture or a PDF. Use read_files, or leave it out.",
    rb"(?s).{257}ustar(\x0000|  \x00)": "is a tar archive. Unpack it, or use read_webdataset.",
}
_ANY_NOT_TEXT = re.compile(b"|".join(b"(?s:%s)" % magic.removeprefix(b"(?s)") for magic in _NOT_TEXT))
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)[\s>]", re.IGNORECASE)
_LONE_RETURN = re.compile(rb"\r(?!\n)")


def problem_with(start: bytes, file: File) -> str | None:
    """Say why a file's lines would be misread, with no error or with one that hides the cause."""
    if _ANY_NOT_TEXT.match(start):
        return next(problem for magic, problem in _NOT_TEXT.items() if re.match(magic, start))
    # The codec's own error is not enough: after the first line, such a file decodes as UTF-8 with NULs in it.
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and b"\0" in start:
        return "starts with the byte order mark of UTF-16. Set encoding='utf-16'."
    if file.path.startswith("http") and _WEB_PAGE.match(start) and ".htm" not in file.path.lower():
        return "is a web page, such as a folder's index or a login form. Give the URL of the data itself."
    return None


def ends_lines_with_returns(start: bytes) -> bool:
    return b"\n" not in start and b"\r" in start.rstrip(b"\r")


def with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Replace each CR that stands alone by LF."""
    held = b""
    for block in blocks:
        data = held + block
        data, held = (data[:-1], b"\r") if data.endswith(b"\r") else (data, b"")
        yield _LONE_RETURN.sub(b"\n", data)
    yield held.replace(b"\r", b"\n")
