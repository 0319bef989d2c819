"""Finds what a function can reach: the variables of the user's modules and classes, and random generators."""

import importlib.util
import pickle
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline_engine.functions.bytecode import Import, cell_content, uses_of
from feedline_engine.process.modules import OWN_PACKAGES, is_users_file, module_spec
from feedline_protocol.elements.tensors import tensor_class
from feedline_protocol.generators import global_generators, is_generator
from feedline_protocol.pickling import SCRIPTS

_PIPELINE_FILE_MODULES = "feedline.config.folders."
_LOOKUPS_BY_NAME = frozenset({"getattr", "hasattr", "vars"})
_DESCRIBES_CLASS = frozenset({"_abc_impl", "_is_protocol", "_fields", "_field_defaults"})


class Place(NamedTuple):
    """Where a variable is: in a module, or in a class or function of it."""

    module: str
    holder: str  # This is the qualified name of the class or function, and empty for a module.
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Reach(pickle.Pickler):
    """Walks objects as pickling does, which is fast on plain data and leaves out what a worker would not get.

    Pickling sends only the names of a module's functions and classes. `through_modules` follows those names.
    """

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None), 5, buffer_callback=lambda _: False)
        self.generators: list[Any] = []
        self.variables: dict[Place, Any] = {}
        #: Variables that the code itself may assign or add to, such as a connection that it opens on first use.
        self.assigned: set[str] = set()
        self.assigned_globals: set[str] = set()
        #: The attributes, strings and imported packages that the user's code mentions.
        self.attributes: set[str] = set()
        self.strings: set[str] = set()
        self.imported: set[str] = set()
        self._named: list[Any] = []  # These are the user's modules, functions and classes.
        self._in_modules = False
        self._pending: deque[Any] = deque()
        self._walk(values)

    @classmethod
    def through_modules(cls, starts: Iterable["Reach"]) -> "Reach":
        """Merge the given walks, and extend them into the user's modules as those are now."""
        whole, named = cls(), []
        whole._in_modules = True
        for start in starts:
            whole._walk(start.generators)
            whole.assigned |= start.assigned
            whole.assigned_globals |= start.assigned_globals
            whole.attributes |= start.attributes
            whole.strings |= start.strings
            whole.imported |= start.imported
            named += start._named
        whole._walk(named)
        known = -1
        while known < len(whole.variables):  # A variable may be code that names more attributes.
            known = len(whole.variables)
            for module in [each for each in whole._named if isinstance(each, ModuleType)]:
                whole._walk(whole._record_variables(module.__name__, "", vars(module), whole.attributes))
        return whole

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        self._pending.append(value)
        return tuple, ()  # Pickle a placeholder, and leave the object to `_parts_of`.

    def _walk(self, values: Iterable[Any]) -> None:
        with suppress(RecursionError):
            self.dump(list(values))
        while self._pending:
            # An object that cannot be taken apart cannot be sent either, and the upload will report it.
            with suppress(Exception):
                if parts := self._parts_of(self._pending.popleft()):
                    self.dump(parts)

    def _parts_of(self, value: Any) -> list[Any]:
        kind = type(value)
        if is_generator(value):
            if not any(value is own for own in global_generators()):
                self.generators.append(value)
            return []
        if issubclass(kind, np.ndarray):
            return [value.tolist()] if value.dtype.hasobject else []
        if issubclass(kind, (np.generic, tensor_class())):
            return []
        if issubclass(kind, ModuleType):
            if is_users_module(value.__name__):
                self._named.append(value)
            return []
        if kind is FunctionType or issubclass(kind, type):
            return self._parts_of_code(value)
        if kind is property:
            return [value.fget, value.fset]
        if kind is cached_property:
            return [value.func]
        if kind is MappingProxyType:
            return [dict(value)]
        return [kind, *_state_of(value)]

    def _parts_of_code(self, code: Any) -> list[Any]:
        by_name = is_importable(code)
        if by_name and not is_users_module(code.__module__):
            if isinstance(code, type):  # MONAI's transforms share a generator that is a class attribute.
                return [each for base in code.__mro__ for each in vars(base).values() if is_generator(each)]
            # A library's decorator may have wrapped the user's function.
            return [vars(code).get("__wrapped__")]
        if by_name and not self._in_modules:
            self._named.append(code)
            return []
        if isinstance(code, type):
            members = {name: value for name, value in vars(code).items() if _is_member(code, name, value)}
            if by_name:
                self._record_variables(code.__module__, code.__qualname__, members, members)
            return [type(code), *code.__bases__, *members.values()]
        defaults = {name: getattr(code, name) for name in ("__defaults__", "__kwdefaults__")}
        if by_name:
            own = {name: value for name, value in (defaults | vars(code)).items() if value is not None}
            self._record_variables(code.__module__, code.__qualname__, own, own.keys() - {"__wrapped__"})
        cells = list(map(cell_content, code.__closure__ or ()))
        return [*defaults.values(), vars(code), *cells, *self._globals_of(code, cells)]

    def _globals_of(self, function: FunctionType, cells: list[Any]) -> list[Any]:
        namespace, uses = function.__globals__, uses_of(function.__code__)
        name = namespace.get("__name__")
        live = getattr(sys.modules.get(str(name)), "__dict__", None) is namespace
        if live and not is_users_module(name) and not _is_sent_whole(name):
            return []
        self.attributes |= uses.attributes
        self.strings |= uses.strings
        self.assigned_globals |= uses.assigned
        self.assigned |= uses.assigned | uses.assigned_attributes
        if uses.assigns_items or "setdefault" in uses.attributes:
            self.assigned |= uses.read | uses.attributes
        names = _public(namespace) if "globals" in uses.read else uses.read - {"__name__", "__file__"}
        if self._in_modules and live and is_users_module(name):
            found = self._record_variables(str(name), "", namespace, names)
        else:
            found = [namespace[each] for each in sorted(names) if each in namespace]
        found += self._modules_of(uses.imports, namespace.get("__package__"))
        if uses.read & _LOOKUPS_BY_NAME or "__dict__" in uses.attributes:
            for module in (*found, *cells):
                if isinstance(module, ModuleType) and is_users_module(module.__name__):
                    self.attributes |= _public(vars(module))
        return found

    def _modules_of(self, imports: list[Import], package: str | None) -> list[Any]:
        """Return the modules that a function's import statements name, with None for those not imported."""
        names = []
        for each in imports:
            name = importlib.util.resolve_name("." * each.level + each.module, package)
            parts = name.split(".")
            names += [".".join(parts[: count + 1]) for count in range(len(parts))]
            self.imported.add(parts[0])
            self.attributes.update(each.names)
        return [sys.modules.get(name) for name in names]

    def _record_variables(self, module: str, holder: str, values: Any, names: Iterable[str]) -> list[Any]:
        found = {Place(module, holder, name): values[name] for name in sorted(values.keys() & set(names))}
        found = {place: value for place, value in found.items() if holder or not place.name.startswith("__")}
        self.variables |= found
        return list(found.values())


