"""Whose code a module holds, and what stands for the module in a digest.

Code is a script's (also a notebook's, or from `exec`), one of the user's modules', or an installed library's.
Nothing here imports a module, so no result depends on what a process happens to have loaded.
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
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from feedline.stored_names import OURS, stored_short_name
from feedline_engine.functions.bytecode import Import
from feedline_engine.process.modules import is_users_file
from feedline_protocol.pickling import SCRIPTS

HEAP_TYPE = 1 << 9  # A class without this flag is written in C.
# The package that stands for a pipeline file's folder. Its name holds the folder's path.
FOLDER = re.compile(r"feedline\.config\.folders\.[^.]+")

_RESULTS_VERSION = 1  # Raising this voids every cache, so do it only when a release corrects a result.
_NUMPY_PARTS = frozenset({"char", "fft", "linalg", "ma", "polynomial", "random", "strings"})


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_script(name: Any) -> bool:
    return not isinstance(name, str) or name in SCRIPTS


def _is_users_module(name: str, paths: Iterable[Any]) -> bool:
    """The rule for both digests. The full one takes `paths` from a spec, and the sampled one from globals."""
    return bool(FOLDER.match(name)) or (package_of(name) not in OURS and any(map(is_users_file, paths)))


def is_installed(spec: ModuleSpec | None) -> bool:
    """Whether a module is a library's. A script has no spec."""
    if spec is None:
        return False
    paths = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or ()
    return not _is_users_module(spec.name, paths)


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script or of one of the user's modules."""
    if _is_script(namespace.get("__name__")):
        return True
    name, top = namespace["__name__"], package_of(namespace["__name__"])
    path = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    if isinstance(path, str) or top in OURS:
        return _is_users_module(name, [path])
    if top != name and top in sys.modules:  # An extension's submodule has no file.
        return is_users(vars(sys.modules[top]))
    return top not in sys.stdlib_module_names


def is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    module = sys.modules.get(name)
    if not kind.__flags__ & HEAP_TYPE:
        return False
    return is_users({"__name__": name} if module is None else vars(module))


def public_module(module: str | None) -> str:
    """Return a module's path without its private part, which libraries rearrange between versions."""
    top, *rest = (module or "").split(".")
    if top in OURS:
        return "feedline"
    if top == "numpy":
        return f"numpy.{rest[0]}" if rest and rest[0] in _NUMPY_PARTS else top
    private = next((number for number, part in enumerate(rest) if part.startswith("_")), len(rest))
    return ".".join([top.lstrip("_"), *rest[:private]])


def library_name(module: str | None, qualified: str) -> str:
    """Return a name for a library's class or function that outlasts the library's upgrades."""
    home = public_module(module)
    name = stored_short_name(module, qualified.rpartition(".")[2]) if home == "feedline" else qualified
    return f"{home}.{name}"


class Modules:
    """Describes modules for the full digest: the user's by their code, and a library's by its version.

    It reads each file once, so each fingerprint needs a new one.
    """

    def __init__(self) -> None:
        self.find = functools.cache(self._find)
        self._read = functools.cache(_read)
        self._described: dict[tuple[str, str | None], str] = {}

    def spec_of(self, namespace: Mapping[str, Any]) -> ModuleSpec | None:
        """Return the spec of the module that has these globals, or None for a script."""
        name, spec = namespace.get("__name__"), namespace.get("__spec__")
        if _is_script(name):
            return None
        return spec if isinstance(spec, ModuleSpec) else self.find(name)

    def describe(self, spec: ModuleSpec | None) -> str:
        """Describe a module and all that it imports. A script's text does not count."""
        if spec is None:
            return "script"
        key = spec.name, spec.origin
        if key not in self._described:
            digest = self._digest([spec, *self._run_by_import(spec.name)])
            self._described[key] = f"{FOLDER.sub('', spec.name)} {digest}"
        return self._described[key]

    def describe_imports(self, namespace: Mapping[str, Any], imports: list[Import]) -> str:
        """Describe the modules that the import statements in a function would load."""
        return self._digest(self._resolve(namespace.get("__package__") or "", imports))

    def _find(self, name: Any) -> ModuleSpec | None:
        if _is_script(name) or not name:
            return None
        parent, _, last = name.rpartition(".")
        with suppress(ImportError, ValueError, AttributeError):
            if (module := sys.modules.get(name)) is not None:
                # Plain attribute access would load a lazy module.
                spec = object.__getattribute__(module, "__dict__").get("__spec__")
                if isinstance(spec, ModuleSpec):
                    return spec
            if not parent:
                return importlib.util.find_spec(name)
        above = self.find(parent)
        if above is None or not above.submodule_search_locations:
            return None
        if found := PathFinder.find_spec(last, list(above.submodule_search_locations)):
            found.name = name
        return found

    def _run_by_import(self, name: str) -> Iterator[ModuleSpec]:
        """Yield the modules that importing `name` runs, as far as the first installed one."""
        folder = FOLDER.match(name)
        parts = name.split(".")
        skipped = len(folder[0].split(".")) if folder else 0  # A folder's own package has no code.
        for count in range(skipped + 1, len(parts) + 1):
            if (spec := self.find(".".join(parts[:count]))) is None:
                return
            yield spec
            if is_installed(spec):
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
                    yield from self._run_by_import(name)

    def _digest(self, first: Iterable[ModuleSpec]) -> str:
        """Digest some modules, and all that the user's modules among them import."""
        pending, seen, lines = list(first), set(), set()
        while pending:
            spec = pending.pop()
            if spec.name in seen:
                continue
            seen.add(spec.name)
            if is_installed(spec):
                lines.add(_version(package_of(spec.name)))
            elif spec.has_location and spec.origin:
                digest, imports = self._read(spec.origin)
                lines.add(f"{FOLDER.sub('', spec.name)} {digest}")
                pending += self._resolve(spec.parent or "", imports)
        return hashlib.sha256(repr(sorted(lines)).encode()).hexdigest()


def _read(path: str) -> tuple[str, list[Import]]:
    """Return a digest of a file's code, less comments and layout, and all of its import statements."""
    try:
        text = Path(path).read_bytes()
    except OSError:
        return "unreadable", []
    try:
        return _parse(text)
    except (SyntaxError, ValueError):  # The file may be a compiled extension.
        return hashlib.sha256(text).hexdigest(), []


@functools.cache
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
    from importlib import metadata  # It is slow to import, and most processes take no full fingerprint.

    with suppress(metadata.PackageNotFoundError, ValueError):
        return f"{top} {metadata.version(top)}"
    # `PIL` comes from Pillow. `metadata.packages_distributions` knows, but takes seconds in a large environment.
    starts = os.fsencode(f"\n{top}/"), os.fsencode(f"\n{top}.")
    providers = set()
    for folder in filter(lambda folder: not is_users_file(folder), sys.path):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            with suppress(OSError):
                files = b"\n" + record.read_bytes()
                if any(start in files for start in starts):
                    providers.add(record.parent.name)
    return f"{top} {sorted(providers)}"
