"""Imports from a pipeline file's folder, without touching `sys.path`.

One process may hold two projects' `transforms.py`, so each folder is a package of its own below this
module: `feedline.config.folders./home/me/project.transforms`. The name holds the path, so an
object of a class defined there unpickles in any process. `import` statements in such a module look in
the folder first, as a script's do.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from urllib.parse import unquote

__path__: list[str] = []  # makes this module a package
_PREFIX = __name__ + "."
_lock = threading.RLock()
_sources: dict[str, dict[str, bytes]] = {}  # folder -> file -> the text that this process runs
_load_ids: set[str] = set()


@functools.cache
def provides(folder: str, top: str) -> bool:
    """Whether the top-level module `top` comes from `folder`."""
    if top == "feedline" or top in sys.builtin_module_names:
        return False
    spec = PathFinder.find_spec(top, [folder])
    if spec is None or spec.origin is not None:
        return spec is not None
    # A folder without __init__.py may be data, such as `json/`: an installed module of that name wins.
    installed = importlib.util.find_spec(top)
    return installed is None or (installed.origin is None and top not in sys.stdlib_module_names)


def refresh(folder: str) -> None:
    """Forget the folder's modules if one has been edited, so that the next import runs the new text."""
    with _lock:
        importlib.invalidate_caches()
        provides.cache_clear()
        if any(_current(file) != text for file, text in _sources.get(folder, {}).items()):
            del _sources[folder]
            package = _package(folder)
            for name in [name for name in sys.modules.copy() if f"{name}.".startswith(f"{package}.")]:
                del sys.modules[name]


def load(folder: str, module: str, load_id: str | None = None) -> ModuleType:
    """Import `module`. Only a new `load_id` looks for edits, so saving a file does not disturb a job."""
    with _lock:
        if load_id is not None and load_id not in _load_ids:
            _load_ids.add(load_id)
            refresh(folder)
        return importlib.import_module(f"{_package(folder)}.{module}")


def plain_name(text: str, folder: str) -> str:
    """`text` with the folder's modules named as their author knows them."""
    return text.replace(f"{_package(folder)}.", "")


def _package(folder: str) -> str:
    return _PREFIX + folder.replace("%", "%25").replace(".", "%2E")


def _current(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def _import(
    folder: str,
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    top = name.partition(".")[0]
    # C code passes a list, and then looks in sys.modules for the very name that it asked for.
    if level or isinstance(fromlist, list) or not provides(folder, top):
        return builtins.__import__(name, globals, locals, fromlist or (), level)
    package = _package(folder)
    module = builtins.__import__(f"{package}.{name}", None, None, fromlist or ())
    return module if fromlist else sys.modules[f"{package}.{top}"]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: str) -> None:
        super().__init__(name, path)
        self._folder = folder

    def get_code(self, fullname: str) -> CodeType:
        # No .pyc: it would miss an edit that keeps the size within one second.
        text = self.get_data(self.path)
        _sources.setdefault(self._folder, {})[self.path] = text
        return compile(text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        own_import = functools.partial(_import, self._folder)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        quoted, _, module = name.removeprefix(_PREFIX).partition(".")
        folder = unquote(quoted)
        if not module:
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [folder]
            return package
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, folder)
        return spec


sys.meta_path.insert(0, _Finder())
