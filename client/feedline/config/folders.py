"""Imports the modules in a pipeline file's folder, in the trainer and in workers.

This is an import hook, since `sys.path` cannot give two projects in one process a `transforms.py` each, and
released saves and cache keys hold the names that it gives. Each folder is a package below this module, such
as `feedline.config.folders./home/me/project`. The name holds the path, so its objects unpickle in any process.
"""

import builtins
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from urllib.parse import unquote

from feedline_engine.process.module_texts import text_to_run
from feedline_protocol.locks import Lock

__path__: list[str] = []  # This makes the module a package.
_PREFIX = __name__ + "."
_lock = Lock(reentrant=True)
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
        if _is_edited(folder):
            _forget(folder)


def _is_edited(folder: str) -> bool:
    return any(_text_on_disk(file) != text for file, text in _sources.get(folder, {}).items())


def _forget(folder: str) -> None:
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


@dataclass(eq=False, repr=False)
class FolderFunction:
    """A function of a folder, pickled by name. Each process imports it, and calls its factory, on first use."""

    folder: str
    module: str
    name: str
    load_id: str  # new each time a file is loaded, which tells warm workers to look for edits
    factory_arguments: dict[str, object] | None  # `with:`
    keywords: dict[str, object]  # `kwargs:`

    def __post_init__(self) -> None:
        self.__name__ = self.__qualname__ = self.name

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return bind(self._find()[1], self.factory_arguments, self.keywords)

    def _find(self) -> tuple[ModuleType, Any]:
        module = load(self.folder, self.module, self.load_id)
        return module, operator.attrgetter(self.name)(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return FolderFunction, tuple(getattr(self, each.name) for each in fields(self))

    def __fingerprint__(self) -> Any:
        module, found = self._find()
        # The module counts by its text on disk, which may be newer than the code that this load runs.
        running = found if inspect.isfunction(found) or inspect.isclass(found) else None
        return module, self.name, running, self.factory_arguments, self.keywords

    def __repr__(self) -> str:
        return f"{self.module}:{self.name}"


def bind(
    function: Callable[..., Any], factory_arguments: dict[str, object] | None, keywords: dict[str, object]
) -> Callable[..., Any]:
    """Apply `with:` and `kwargs:` to a function."""
    if factory_arguments is not None:
        function = function(**factory_arguments)
        if not callable(function):
            raise TypeError(
                f"`with:` calls it to make a function, but it returned {type(function).__name__}. "
                "To pass keywords along with each element, use `kwargs:`"
            )
    if not keywords:
        return function
    bound = functools.partial(function, **keywords)
    vars(bound)["__name__"] = getattr(function, "__name__", type(function).__name__)
    return bound


def plain_name(text: str, folder: str) -> str:
    """Return `text` with the folder's modules under the names that their author uses."""
    return text.replace(f"{_package(folder)}.", "")


def _package(folder: str) -> str:
    return _PREFIX + folder.replace("%", "%25").replace(".", "%2E")


def _text_on_disk(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def _import(
    folder: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """Be the `__import__` of a folder's modules, which looks in the folder first, as a script's does."""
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
        # A .pyc file would hide an edit that is made within a second and keeps the size.
        text = text_to_run(self)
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
