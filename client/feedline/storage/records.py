"""One stored element as bytes. Later releases must read this format, so it shares nothing with the wire layout."""

import sys
import zlib
from collections import namedtuple
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import Any

import msgpack
import numpy as np

from feedline.stored_names import unpickle
from feedline_protocol import pickling
from feedline_protocol.elements import tensors
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_PLAIN, _DEFLATED = b"\0", b"\1"
_DEFLATED_FROM = 64  # Records of fewer bytes do not shrink.
_DEEPEST = 100
_NATIVE = frozenset({type(None), bool, float, str, bytes})


class Tag(IntEnum):
    TUPLE = 0
    LIST = 1
    DICT = 2
    NAMED = 3
    ARRAY = 4
    SCALAR = 5
    OBJECTS = 6
    TENSOR = 7
    INTEGER = 8
    SPEC = 9
    PICKLE = 10


class Encoder:
    """Encodes one chunk's elements, and notes the named tuple classes that they use."""

    def __init__(self, compress: bool) -> None:
        self._compress = compress
        self._classes: dict[Any, int] = {}
        self._pack = msgpack.Packer(unicode_errors="surrogatepass").pack

    def record(self, value: Any) -> bytes:
        try:
            tree = self._tree(value, 0)
        except RecursionError:  # The value may contain itself.
            tree = [Tag.PICKLE, *_pickled(value)]
        body: bytes = self._pack(tree)
        small = zlib.compress(body, 3) if self._compress and len(body) >= _DEFLATED_FROM else body
        return _DEFLATED + small if len(small) < len(body) else _PLAIN + body

    def class_table(self) -> bytes:
        table: bytes = self._pack([[kind.__name__, kind._fields, *_pickled(kind)] for kind in self._classes])
        return table

    def _tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _NATIVE:
            return value
        if kind is int:
            return value if -(1 << 63) <= value < 1 << 64 else [Tag.INTEGER, hex(value)]
        depth += 1
        if depth > _DEEPEST:
            raise RecursionError
        if kind is tuple or kind is list:
            return [Tag.TUPLE if kind is tuple else Tag.LIST, self._trees(value, depth)]
        if kind is dict:
            return [Tag.DICT, self._trees(value, depth), self._trees(value.values(), depth)]
        if kind is np.ndarray or kind is np.memmap:
            if value.dtype.kind in "biufcmMSU" and value.itemsize:
                return [Tag.ARRAY, value.dtype.str, value.shape, value.tobytes()]
            if value.dtype.kind == "O":
                return [Tag.OBJECTS, value.shape, self._trees(value.flat, depth)]
        elif isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
            return [Tag.SCALAR, value.dtype.str, value.tobytes()]
        elif isinstance(value, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", None):
            return [Tag.NAMED, self._classes.setdefault(kind, len(self._classes)), self._trees(value, depth)]
        elif tensors.is_tensor(value):
            array, name = tensors.to_array(value)
            return [Tag.TENSOR, name, self._tree(array, depth)]
        elif kind is TensorSpec and value.dtype.kind != "V":
            return [Tag.SPEC, value.shape, value.dtype.str]
        return [Tag.PICKLE, *_pickled(value)]

    def _trees(self, values: Any, depth: int) -> list[Any]:
        return [self._tree(value, depth) for value in values]


def _pickled(value: Any) -> tuple[bytes, str | None]:
    """Return a pickle and, if it holds bytecode, the only Python that can safely load it."""
    data = pickling.dumps(value)
    return data, _PYTHON if b"\x8c\x07marshal" in data else None


#: Returns a chunk's named tuple classes, which are read only if an element needs one.
Classes = Callable[[], list[Any]]


def decode(record: memoryview, classes: Classes) -> Any:
    body = zlib.decompress(record[1:]) if record[0] else record[1:]
    return _value(msgpack.unpackb(body, unicode_errors="surrogatepass"), classes)


def _value(tree: Any, classes: Classes) -> Any:
    if type(tree) is not list:
        return tree
    return _READERS[tree[0]](classes, *tree[1:])


def _values(classes: Classes, trees: list[Any]) -> list[Any]:
    return [_value(tree, classes) if type(tree) is list else tree for tree in trees]


def _dict(classes: Classes, keys: list[Any], parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(_values(classes, keys), _values(classes, parts), strict=True))


def _objects(classes: Classes, shape: list[int], parts: list[Any]) -> Any:
    return np.fromiter(_values(classes, parts), object, prod(shape)).reshape(shape)


def _unpickle(data: bytes, python: str | None) -> Any:
    if python not in (None, _PYTHON):
        raise PipelineError(
            f"it holds a class or function from a script that ran on Python {python}, and this is {_PYTHON}"
        )
    return unpickle(data)


_READERS: dict[int, Callable[..., Any]] = {
    Tag.TUPLE: lambda classes, parts: tuple(_values(classes, parts)),
    Tag.LIST: _values,
    Tag.DICT: _dict,
    Tag.NAMED: lambda classes, number, parts: tuple.__new__(classes()[number], _values(classes, parts)),
    Tag.ARRAY: lambda _, dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    Tag.SCALAR: lambda _, dtype, data: np.frombuffer(data, dtype)[0],
    Tag.OBJECTS: _objects,
    Tag.TENSOR: lambda classes, name, array: tensors.from_array(_value(array, classes), name),
    Tag.INTEGER: lambda _, digits: int(digits, 16),
    Tag.SPEC: lambda _, shape, dtype: TensorSpec(shape, dtype),
    Tag.PICKLE: lambda _, data, python: _unpickle(data, python),
}


@lru_cache(maxsize=64)
def load_classes(table: bytes) -> list[Any]:
    return [_named_tuple(*entry) for entry in msgpack.unpackb(table)]


def _named_tuple(name: str, fields: list[str], data: bytes, python: str | None) -> Any:
    with suppress(ImportError, AttributeError, PipelineError):
        kind = _unpickle(data, python)
        if list(kind._fields) == fields:
            return kind
    return _substitute(name, tuple(fields))  # The data outlives the class that it was written with.


@lru_cache(maxsize=256)
def _substitute(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
