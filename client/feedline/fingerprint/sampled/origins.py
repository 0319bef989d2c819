"""Whose code something is, and names for libraries' code that outlast their upgrades."""

import sys
from collections.abc import Mapping
from typing import Any

from feedline.fingerprint.modules import FOLDER
from feedline.fingerprint.values import HEAP_TYPE
from feedline.stored_names import OURS
from feedline_engine.process.modules import is_users_file
from feedline_protocol.pickling import SCRIPTS

_NUMPY_PARTS = frozenset({"char", "fft", "linalg", "ma", "polynomial", "random", "strings"})


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script or of one of the user's modules."""
    name = namespace.get("__name__")
    if not isinstance(name, str) or name in SCRIPTS or FOLDER.match(name):
        return True
    if package_of(name) in OURS:
        return False
    path = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    if isinstance(path, str):
        return is_users_file(path)
    top = package_of(name)
    if top != name and top in sys.modules:  # an extension's submodule has no file
        return is_users(vars(sys.modules[top]))
    return top not in sys.stdlib_module_names


def is_users_class(kind: type) -> bool:
    if not kind.__flags__ & HEAP_TYPE:
        return False
    name = str(kind.__module__)
    module = sys.modules.get(name)
    return is_users({"__name__": name} if module is None else vars(module))


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def public_module(module: str | None) -> str:
    """Leave out the private part of a module's path, which libraries rearrange."""
    top, *rest = (module or "").split(".")
    if top in OURS:
        return "feedline"
    if top == "numpy":
        return f"numpy.{rest[0]}" if rest and rest[0] in _NUMPY_PARTS else top
    private = next((number for number, part in enumerate(rest) if part.startswith("_")), len(rest))
    return ".".join([top.lstrip("_"), *rest[:private]])


def library_name(module: str | None, qualified: str) -> str:
    home = public_module(module)
    return f"{home}.{qualified.rpartition('.')[2] if home == 'feedline' else qualified}"


def name_of(kind: type) -> str:
    try:
        return kind.__name__ if is_users_class(kind) else library_name(kind.__module__, kind.__qualname__)
    except Exception:  # a metaclass may do anything
        return "class"
