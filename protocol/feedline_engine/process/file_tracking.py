"""Tracks the files that a pipeline's functions and sources read, so that a cache can notice when one changes.

An audit hook sees what Python opens. It cannot see what native code opens, so values that name a file count too.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np

from feedline_engine.process.modules import is_users_file, stamp
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.lazy import LazyColumn
from feedline_protocol.elements.strings import Strings
from feedline_protocol.messages import Stamps

#: The trackers that are listening. The list is not per thread, since a function may start threads of its own.
TRACKERS: list["Tracker"] = []

#: The audit events that use a file, each with the flags that it implies. `open` gives its own.
_EVENTS = {"open": 0, "os.listdir": os.O_RDONLY, "os.scandir": os.O_RDONLY, "sqlite3.connect": os.O_RDWR}
_PATH_LIKE = re.compile(r"/|\.\w{1,12}$")
_MAX_PATH = 1024
_MAX_DEPTH = 6
_NUMBERS = frozenset({int, float, bool})
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_DATA_AMONG_THEM = ("/dev/shm/", "/proc/self/cwd/")
# These callers read code, which the fingerprint covers already, or the cache's own files, which change as it fills.
_IGNORED_CALLERS = "importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize", "feedline.storage"


class Tracker:
    """Collects the files that are used inside its `with` blocks."""

    def __init__(self, output: str, is_exempt: Callable[[], bool]) -> None:
        """`output` is the folder that is being filled. While `is_exempt()`, the calling thread's files do not count."""
        self.output, self._is_exempt = output, is_exempt
        self._read: Stamps = {}
        self._named: Stamps = {}
        self._written: set[str] = set()
        self._updated: set[str] = set()  # These were opened for both reading and writing.

    def __enter__(self) -> Self:
        _install_hook()
        TRACKERS.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        TRACKERS.remove(self)

    def take(self) -> dict[str, Any]:
        """Return the files used since the last call, in the form of docs/internals/storage-format.md, or `{}`."""
        read, named, written, updated = self._read, self._named, self._written, self._updated
        self._read, self._named, self._written, self._updated = {}, {}, set(), set()
        # A function's own logs and temporary files are not inputs. They would invalidate the cache at every run.
        written |= {path for path in updated if path in read and stamp(path) != read[path]}
        named = {path: was for path, was in named.items() if path not in read and stamp(path) == was}
        read = {
            path: was
            for path, was in read.items()
            if path not in written and (was == (0, 0) or os.path.exists(path))
        }
        used = {"read": read, "named": named, "written": sorted(filter(os.path.exists, written))}
        return used if any(used.values()) else {}

    def note_named(self, stamps: Stamps) -> None:
        for path, found in stamps.items():
            self._named.setdefault(path, found)

    def note_opened(self, path: str, flags: int) -> None:
        if self._is_exempt():
            return
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL):
            self._written.add(path)
        elif path not in self._read and not self._holds_output(path):
            self._read[path] = stamp(path)
            if flags & os.O_RDWR:
                self._updated.add(path)

    def _holds_output(self, path: str) -> bool:
        return self.output.startswith(os.path.join(os.path.abspath(path), ""))


def note_paths(value: Any) -> None:
    """Tell the trackers of the files that an element, or a run of elements, names."""
    if stamps := files_named(value):
        for tracker in TRACKERS.copy():
            tracker.note_named(stamps)


def files_named(value: Any) -> Stamps:
    """Stamp the regular files whose paths `value` holds."""
    stamps = {}
    for path in _paths_in(value, _MAX_DEPTH):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode) and _is_data(path):
                stamps[path] = status.st_mtime_ns, status.st_size
    return stamps


def _paths_in(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str | bytes):
        # Asking the file system about every line of a corpus would be slow.
        if len(value) <= _MAX_PATH and _PATH_LIKE.search(text := os.fsdecode(value)):
            yield str(text)
    elif isinstance(value, os.PathLike):
        with suppress(TypeError, NotImplementedError):  # Some classes of remote paths refuse.
            yield os.fsdecode(value)
    elif depth:
        for part in _parts_of(value):
            yield from _paths_in(part, depth - 1)


def _parts_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.kind in "OSU" else ()
    if isinstance(value, list | tuple):
        return () if _NUMBERS.issuperset(map(type, value)) else value
    if isinstance(value, dict):  # Another kind of mapping may be a whole database.
        return value.values()
    if isinstance(value, Columns):
        return (value.arrays,)
    if isinstance(value, LazyColumn):
        return value.items()
    if isinstance(value, Strings):
        return value.array().flat
    return getattr(value, "__dict__", {}).values() if hasattr(value, "__dataclass_fields__") else ()


def _is_data(path: str) -> bool:
    return is_users_file(path) and (not path.startswith(_NOT_DATA) or path.startswith(_DATA_AMONG_THEM))


@cache
def _install_hook() -> None:
    """Install the audit hook. It cannot be removed, so only a process that fills a cache gets it."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not TRACKERS or event not in _EVENTS:
        return
    # An exception here would fail the caller's `open`, which should report a bad argument itself.
    with suppress(OSError, TypeError, ValueError):
        path = str(os.fsdecode(arguments[0]))
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        if _is_data(path) and not caller.startswith(_IGNORED_CALLERS):
            flags = arguments[2] if event == "open" else _EVENTS[event]
            for tracker in TRACKERS.copy():
                tracker.note_opened(path, flags)