def is_users_module(name: Any) -> bool:
    """Whether workers import this module from one of the user's own files, and not from an installed package."""
    module = sys.modules.get(name)
    if module is None or _is_sent_whole(name):
        return False
    if name.partition(".")[0] in OWN_PACKAGES:
        return bool(name.startswith(_PIPELINE_FILE_MODULES))
    spec = module_spec(module)
    paths = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
    return any(map(is_users_file, paths or ()))


def is_importable(code: Any) -> bool:
    """Whether pickling sends only the name of this function or class."""
    found: Any = None if _is_sent_whole(code.__module__) else sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not None and getattr(found, "__func__", found) is code


def _is_sent_whole(module: Any) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module in SCRIPTS or any(f"{module}.".startswith(f"{name}.") for name in by_value)


def _public(namespace: dict[str, Any]) -> set[str]:
    return {name for name in namespace if not name.startswith("__")}


def _is_member(kind: type, name: str, value: Any) -> bool:
    """Whether a class attribute is the user's, and not Python's own description of the class."""
    if name.startswith("__") or issubclass(kind, Enum):
        return isinstance(value, FunctionType)
    return name not in _DESCRIBES_CLASS


def _state_of(value: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", {})
    if type(value).__module__.partition(".")[0] == "feedline":
        # Sources pack their items as they are pickled, and a pipeline file's function is sent by name.
        return [getattr(value, "function", None), attributes]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if "__wrapped__" in attributes:
        return [attributes]
    # An object may leave its generator out of its pickle, and make a new one as it is loaded.
    own = list(filter(is_generator, attributes.values())) if hasattr(value, "__setstate__") else []
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [attributes]
    if isinstance(reduced, str):
        return own
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return [own, make, arguments, state, list(items or ()), list(pairs or ())]
