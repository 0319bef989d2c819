"""The names under which Feedline's own classes and functions appear in what users store.

Fingerprints and saved pickles would otherwise hold Python paths, and moving a file would orphan them.
`stored_names.toml` is the table, and docs/internals/storage-format.md says how to edit it.
"""

import io
import pickle
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

#: Feedline's packages. They count as installed, even when they run from a checkout.
OURS = ("feedline", "feedline_engine", "feedline_protocol", "feedline_server")

_FOLDERS, _STORED_FOLDERS = "feedline.config.folders.", "feedline.pipeline_files.folders."


class Table(NamedTuple):
    """The content of `stored_names.toml`. Each pair is a module and a qualified name."""

    renamed: dict[str, str]  # the stored name of a class, function or attribute, by today's
    stored: dict[str, tuple[str, str]]  # by the name in today's code
    current: dict[str, tuple[str, str]]  # by the stored name, and by today's


@cache
def table() -> Table:
    import tomllib  # Most processes never need it.

    given = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    found = Table(given["renamed"], {}, {})
    for module, entry in given["modules"].items():
        for name in entry["names"]:
            stored = found.renamed.get(name, name)
            found.stored[name] = module, stored
            now_in = entry.get("moved", {}).get(name, entry["now_in"])
            found.current[name] = found.current[stored] = now_in, name
    for heading, methods in given["methods"].items():
        module, owner = heading.split(":")
        found.stored.update({f"Dataset.{name}": (module, f"{owner}.{name}") for name in methods})
    return found


def is_ours(module: str | None) -> bool:
    """Whether a module is Feedline's. A pipeline file's modules have names below it, but are the user's."""
    return str(module).partition(".")[0] in OURS and not str(module).startswith(_FOLDERS)


def stored_name(value: Any) -> tuple[str, str]:
    """Return the module and qualified name that stand for a class or function in a fingerprint."""
    module, qualified = value.__module__, value.__qualname__
    if not is_ours(module):
        return module, qualified
    outer, dot, inner = qualified.partition(".")
    if module.startswith("feedline.dataset") and inner:  # Any of Dataset's base classes may define it.
        outer, dot, inner = f"Dataset.{inner}", "", ""
    module, outer = table().stored.get(outer, ("feedline", outer))
    return module, outer + dot + inner


def stored_short_name(module: str | None, name: str) -> str:
    """Return what stands for the bare name of a class or function, where a digest leaves out its module."""
    return table().renamed.get(name, name) if is_ours(module) else name


def stored_class_name(value: Any) -> str:
    """Return what stands for the bare name of an object's class."""
    return stored_short_name(type(value).__module__, type(value).__name__)


def stored_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of one of Feedline's objects, under their stored names."""
    return {table().renamed.get(name, name): value for name, value in attributes.items()}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(_STORED_FOLDERS):
            module = _FOLDERS + module.removeprefix(_STORED_FOLDERS)
        elif is_ours(module):
            module, name = table().current.get(name, (module, name))
        return super().find_class(module, name)


def unpickle(data: bytes) -> Any:
    """Load a stored pickle, wherever Feedline's classes and functions were when it was written."""
    return _Unpickler(io.BytesIO(data)).load()
