"""What an argument accepts, read from its annotation."""

from __future__ import annotations

import collections.abc
import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

import feedline as fl
from feedline.io.files import PATH_MARK


class Kind(enum.Enum):
    """The values are how messages name them."""

    INT = "a whole number"
    FLOAT = "a number"
    BOOL = "true or false"
    TEXT = "text"
    BYTES = "bytes"
    AUTO = "auto"
    PATH = "a path"
    DTYPE = "a dtype such as float32"
    FUNCTION = "a function (module:function)"
    DATASET = "a dataset (a nested `pipeline:`)"
    OPTIONS = "a mapping of options"
    SPEC = "a spec such as {shape: [3], dtype: float32}"
    LIST = "a list"
    TUPLE = "a list of fixed length"
    MAPPING = "a mapping"
    ANY = "any value"
    NONE = "null"


@dataclass(slots=True)
class Accepts:
    """A union, flattened."""

    kinds: set[Kind] = field(default_factory=set)
    choices: dict[str, object] = field(default_factory=dict)  # literals and enum members, as they are written
    inner: Accepts | None = None  # a list's items or a mapping's values

    def __contains__(self, kind: Kind) -> bool:
        return kind in self.kinds

    def __str__(self) -> str:
        return " or ".join([*self.choices, *(kind.value for kind in Kind if kind in self)])

    @property
    def members(self) -> Accepts:
        return self.inner or Accepts({Kind.ANY})

    def plus(self, kind: Kind) -> Accepts:
        return Accepts(self.kinds | {kind}, self.choices, self.inner)


_SIMPLE: dict[object, Kind] = {
    int: Kind.INT,
    float: Kind.FLOAT,
    bool: Kind.BOOL,
    str: Kind.TEXT,
    bytes: Kind.BYTES,
    None: Kind.NONE,
    type(None): Kind.NONE,
    collections.abc.Callable: Kind.FUNCTION,
    np.dtype: Kind.DTYPE,
    typing.Self: Kind.DATASET,
}
_LISTS = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)


def accepts(hints: Iterable[object]) -> Accepts:
    """What the union of `hints` accepts. A type that YAML has no spelling for accepts any value."""
    result = Accepts()
    ours: dict[object, Kind] = {fl.Options: Kind.OPTIONS, fl.TensorSpec: Kind.SPEC}
    pending, inner = list(hints), list[object]()
    while pending:
        hint = pending.pop(0)
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is Annotated and PATH_MARK in arguments[1:]:
            result.kinds.add(Kind.PATH)
            if Kind.LIST in accepts(arguments[:1]):
                result.kinds.add(Kind.LIST)
                inner.append(Annotated[str, PATH_MARK])
        elif origin is Annotated:
            pending.append(arguments[0])
        elif origin in (typing.Union, types.UnionType):
            pending += arguments
        elif type(origin).__name__ == "TypeAliasType":
            pending.append(typing.cast(Any, origin).__value__)
        elif origin is Literal:
            result.choices |= {str(choice): choice for choice in arguments}
        elif isinstance(origin, enum.EnumMeta):
            members: dict[str, object] = dict(origin.__members__)
            result.choices |= {name.lower(): member for name, member in members.items()}
        elif origin is not object and origin in fl.Dataset.__mro__:  # the class is put together from bases
            result.kinds.add(Kind.DATASET)
        elif origin in _LISTS or origin is tuple:
            result.kinds.add(Kind.TUPLE if origin is tuple else Kind.LIST)
            inner += [argument for argument in arguments if argument is not ...] or [Any]
        elif origin in (dict, collections.abc.Mapping):
            result.kinds.add(Kind.MAPPING)
            inner += arguments[1:] or [Any]
        else:
            result.kinds.add(_SIMPLE.get(origin) or ours.get(origin, Kind.ANY))
    if Kind.DTYPE in result:  # DTypeLike is a wide union, of which a file needs only the names
        return Accepts(result.kinds & {Kind.DTYPE, Kind.NONE})
    result.inner = accepts(inner) if inner else None
    return result


def resolve(function: Callable[..., object], annotation: object) -> object:
    """One of `function`'s annotations as a type; `Any` if it is missing or names what is not imported."""
    if annotation is inspect.Parameter.empty:
        return Any
    owner = function.__init__ if inspect.isclass(function) else function
    scope = getattr(inspect.unwrap(owner), "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, {"Dataset": fl.Dataset} | scope, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any
