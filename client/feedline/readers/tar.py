"""Parses the headers of a tar archive, in the ustar, GNU and PAX formats.

`tarfile` took 7 times as long to scan a shard, and 2.7 times as long to read a sample.
"""

import posixpath
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
LONGEST_EXTENSION = 1 << 20  # bytes of a long name or a PAX header

FILE, LINK, SPARSE, OTHER, END = "file", "link", "sparse", "other", "end"
_KINDS = {**dict.fromkeys(b"0\x007", FILE), **dict.fromkeys(b"12", LINK), ord("S"): SPARSE}
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"LKxXg"
_ZEROS = bytes(BLOCK)


class Member(NamedTuple):
    kind: str
    name: str
    position: int  # of its first header
    start: int  # of its data
    size: int
    end: int  # with the padding
    target: str = ""  # the member that a link names, from the archive's top


class BrokenArchive(ValueError):
    """Damage after which the next header cannot be found."""


def members(read: Callable[[int], bytes], skip: Callable[[int], bool]) -> Iterator[Member]:
    """Yield each member, and then skip its data. `skip(count)` returns whether that many bytes were there.

    An end marker is a member too, and reading goes on after it, because archives get joined with `cat`.
    """
    at = position = zeros = 0
    stated: dict[bytes, bytes] = {}  # what extension headers say about the next member
    while len(header := read(BLOCK)) == BLOCK:
        start = at + BLOCK
        if header == _ZEROS and at == position:
            zeros += 1
            if zeros == 2:
                yield Member(END, "", at, start, 0, start)
            at = position = start
            continue
        zeros, flag = 0, header[156]
        size = _checked_size(header, at)
        if flag in _EXTENSIONS:
            if size > LONGEST_EXTENSION:
                raise BrokenArchive(
                    f"the header at byte {at} has {size:,} bytes, over the limit of {LONGEST_EXTENSION:,}"
                )
            padded = size + -size % BLOCK
            if len(data := read(padded)) < padded:
                raise BrokenArchive(f"the archive is cut short in the header at byte {at}")
            if flag in b"LK":
                stated[b"path" if flag == ord("L") else b"linkpath"] = data[:size].partition(b"\0")[0]
            elif flag in b"xX":
                stated.update(_pax_records(data[:size], at))
            at = start + padded
            continue
        name, kind = header[:100].partition(b"\0")[0], _KINDS.get(flag, OTHER)
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        target = stated.get(b"linkpath", header[157:257].partition(b"\0")[0]) if kind == LINK else b""
        if stated:
            name = stated.get(b"GNU.sparse.name") or stated.get(b"path", name)
            size = _decimal(stated[b"size"], at) if b"size" in stated else size
            kind = SPARSE if any(key.startswith(b"GNU.sparse.") for key in stated) else kind
            stated = {}
        if flag == ord("S"):
            start += _skip_sparse_map(read, header)
        size = 0 if flag in _WITHOUT_DATA else size
        at = start + size + -size % BLOCK
        text = name.decode("utf-8", "surrogateescape")
        if flag == ord("2"):  # A symbolic link counts from its own folder.
            target = posixpath.join(posixpath.dirname(name), target)
        yield Member(kind, text, position, start, size, at, target.decode("utf-8", "surrogateescape"))
        if not skip(at - start):
            raise BrokenArchive(
                f"the archive is cut short in {text!r:.200}, of {size:,} bytes from byte {start}"
            )
        position = at
    if at and not zeros:
        raise BrokenArchive(f"the archive is cut short at byte {at + len(header)}, before its end marker")
    if header.strip(b"\0"):
        raise BrokenArchive(f"the {len(header)} bytes at byte {at} are too few for a tar header")


def _checked_size(header: bytes, at: int) -> int:
    try:
        checksum, size = _octal(header[148:156]), header[124:136]
        # The sum counts its own field as spaces. Adler-32's lower half is a quick way to it.
        if checksum != (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 256:
            rest = header[:148] + header[156:]
            if checksum - 256 not in (sum(rest), sum(memoryview(rest).cast("b"))):
                raise ValueError
        return int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
    except ValueError:
        advice = "" if at else " (is it a tar file, and is compression= right?)"
        raise BrokenArchive(f"the header at byte {at} has a bad checksum or size{advice}") from None


def _octal(field: bytes) -> int:
    if (number := int(field.partition(b"\0")[0].strip() or b"0", 8)) < 0:
        raise ValueError
    return number


def _decimal(digits: bytes, at: int) -> int:
    if not digits.isdigit() or len(digits) > 20:
        raise BrokenArchive(f"the PAX header near byte {at} has {digits!r:.40} for a number")
    return int(digits)


def _pax_records(data: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield keys and values. A record is `LENGTH KEY=VALUE` and a newline, and its length counts all of it."""
    start = 0
    while start < len(data) and data[start]:
        digits = data[start : start + 21].partition(b" ")[0]
        end = start + _decimal(digits, at)
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise BrokenArchive(f"the PAX header at byte {at} is malformed")
        yield key, value[:-1]
        start = end


def _skip_sparse_map(read: Callable[[int], bytes], header: bytes) -> int:
    skipped, continues = 0, bool(header[482])
    while continues:
        skipped, continues = skipped + BLOCK, any(read(BLOCK)[504:505])
    return skipped
