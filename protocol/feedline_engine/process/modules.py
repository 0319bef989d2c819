"""Records which version of each of the user's modules this process has imported."""

import os
import sys
import sysconfig
from typing import Any

from feedline_protocol.messages import Stamps
from feedline_protocol.pickling import SCRIPTS

OWN_PACKAGES = ("feedline", "feedline_engine", "feedline_protocol", "feedline_server")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: Each module's spec, which a reload replaces, and its file's stamp.
_seen: dict[str, tuple[Any, Stamps]] = {}
_users_modules: set[str] = set()
#: The names and ids in `sys.modules` at the last look. A new module may get the id of one that was freed.
_last_listing: tuple[list[str], list[int]] = [], []


def is_users_file(path: str) -> bool:
    """Whether a path is outside the standard library and installed packages."""
    return not (path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path)


def stamp(path: str) -> tuple[int, int]:
    """Return a file's modification time and size, or zeros if it is absent."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


def imported_sources() -> Stamps:
    """Return the stamp that each of the user's modules had when this function first saw it."""
    global _last_listing
    modules = sys.modules.copy()
    listing = list(modules), list(map(id, modules.values()))
    # Looking at thousands of libraries' modules again would take milliseconds, at the start of each epoch.
    names = _users_modules.intersection(modules) if listing == _last_listing else modules
    stamps: Stamps = {}
    for name in names:
        spec = module_spec(modules[name])
        known = _seen.get(name)
        if known is None or known[0] is not spec:
            path = spec.origin if name not in SCRIPTS and getattr(spec, "has_location", False) else None
            known = _seen[name] = spec, {path: stamp(path)} if path and is_users_file(path) else {}
        if known[1]:
            _users_modules.add(name)
            stamps |= known[1]
    _last_listing = listing
    return stamps


def module_spec(module: Any) -> Any:
    """Return a module's `__spec__` without `getattr`, which would make a lazy module load itself."""
    try:
        return object.__getattribute__(module, "__dict__").get("__spec__")
    except AttributeError:  # Not everything in sys.modules is a module.
        return None
