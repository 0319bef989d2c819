"""Rewrites a JSON array as JSON Lines of the same length, block by block, so that its size does not matter."""

import codecs
import re
from collections.abc import Iterator

import numpy as np

_ARRAY = re.compile(rb"(%s)?[ \t\r\n]*\[[ \t\r\n]*[{\]]" % codecs.BOM_UTF8)
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_MATTERS = np.zeros(256, bool)
_MATTERS[list(b'[]{}",\n')] = True


def is_array(start: bytes) -> bool:
    return bool(_ARRAY.match(start))


def as_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Put LF for the array's brackets and for the commas between its items, and a space for LF inside an item."""
    depth, in_text, escaped = 0, False, False
    for block in filter(None, blocks):
        # With the escapes blanked out, every quote opens or closes a text.
        plain = (b" " + block[1:] if escaped else block).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        escaped = plain.endswith(b"\\")
        places = np.flatnonzero(_MATTERS[np.frombuffer(plain, np.uint8)])
        marks = np.frombuffer(plain, np.uint8)[places]
        inside = np.logical_xor.accumulate(np.append(in_text, marks == ord('"')))
        steps = _STEPS[marks] * ~inside[1:]
        depths = np.cumsum(np.append(np.int64(depth), steps))
        level = np.maximum(depths[:-1], depths[1:])
        lines = np.frombuffer(block, np.uint8).copy()
        lines[places[(marks == ord("\n")) & (level > 1) & ~inside[1:]]] = ord(" ")
        between = (marks == ord(",")) | (marks == ord("[")) | (marks == ord("]"))
        lines[places[between & (level == 1) & ~inside[1:]]] = ord("\n")
        depth, in_text = int(depths[-1]), bool(inside[-1])
        yield lines.tobytes()
    if depth:
        raise ValueError("the file ends before its JSON array does. Copy it again.")


def as_line(item: bytes) -> bytes:
    """Return the line that `as_lines` makes of an item and the byte after it."""
    return next(as_lines(iter([b"[" + item])))[1:]
