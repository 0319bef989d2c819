"""What counts of an object for a likeness. Nothing is pickled: that is slow, and shows libraries' internals."""

import array
import collections
import dataclasses
import functools
import inspect
import os
import re
import struct
import types
from collections.abc import Callable
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np

from feedline.fingerprint.sampled import libraries, origins
from feedline.fingerprint.sampled.attributes import attribute_filter, attributes_of, fields_of, slots_of
from feedline.fingerprint.sampling import WHOLE_ITEMS
from feedline.stored_names import OURS, stored_attributes
from feedline.variable import Variable
from feedline_engine.operators.tuning import Prefetch
from feedline_engine.plan import HasPlan, Node

Reader = Callable[[Any], list[Any]]

# Their objects hold the state of a process, not settings.
_RUNNING = (
    *("asyncio", "concurrent", "contextvars", "ctypes", "io", "logging", "mmap", "multiprocessing", "os"),
    *("queue", "random", "socket", "sqlite3", "subprocess", "tempfile", "thread", "threading", "weakref"),
    *("bz2", "gzip", "lzma", "tarfile", "zipfile", "weakrefset", "typing", "numpy.random"),
    *("boto3", "botocore", "cachetools", "fsspec", "httpx", "loguru", "requests", "tqdm", "urllib3"),
)
_BY_TEXT = frozenset({"datetime", "decimal", "fractions", "uuid", "zoneinfo"})
_BUILT_IN: dict[type, Callable[[Any], Any]] = {
    **{kind: vars(kind)["__getnewargs__"] for kind in (str, bytes, int, float, tuple)},
    list: list.copy,
    dict: lambda value: dict(value) if len(value) <= WHOLE_ITEMS else _start(value.items(), len(value)),
    set: set,
    frozenset: frozenset,
    collections.deque: lambda value: _start(value, len(value)),
}


def parts_of(value: Any) -> list[Any]:
    kind: type = type(value)
    return _reader(kind)(value)


def _start(items: Any, length: int) -> Any:
    return length, list(islice(items, WHOLE_ITEMS))


def _of_builtin(value: Any) -> list[Any]:
    owner = value.__self__
    if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
        return [origins.library_name(value.__module__, value.__name__)]
    return ["method", value.__name__, owner]


def _of_method(value: Any) -> list[Any]:
    function = value.__func__
    if isinstance(function, types.FunctionType) and not origins.is_users(
        inspect.unwrap(function).__globals__
    ):
        function = function.__name__  # it may move to another base class, or to C
    return ["method", function, value.__self__]


def _of_plan(plan: Node) -> list[Any]:
    parts: list[Any] = ["plan"]
    for node in plan.walk():
        if not isinstance(node, Prefetch):
            settings = fields_of(node)
            settings.pop("drawn", None)
            if getattr(node, "payload_is_derived", False):
                settings.pop("payload", None)
            parts += node.stored_name, len(node.inputs), *_flat(settings)
    return parts


_READERS: list[tuple[Any, Reader]] = [
    (Node, _of_plan),
    (HasPlan, lambda value: _of_plan(value._plan)),
    (Enum, lambda value: [type(value), value._name_, value._value_]),
    (types.ModuleType, lambda value: ["module", value.__name__.rpartition(".")[2]]),
    (types.MethodType, _of_method),
    ((types.BuiltinFunctionType, types.MethodWrapperType), _of_builtin),
    ((types.MethodDescriptorType, types.WrapperDescriptorType), lambda value: [value.__qualname__]),
    ((staticmethod, classmethod), lambda value: [value.__func__]),
    (property, lambda value: ["property", value.fget]),
    (functools.cached_property, lambda value: ["property", value.func]),
    (
        (functools.partial, functools.partialmethod),
        lambda value: ["partial", value.func, value.args, *_flat(value.keywords)],
    ),
    (types.MappingProxyType, lambda value: [_BUILT_IN[dict](value)]),
    ((range, slice), lambda value: [type(value), value.start, value.stop, value.step]),
    ((bytearray, memoryview, array.array), lambda value: [np.asarray(memoryview(value))]),
    (re.Pattern, lambda value: ["pattern", value.pattern, value.flags]),
    (struct.Struct, lambda value: ["struct", value.format]),
    (np.ma.MaskedArray, lambda value: [np.asarray(value), np.asarray(value.mask)]),
    ((np.ndarray, np.generic), lambda value: ["numpy", np.asarray(value)]),
    (np.dtype, lambda value: ["dtype", value.descr if value.names else value.str]),
    (np.ufunc, lambda value: ["ufunc", value.__name__]),
    (np.vectorize, lambda value: ["vectorize", value.pyfunc, value.otypes, value.signature]),
]


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Reader:
    users = origins.is_users_class(kind)
    if issubclass(kind, Variable):
        return lambda value: ["Variable", value.name]
    if hasattr(kind, "__sampled_fingerprint__") and not users:
        return lambda value: list(value.__sampled_fingerprint__())
    if hasattr(kind, "__fingerprint__"):
        return lambda value: ["hook", kind.__name__, value.__fingerprint__()]
    for kinds, reader in _READERS:
        if issubclass(kind, kinds):
            return reader
    for base in kind.__mro__:
        if known := libraries.READERS.get((origins.package_of(base.__module__), base.__name__)):
            extended = users and origins.package_of(kind.__module__) != origins.package_of(base.__module__)
            return (lambda value: [kind, *known(value)]) if extended else known
    return _reader_of_others(kind, users)


def _reader_of_others(kind: type, users: bool) -> Reader:
    home = "" if users else origins.public_module(kind.__module__)
    if (
        home in _RUNNING
        or origins.package_of(home) in _RUNNING
        or (home, kind.__name__) == ("feedline", "LocalCache")
    ):
        return lambda value: [kind]
    if home in _BY_TEXT:
        return lambda value: [kind, str(value)]
    if home == "pathlib":
        return lambda value: ["path", os.fspath(value)]
    if home == "operator":
        return lambda value: list(value.__reduce__())
    if origins.package_of(kind.__module__) in OURS and not users and dataclasses.is_dataclass(kind):
        return lambda value: [kind, *_flat(stored_attributes(fields_of(value)))]
    content = next((_BUILT_IN[base] for base in kind.__mro__ if base in _BUILT_IN), None)
    slots, counts = slots_of(kind), attribute_filter(kind, users)

    def read(value: Any) -> list[Any]:
        state = attributes_of(value, slots)
        if not users and "__wrapped__" in state:  # such as a function under lru_cache
            return [state["__wrapped__"]]
        if not users and callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            state["name"] = name
        settings = {name: each for name, each in state.items() if counts(name, each)}
        return [kind, content(value) if content else None, *_flat(settings)]

    return read


def _flat(settings: dict[str, Any]) -> list[Any]:
    if len(settings) > WHOLE_ITEMS:
        return [settings]
    return [part for name in sorted(settings) for part in (name, settings[name])]
