"""What stands for a module: the text of the user's own and of all that they import, or a package's version.

Nothing here imports a module, so the result does not depend on what a process happens to have loaded.
"""

import ast
import functools
import hashlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from feedline.stored_names import OURS
from feedline_engine.functions.bytecode import Import
from feedline_engine.process.modules import is_users_file
from feedline_protocol.pickling import SCRIPTS

_RESULTS_VERSION = 1  # rises only when a release corrects a result, since it voids every cache
# The package that stands for a pipeline file's folder. Its name holds the folder's path.
FOLDER = re.compile(r"feedline\.config\.folders\.[^.]+")


class Owner(Enum):
    SCRIPT = auto()  # also a notebook, or code from `exec`
    USER = auto()
    INSTALLED = auto()


class Modules:
    """Looks at each file once, so make a new one for each fingerprint."""

    def __init__(self) -> None:
        self._find = functools.cache(self._search)
        self._read = functools.cache(_read)
        self._described: dict[tuple[str, str | None], str] = {}

    def owner(self, namespace: Mapping[str, Any]) -> Owner:
        return self._owner(self._spec(namespace))

    def owner_of_name(self, name: str | None) -> Owner:
        return self.owner({"__name__": name})

    def describe_name(self, name: str | None) -> str:
        return self.describe({"__name__": name})

    def describe(self, namespace: Mapping[str, Any]) -> str:
        """Stand for the module whose globals these are. A script's text does not count."""
        spec = self._spec(namespace)
        if spec is None:
            return "script"
        key = spec.name, spec.origin
        if key not in self._described:
            self._described[key] = f"{_plain(spec.name)} {self._closure([spec, *self._along(spec.name)])}"
        return self._described[key]

    def imported(self, namespace: Mapping[str, Any], imports: list[Import]) -> str:
        """Stand for the modules that the import statements in a function would load."""
        return self._closure(self._resolve(namespace.get("__package__") or "", imports))

    def _spec(self, namespace: Mapping[str, Any]) -> ModuleSpec | None:
        name, spec = namespace.get("__name__"), namespace.get("__spec__")
        if not isinstance(name, str) or name in SCRIPTS:
            return None
        return spec if isinstance(spec, ModuleSpec) else self._find(name)

    def _owner(self, spec: ModuleSpec | None) -> Owner:
        if spec is None:
            return Owner.SCRIPT
        if FOLDER.match(spec.name):
            return Owner.USER
        paths = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or ()
        users = spec.name.partition(".")[0] not in OURS and any(map(is_users_file, paths))
        return Owner.USER if users else Owner.INSTALLED

    def _search(self, name: str) -> ModuleSpec | None:
        if not name or name in SCRIPTS:
            return None
        parent, _, last = name.rpartition(".")
        with suppress(ImportError, ValueError, AttributeError):
            if (module := sys.modules.get(name)) is not None:
                # Plain attribute access would wake a lazy module.
                spec = object.__getattribute__(module, "__dict__").get("__spec__")
                if isinstance(spec, ModuleSpec):
                    return spec
            if not parent:
                return importlib.util.find_spec(name)
        above = self._find(parent)
        if above is None or not above.submodule_search_locations:
            return None
        if found := PathFinder.find_spec(last, list(above.submodule_search_locations)):
            found.name = name
        return found

    def _along(self, name: str) -> Iterator[ModuleSpec]:
        """Yield the modules that importing `name` runs, as far as the first installed one."""
        folder = FOLDER.match(name)
        parts = name.split(".")
        for count in range(folder[0].count(".") + 2 if folder else 1, len(parts) + 1):
            if (spec := self._find(".".join(parts[:count]))) is None:
                return
            yield spec
            if self._owner(spec) is Owner.INSTALLED:
                return

    def _resolve(self, package: str, imports: Iterable[Import]) -> Iterator[ModuleSpec]:
        folder = FOLDER.match(package)
        for each in imports:
            if each.level:
                bases = [".".join(filter(None, [package.rsplit(".", each.level - 1)[0], each.module]))]
            else:
                bases = [each.module, f"{folder[0]}.{each.module}"] if folder else [each.module]
            for base in bases:
                for name in (base, *(f"{base}.{name}" for name in each.names)):
                    yield from self._along(name)

    def _closure(self, first: Iterable[ModuleSpec]) -> str:
        pending, seen, lines = list(first), set(), set()
        while pending:
            spec = pending.pop()
            if spec.name in seen:
                continue
            seen.add(spec.name)
            if self._owner(spec) is Owner.INSTALLED:
                lines.add(_version(spec.name.partition(".")[0]))
            elif spec.has_location and spec.origin:
                digest, imports = self._read(spec.origin)
                lines.add(f"{_plain(spec.name)} {digest}")
                pending += self._resolve(spec.parent or "", imports)
        return hashlib.sha256(repr(sorted(lines)).encode()).hexdigest()


def _plain(name: str) -> str:
    return FOLDER.sub("", name)


_parsed: dict[str, tuple[bytes, tuple[str, list[Import]]]] = {}  # by path, with a hash of its bytes


def _read(path: str) -> tuple[str, list[Import]]:
    """Return a digest of a file's code, less comments and layout, and all of its import statements."""
    try:
        text = Path(path).read_bytes()
    except OSError:
        return "unreadable", []
    key = hashlib.sha256(text).digest()
    if path not in _parsed or _parsed[path][0] != key:
        try:
            _parsed[path] = key, _parse(text)
        except (SyntaxError, ValueError):  # such as a compiled extension
            _parsed[path] = key, (key.hex(), [])
    return _parsed[path][1]


def _parse(text: bytes) -> tuple[str, list[Import]]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [Import(alias.name, (), 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports.append(Import(node.module or "", tuple(alias.name for alias in node.names), node.level))
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports


@functools.cache
def _version(top: str) -> str:
    if top in OURS:
        return f"feedline {_RESULTS_VERSION}"
    if top in sys.stdlib_module_names:
        return f"python {sys.version_info.major}.{sys.version_info.minor}"
    from importlib import metadata  # slow to import, and most processes take no fingerprint

    with suppress(metadata.PackageNotFoundError, ValueError):
        return f"{top} {metadata.version(top)}"
    # `PIL` comes from Pillow. importlib's own search for that takes seconds in a large environment.
    starts = os.fsencode(f"\n{top}/"), os.fsencode(f"\n{top}.")
    providers = set()
    for folder in filter(lambda folder: not is_users_file(folder), sys.path):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            with suppress(OSError):
                if any(map((b"\n" + record.read_bytes()).__contains__, starts)):
                    providers.add(record.parent.name)
    return f"{top} {sorted(providers)}"
