"""Digests of functions and classes. The user's count by what they do; installed ones by name and version."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from feedline.fingerprint.modules import Owner
from feedline_protocol.functions.bytecode import Uses, cell_content, uses_of

if TYPE_CHECKING:
    from feedline.fingerprint.values import Digester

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
        return digester.join("installed", function.__module__, function.__qualname__, home)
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
        return digester.join("installed", kind.__module__, kind.__qualname__, home)
    members = {name: value for name, value in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
    with digester.forgiving(owner is not Owner.SCRIPT):
        return digester.join("class", kind.__name__, home, type(kind), kind.__bases__, members)


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value
