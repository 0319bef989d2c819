"""Digests of Python values, functions and classes, by their content alone.

Pickles will not do: their bytes depend on which objects are shared, on hash order and on line numbers.
"""

from __future__ import annotations

import hashlib
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.fingerprint.modules import Modules, Owner
from feedline.fingerprint.sampling import ATOMS, encoded
from feedline.stored_names import is_ours, stored_attributes, stored_name
from feedline_engine.functions.bytecode import Uses, cell_content, uses_of
from feedline_protocol.elements import tensors

_AT_ONCE = 1 << 16  # items of a list or array


def hook_of(value: Any) -> Any:
    return getattr(type(value), "__fingerprint__", None)


def _hashed(parts: Iterable[Any]) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return b"#" + total.digest()  # no marshalled value starts so


def _plain(value: Any) -> bytes:
    data = encoded(value)
    return data if len(data) < 64 else _hashed([data])


def _array_bytes(array: NDArray[Any]) -> Iterator[Any]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8) if array.nbytes else b""
    else:
        for start in range(0, array.size, _AT_ONCE):
            yield array.flat[start : start + _AT_ONCE].tobytes()


class Digester:
    def __init__(self) -> None:
        self.modules = Modules()
        self._done: dict[int, tuple[Any, bytes]] = {}  # holds each object, so that its id is not reused
        self._open: dict[int, int] = {}  # the depth of each object that is being digested
        self._forgiving = False
        #: The variables of users' modules that the digests so far depend on, by module and name.
        self.variables: set[tuple[str, str]] = set()

    def join(self, *parts: Any) -> bytes:
        return _hashed(map(self.digest, parts))

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and len(value) < 8 and ATOMS.issuperset(map(type, value))):
            return _plain(value)
        key = id(value)
        if key in self._done:
            return self._done[key][1]
        if key in self._open:
            return self.join("cycle", len(self._open) - self._open[key])
        self._open[key] = len(self._open)
        try:
            digest = self.compound(value)
        finally:
            del self._open[key]
        self._done[key] = value, digest
        return digest

    @contextmanager
    def forgiving(self, allowed: bool = True) -> Iterator[None]:
        """Let locks and open files count by their type. A module's text says how it makes its own."""
        before, self._forgiving = self._forgiving, self._forgiving or allowed
        try:
            yield
        finally:
            self._forgiving = before

    def compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple or kind is list:
            return _hashed(self._sequence(kind.__name__, value))
        if kind is dict:
            return self.join("dict", list(value), list(value.values()))
        if hook := hook_of(value):
            return self.join("hook", stored_name(kind)[1], hook(value))
        if issubclass(kind, set | frozenset):
            return self.join("set", kind, sorted(map(self._member, value)), getattr(value, "__dict__", None))
        if kind is np.ndarray or kind is np.memmap:
            return self._array(np.asarray(value))
        if issubclass(kind, np.number | np.bool_):
            return self.join("scalar", value.dtype.str, value.tobytes())
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            return self.join("tensor", kind, str(value.layout), *tensors.to_array(dense))
        if kind is FunctionType:
            return of_function(self, value)
        if kind is CodeType:
            return of_code(self, value)
        if issubclass(kind, type):
            return of_class(self, value)
        if issubclass(kind, ModuleType):
            return self.join("module", self.modules.describe(vars(value)))
        if kind is MethodType:
            return self.join("method", value.__func__, value.__self__)
        if kind is BuiltinFunctionType:
            return self.join("builtin", value.__qualname__, value.__module__, value.__self__)
        if issubclass(kind, cached_property):
            return self.join("cached_property", value.func)
        if issubclass(kind, Enum):
            return self.join("member", kind, value._name_, value._value_)
        if value is vars(random)["_inst"] or value is vars(np.random.mtrand)["_rand"]:
            return self.join("global generator", kind)  # behind `from random import random`
        return self._reduced(value)

    def _sequence(self, tag: str, items: Any) -> Iterator[bytes]:
        yield _plain((tag, len(items)))
        for start in range(0, len(items), _AT_ONCE):
            part = items[start : start + _AT_ONCE]
            yield _plain(part) if ATOMS.issuperset(map(type, part)) else self.join(*part)

    def _member(self, value: Any) -> bytes:
        # Within a cycle a digest depends on the way in, so a set's order must leave no trace.
        known = len(self._done)
        digest = self.digest(value)
        while len(self._done) > known:
            self._done.popitem()
        return digest

    def _array(self, array: NDArray[Any]) -> bytes:
        content: Any
        if array.dtype.names:  # the padding between fields is arbitrary
            content = {name: array[name] for name in array.dtype.names}
        elif array.dtype.hasobject:
            content = array.ravel().tolist()
        else:
            content = _hashed(_array_bytes(array))
        return self.join("array", str(array.dtype), array.shape, content)

    def _reduced(self, value: Any) -> bytes:
        """Digest an object by the parts that pickling would send to a worker."""
        kind = type(value)
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if self._forgiving:
                return self.join("opaque", kind.__qualname__)
            raise TypeError(
                f"it uses a {kind.__qualname__}, whose content cannot be read ({error})"
            ) from error
        if isinstance(reduced, str):  # a global, such as a function under lru_cache
            home = self.modules.describe_name(getattr(value, "__module__", None) or kind.__module__)
            return self.join("global", reduced, home, getattr(value, "__wrapped__", None))
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if is_ours(kind.__module__) and isinstance(state, dict):
            state = stored_attributes(state)
        # Merely looking at a partial's `__dict__` turns None into an empty dict.
        if isinstance(value, partial) and state:
            state = (*state[:3], state[3] or None)
        return self.join("object", kind, make, arguments, state, list(items or ()), list(pairs or ()))


