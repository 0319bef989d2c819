"""What counts of a function or class for a likeness: the user's by what they do, a library's by name."""

import hashlib
import inspect
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from feedline.fingerprint.sampled import origins
from feedline.fingerprint.sampling import ATOMS, encoded
from feedline_engine.functions.bytecode import cell_content, uses_of

_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_WHEREABOUTS = frozenset({"__name__", "__file__", "__doc__", "__package__", "__spec__", "__builtins__"})
_MADE_FOR_TUPLES = frozenset({"__new__", "_make", "_replace", "_asdict", "_field_defaults"})
_MODULE_DEPTH = 4


def library_name(value: Any) -> str | None:
    """Return the name of a function or class that counts by nothing else."""
    if isinstance(value, type):
        return None if origins.is_users_class(value) else origins.name_of(value)
    inner = inspect.unwrap(value)
    if origins.is_users(value.__globals__):
        return None
    if isinstance(inner, FunctionType) and origins.is_users(inner.__globals__):
        return None
    if "<locals>" in value.__qualname__ and value.__closure__:
        return None
    return origins.library_name(value.__module__, value.__qualname__)


def parts_of(value: Any) -> list[Any]:
    return _of_class(value) if isinstance(value, type) else _of_function(value)


def _of_function(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    cells = list(map(cell_content, function.__closure__ or ()))
    if not origins.is_users(namespace):
        home = origins.public_module(namespace["__name__"])
        if wrapped := vars(function).get("__wrapped__"):
            return ["decorated", home, wrapped]
        settings = [cell for cell in cells if type(cell) in ATOMS or type(cell) is tuple or callable(cell)]
        return ["made", origins.library_name(home, function.__qualname__), *settings]
    uses = uses_of(code)
    parts = [_of_code(code), function.__defaults__, function.__kwdefaults__, vars(function) or None]
    # A global that the function assigns is a cache, which each process fills for itself.
    names = sorted(name for name in uses.read - uses.assigned - _WHEREABOUTS if name in namespace)
    for value in (*cells, *(namespace[name] for name in names)):
        parts += _reached(value, uses.attributes, _MODULE_DEPTH)
    return parts


def _reached(value: Any, attributes: Iterable[str], depth: int) -> list[Any]:
    """Of a user's module, only what the function may read counts, such as `config.SIZE`."""
    if not issubclass(type(value), ModuleType):
        return [value]
    found = object.__getattribute__(value, "__dict__")  # plain access would wake a lazy module
    if not origins.is_users(found):
        return [origins.public_module(found["__name__"])]
    names = sorted(name for name in attributes if depth and name in found and not name.startswith("__"))
    return [part for name in names for part in (name, *_reached(found[name], attributes, depth - 1))]


@lru_cache(maxsize=4096)
def _of_code(code: CodeType) -> bytes:
    constants = list(code.co_consts)
    if constants and isinstance(constants[0], str) and 0 not in uses_of(code).own_constants:
        constants[0] = None  # the docstring
    if "__firstlineno__" in code.co_names:  # the body of a class
        constants = [None if each == code.co_firstlineno else each for each in constants]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    outline = code.co_code, code.co_exceptiontable, code.co_flags & _CALLING_FLAGS, counts, arguments
    return hashlib.sha256(encoded((outline, code.co_names, list(map(_constant, constants))))).digest()


def _constant(value: Any) -> bytes:
    if isinstance(value, CodeType):
        return _of_code(value)
    if isinstance(value, frozenset):
        return encoded(sorted(map(_constant, value)))
    return encoded(value)


def _of_class(kind: type) -> list[Any]:
    parts: list[Any] = [kind.__name__, *kind.__bases__]
    generated = _MADE_FOR_TUPLES.union(vars(kind)["_fields"]) if _is_named_tuple(kind) else ()
    for name, member in sorted(vars(kind).items()):
        if name not in generated and _is_written(name, member):
            parts += name, member
    return parts


def _is_named_tuple(kind: type) -> bool:
    return kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def _is_written(name: str, member: Any) -> bool:
    """Leave out what Python adds to a class, which differs between its versions."""
    if name == "_abc_impl" or isinstance(member, GetSetDescriptorType | MemberDescriptorType):
        return False
    if not (name.startswith("_") and name.endswith("_")):
        return True
    wrappers = FunctionType, classmethod, staticmethod
    function = inspect.unwrap(member) if type(member) in wrappers else None
    return (
        isinstance(function, FunctionType)
        and origins.is_users(function.__globals__)
        and not function.__code__.co_qualname.startswith("__create_fn__")  # a dataclass's
    )
