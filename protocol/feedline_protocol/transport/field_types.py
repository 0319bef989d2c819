"""Checking values that came over a socket against the annotations of the class that holds them."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, cast, get_args, get_origin

import numpy as np

from feedline_protocol.errors import ProtocolError

_DEEPEST = 100  # msgpack reads deeper values than it can write back
_SCALARS = frozenset({NoneType, bool, int, float, str, bytes, range, np.ndarray})
_ACCEPTED: dict[Any, Any] = {float: (int, float), bool: (int, NoneType)}  # flags are only tested for truth

Test = Callable[[Any], bool]


def check_fields(holder: type, values: Iterable[tuple[str, Any]]) -> None:
    for name, value in values:
        if not _test_of_field(holder, name)(value):
            raise ProtocolError(
                f"malformed message: {holder.__name__}.{name} cannot be this {type(value).__name__}"
            )


@cache
def _test_of_field(holder: type, name: str) -> Test:
    annotation = next(field.type for field in fields(holder) if field.name == name)
    if isinstance(annotation, str):  # only this one: other fields may name types that are not imported
        owner = next(base for base in holder.__mro__ if name in vars(base).get("__annotations__", ()))
        annotation = eval(annotation, vars(sys.modules[owner.__module__]))
    return _test_of(annotation)


def _test_of(annotation: Any) -> Test:
    origin, arguments = get_origin(annotation), get_args(annotation)
    tests = [_test_of(argument) for argument in arguments if argument is not ...]
    if annotation is Any:
        return _is_plain
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        return lambda value: (
            isinstance(value, dict) and all(map(tests[0], value)) and all(map(tests[1], value.values()))
        )
    if origin is tuple and ... in arguments:
        return lambda value: isinstance(value, tuple | list) and all(map(tests[0], value))
    if origin is tuple:
        return lambda value: (
            isinstance(value, tuple | list)
            and len(value) == len(tests)
            and all(test(part) for test, part in zip(tests, value, strict=True))
        )
    if is_dataclass(annotation):
        holder = cast(type, annotation)
        tests_by_name = {field.name: _test_of_field(holder, field.name) for field in fields(annotation)}
        return lambda value: (
            type(value) is holder and all(tests_by_name[name](part) for name, part in vars(value).items())
        )
    accepted = _ACCEPTED.get(annotation, annotation)
    return lambda value: isinstance(value, accepted)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in _SCALARS:
        return True
    parts = (*value, *value.values()) if isinstance(value, dict) else value
    return (
        isinstance(parts, tuple | list)
        and depth < _DEEPEST
        and (_SCALARS.issuperset(map(type, parts)) or all(_is_plain(part, depth + 1) for part in parts))
    )
