"""Files that appear whole or not at all, and the small JSON documents among them."""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from feedline_protocol.errors import PipelineError

VERSION = 1
DRAFT = re.compile(r"\.[0-9a-f]{16}\.draft")


class Damaged(PipelineError):
    """A stored file is not what was written."""


def damaged(path: str, problem: str) -> Damaged:
    return Damaged(
        f"{path} {problem}. If it is part of a cache or snapshot, delete any such file and start the pipeline "
        "again to refill it. If it is part of a saved dataset, restore it, or save and load the dataset again."
    )


def check_version(path: str, version: int) -> None:
    if version > VERSION:
        raise PipelineError(
            f"{path} has format version {version}, and this Feedline reads up to version {VERSION}. "
            "Upgrade Feedline, or use another folder."
        )


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def discard(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def draft(folder: str, parts: Iterable[bytes]) -> Iterator[str]:
    """Write a hidden file through to the disk, for the caller to give its real name."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f".{secrets.token_hex(8)}.draft")
    try:
        with open(path, "xb", buffering=1 << 20) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        yield path
    except OSError as error:
        error.filename = error.filename or folder  # The error of a full disk names no file.
        raise
    finally:
        discard(path)


def put(folder: str, name: str, parts: Iterable[bytes]) -> None:
    """Make or replace a file in one step."""
    with draft(folder, parts) as path:
        os.replace(path, os.path.join(folder, name))


def sync_folder(folder: str) -> None:
    """Make the names in `folder` outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def document(kind: str, **fields: Any) -> bytes:
    content = {"format": kind, "version": VERSION, **fields}
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"


def read_document(path: str, kind: str) -> dict[str, Any] | None:
    """Return a document's fields, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            content: dict[str, Any] = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise damaged(path, "is damaged: it is not JSON") from None
    says_kind = isinstance(content, dict) and content.get("format") == kind
    if not says_kind or type(content.get("version")) is not int:
        raise damaged(path, f"is damaged, or was not written by Feedline: it does not say {kind!r}")
    check_version(path, content["version"])
    if content.pop("checksum", None) != _checksum(content):
        raise damaged(path, "is damaged: its checksum is wrong")
    return content


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
