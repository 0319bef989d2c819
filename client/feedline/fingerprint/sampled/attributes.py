"""Which of an object's attributes are settings, and so count for a likeness."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from feedline.fingerprint.sampled import origins
from feedline.fingerprint.sampling import ATOMS


def fields_of(value: Any) -> dict[str, Any]:
    """Feedline may add a field, so one at its default is left out."""
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not field.name.startswith("_")
        and not field.metadata.get("no_effect")
        and not _is_default(getattr(value, field.name), field.default)
    }


def slots_of(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def attributes_of(value: Any, slots: list[tuple[str, Any]]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    with suppress(AttributeError):
        state |= object.__getattribute__(value, "__dict__")
    for name, slot in slots:
        with suppress(AttributeError):
            state[name] = slot.__get__(value)
    return state


def attribute_filter(kind: type, users: bool) -> Callable[[str, Any], bool]:
    libraries = [base for base in kind.__mro__[:-1] if not origins.is_users_class(base)]
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    cached = {name for name, member in members.items() if isinstance(member, functools.cached_property)}
    defaults = {name: value for base in reversed(libraries) for name, value in _defaults(base).items()}
    own = _names_used_by(kind) if users else frozenset()
    all_own = users and not any(
        isinstance(vars(base).get("__init__"), types.FunctionType) for base in libraries
    )
    is_network = any(origins.name_of(base) == "torch.nn.modules.module.Module" for base in libraries)

    def counts(name: str, value: Any) -> bool:
        if name in cached or name == "__orig_class__":
            return False
        if all_own or name in own:
            return True
        if is_network and name in ("_modules", "_parameters", "_buffers"):
            return bool(value)
        bare = name.lstrip("_")
        if value is None or (bare != name and bare not in defaults) or "cache" in bare:
            return False
        # An upgrade may add a setting, so one at its default is left out.
        return bare not in defaults or not _is_default(value, defaults[bare])

    return counts


def _defaults(kind: type) -> dict[str, Any]:
    made = vars(kind).get("__init__")
    if not isinstance(made, types.FunctionType):
        return {}
    return {name: each.default for name, each in inspect.signature(made).parameters.items()}


def _is_default(value: Any, default: Any) -> bool:
    if type(value) is tuple and type(default) is tuple:
        return len(value) == len(default) and all(map(_is_default, value, default))
    return value is default or (type(value) is type(default) and type(value) in ATOMS and value == default)


@functools.lru_cache(maxsize=1024)
def _names_used_by(kind: type) -> frozenset[str]:
    """Return the names that the user's methods of a class mention."""
    names: set[str] = set()
    for base in filter(origins.is_users_class, kind.__mro__):
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                names.update(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)
    return frozenset(names)