HEAP_TYPE = 1 << 9  # a class without this flag is written in C
# These say where a class was written, appear only once it has been used, or repeat what its methods hold.
_BOOKKEEPING = frozenset(
    {
        *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"),
        *("__slotnames__", "__annotations__", "_abc_impl", "_value2member_map_", "__dataclass_params__"),
        *("__dataclass_fields__", "__orig_bases__", "__parameters__", "__type_params__"),
    }
)


def of_code(digester: Digester, code: CodeType) -> bytes:
    return digester.join(
        "code",
        (code.co_code, code.co_exceptiontable, code.co_flags & ~inspect.CO_NESTED),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_consts,
    )


def of_function(digester: Digester, function: FunctionType) -> bytes:
    namespace, modules = function.__globals__, digester.modules
    owner, home = modules.owner(namespace), modules.describe(namespace)
    importable = owner is not Owner.SCRIPT and _is_importable(function)
    # A library's decorator may have given its wrapper the name of a user's function.
    if importable and owner is Owner.INSTALLED and modules.owner_of_name(function.__module__) is owner:
        return _of_installed(digester, function, home)
    with digester.forgiving(importable):
        cells = list(map(cell_content, function.__closure__ or ()))
        own = digester.join(
            function.__code__, function.__defaults__, function.__kwdefaults__, cells, vars(function)
        )
    if owner is Owner.INSTALLED:
        return digester.join("function", home, own)
    uses = uses_of(function.__code__)
    # A global that a module's function assigns is a cache, which each worker fills for itself.
    names = uses.read - uses.assigned if importable else uses.read
    used = {name: namespace[name] for name in sorted(names - {"__name__"}) if name in namespace}
    digester.variables.update((namespace.get("__name__", ""), name) for name in used)
    with digester.forgiving(owner is Owner.USER):
        outside = digester.digest(used)
    with digester.forgiving():
        reached = digester.digest([_attributes(digester, value, uses) for value in (*used.values(), *cells)])
    return digester.join("function", home, own, outside, reached, modules.imported(namespace, uses.imports))


def _attributes(digester: Digester, value: Any, uses: Uses) -> dict[str, Any]:
    """Return what a function may read from a user's module, such as `config.SIZE`."""
    if not isinstance(value, ModuleType) or digester.modules.owner(vars(value)) is Owner.INSTALLED:
        return {}
    found = vars(value)
    digester.variables.update((value.__name__, name) for name in uses.attributes)
    return {
        name: found[name] for name in sorted(uses.attributes) if name in found and not name.startswith("__")
    }


def of_class(digester: Digester, kind: type) -> bytes:
    modules = digester.modules
    owner, home = modules.owner_of_name(kind.__module__), modules.describe_name(kind.__module__)
    if not kind.__flags__ & HEAP_TYPE or (owner is Owner.INSTALLED and _is_importable(kind)):
        return _of_installed(digester, kind, home)
    members = {name: value for name, value in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
    with digester.forgiving(owner is not Owner.SCRIPT):
        return digester.join("class", kind.__name__, home, type(kind), kind.__bases__, members)


def _of_installed(digester: Digester, value: Any, home: str) -> bytes:
    module, name = stored_name(value)
    return digester.join("installed", module, name, home.replace(f"{value.__module__} ", f"{module} ", 1))


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value
