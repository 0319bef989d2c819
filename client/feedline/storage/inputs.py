"""The record, beside a cache's chunks, of the files that were read to fill it."""

import json
import os
import re
import secrets
from itertools import takewhile
from pathlib import Path
from typing import Any

from feedline.storage import files
from feedline_engine.process.modules import stamp

_FOLDER = "inputs"
_SUFFIX = ".jsonl"
_TOKEN = secrets.token_hex(8)  # Processes on different machines may have the same id.


def append(chunk_store: str, used: dict[str, Any]) -> None:
    """Add a line to this process's own file, so that writers need no locks."""
    folder = os.path.join(chunk_store, _FOLDER)
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, f"{_TOKEN}-{os.getpid()}{_SUFFIX}"), "ab") as record:
        record.write(json.dumps({"version": files.VERSION, **used}).encode() + b"\n")


def inherit(chunk_store: str, earlier: str) -> None:
    """Make a cache depend on the files behind an earlier one that feeds it."""
    for path in _records(earlier):
        name = f"{os.path.basename(earlier)}-{os.path.basename(path)}"
        files.put(os.path.join(chunk_store, _FOLDER), name[-200:], [Path(path).read_bytes()])


def current_chunk_store(folder: str, key: str) -> tuple[str, str | None]:
    """Return the newest chunk store of a key whose files are unchanged, or else a new one and a file that changed.

    The first is `key`, and later ones are `key-1` and so on. None is reused, since a job may still be reading it.
    """
    matches = map(re.compile(rf"{key}(?:-([1-9][0-9]*))?").fullmatch, files.names_in(folder))
    numbered = sorted(((int(match[1] or 0), match[0]) for match in matches if match), reverse=True)
    changes = []
    for _, name in numbered:
        if (changed := _changed_file(os.path.join(folder, name))) is None:
            return os.path.join(folder, name), None
        changes.append(changed)
    if not numbered:
        return os.path.join(folder, key), None
    return os.path.join(folder, f"{key}-{numbered[0][0] + 1}"), changes[0]


def _changed_file(chunk_store: str) -> str | None:
    changed_names: set[str] = set()
    written: set[str] = set()
    for record in _records(chunk_store):
        with open(record, "rb") as lines:
            # A line with no end is from a writer that is at work or was killed, and has stored no chunk since.
            for line in takewhile(lambda line: line.endswith(b"\n"), lines):
                try:
                    used = json.loads(line)
                    files.check_version(record, used["version"])
                    if changed := _changed(used["read"]):
                        return changed[0]
                    changed_names.update(_changed(used["named"]))
                    written.update(used["written"])
                except (ValueError, LookupError, TypeError, AttributeError):
                    return record
    return min(changed_names - written, default=None)


def _changed(stamps: dict[str, list[int]]) -> list[str]:
    return [path for path, was in stamps.items() if stamp(path) != tuple(was)]


def _records(chunk_store: str) -> list[str]:
    folder = os.path.join(chunk_store, _FOLDER)
    return [os.path.join(folder, name) for name in sorted(files.names_in(folder)) if name.endswith(_SUFFIX)]
