"""Which version of the user's own modules a process has imported."""

from __future__ import annotations

import os
import sys
import sysconfig
from typing import TYPE_CHECKING, Any

from feedline_protocol.pickling import SCRIPTS

if TYPE_CHECKING:
    from feedline_protocol.messages import Stamps

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_seen: dict[str, tuple[Any, Stamps]] = {}  # by module: its spec, which a reload replaces, and its stamp


def is_users_file(path: str) -> bool:
    return (
        not path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path and "dist-packages" not in path
    )


def stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


def imported_sources() -> Stamps:
    """Stamp the file of each of the user's modules, as it was when this first saw the module."""
    stamps: Stamps = {}
    for name, module in sys.modules.copy().items():
        spec = _spec_of(module)
        known = _seen.get(name)
        if known is None or known[0] is not spec:
            path = spec.origin if name not in SCRIPTS and getattr(spec, "has_location", False) else None
            known = _seen[name] = spec, {path: stamp(path)} if path and is_users_file(path) else {}
        if known[1]:
            stamps |= known[1]
    return stamps


def _spec_of(module: Any) -> Any:
    try:
        return object.__getattribute__(module, "__dict__").get("__spec__")  # getattr would wake a lazy module
    except AttributeError:  # not everything in sys.modules is a module
        return None
