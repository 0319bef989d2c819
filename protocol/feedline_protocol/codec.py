"""Messages as bytes, frames of them on a stream, and checks of the fields that arrive."""

import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, cast, get_args, get_origin

import msgpack
import numpy as np

from feedline_protocol import errors
from feedline_protocol.errors import FeedlineError, ProtocolError
from feedline_protocol.messages import MESSAGES, Message, Refused
from feedline_protocol.refs import KINDS, Refs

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


VERSION = 3
MAX_MESSAGE = 1 << 28
MAX_SOCKET_PATH = 107
_DATA_SUFFIX = ".z"

_FRAME = struct.Struct("<II")  # the message's length, and the number of the request that it is or answers
_SHALLOW = 8  # extensions within extensions
_MESSAGE, _REFS, _ARRAY, _RANGE = range(4)
_PREFIX = VERSION.to_bytes(2, "little")


def encode(message: Message) -> bytes:
    return _PREFIX + _pack(_flat(message))


def decode(data: bytes) -> Message:
    if data[:2] != _PREFIX:
        version = int.from_bytes(data[:2], "little")
        raise ProtocolError(
            f"the other side speaks protocol version {version}, and this side version {VERSION}. "
            "Install one Feedline release for both, and restart the daemon."
        )
    try:
        name, *values = _unpack(memoryview(data)[2:])
        return MESSAGES[name](*values)
    except Exception as error:
        # The error may hold what was sent, and that may be too deep for `repr`.
        reasons = [reason for reason in error.args if isinstance(reason, str)]
        raise ProtocolError(f"malformed message: {type(error).__name__} {reasons!r:.200}") from None


def _flat(message: Message) -> tuple[Any, ...]:
    return type(message).__name__, *vars(message).values()


def _pack(value: Any) -> bytes:
    # File names need not be UTF-8.
    return msgpack.Packer(default=_extend, unicode_errors="surrogatepass", buf_size=512).pack(value)  # type: ignore[no-any-return]


def _unpack(data: Any, depth: int = 0) -> Any:
    if depth < _SHALLOW:
        return msgpack.unpackb(
            data, use_list=False, strict_map_key=False, ext_hook=_HOOKS[depth], unicode_errors="surrogatepass"
        )
    if depth * len(data) > _SHALLOW * MAX_MESSAGE:  # each level holds a copy
        raise ValueError("it is nested too deeply for its size")
    # `unpackb` takes 40 kB of the C stack for each level, and would overflow it. This takes the heap.
    unpacker = msgpack.Unpacker(
        use_list=False,
        strict_map_key=False,
        ext_hook=partial(_restore, depth + 1),
        unicode_errors="surrogatepass",
        max_buffer_size=len(data),
    )
    unpacker.feed(data)
    return unpacker.unpack()


def _extend(value: Any) -> Any:
    parts: tuple[Any, ...]
    if isinstance(value, Refs):
        code, parts = _REFS, (type(value).__name__, *value.wire_fields())
    elif isinstance(value, range):
        code, parts = _RANGE, (value.start, value.stop)
    elif isinstance(value, np.ndarray):
        code, parts = _ARRAY, (value.dtype.str, value.tobytes())
    elif isinstance(value, Message):
        code, parts = _MESSAGE, _flat(value)
    else:
        raise TypeError(f"a message cannot hold {value!r:.100}")
    return tuple.__new__(msgpack.ExtType, (code, _pack(parts)))  # its own checks cost more than the packing


def _restore(depth: int, code: int, data: bytes) -> Any:
    first, *rest = _unpack(data, depth)
    if code == _REFS:
        return KINDS[first].from_wire(*rest)
    if code == _MESSAGE:
        return MESSAGES[first](*rest)
    (second,) = rest
    if code == _RANGE:
        return range(first, second)
    if code == _ARRAY:
        return np.frombuffer(second, first)
    raise ValueError(f"there is no extension {code}")


_HOOKS = [partial(_restore, depth + 1) for depth in range(_SHALLOW)]


def frame(message: Message, request: int = 0) -> bytes:
    body = encode(message)
    return _FRAME.pack(len(body), request) + body


def take_frame(buffer: bytearray) -> tuple[Message, int] | None:
    """Remove the first message and its request number from `buffer`, if all of it is there."""
    if len(buffer) < _FRAME.size:
        return None
    length, request = _FRAME.unpack_from(buffer)
    if length > MAX_MESSAGE:
        raise ProtocolError(f"a message of {length:,} bytes is over the limit of {MAX_MESSAGE:,}")
    end = _FRAME.size + length
    if len(buffer) < end:
        return None
    body = bytes(buffer[_FRAME.size : end])
    del buffer[:end]
    return decode(body), request


def data_endpoint(address: str) -> str:
    """The ZeroMQ endpoint that goes with a daemon's control socket."""
    path = address + _DATA_SUFFIX
    if len(path.encode()) > MAX_SOCKET_PATH:
        limit = MAX_SOCKET_PATH - len(_DATA_SUFFIX)
        raise errors.DaemonError(
            f"the address {address} is too long: a socket's path may have {limit} bytes."
        )
    return f"ipc://{path}"


def refusal(error: FeedlineError) -> Refused:
    return Refused(type(error).__name__, str(error))


def error_of(refused: Refused) -> FeedlineError:
    if refused.failure:
        return pickle.loads(refused.failure).error()  # type: ignore[no-any-return]
    return getattr(errors, refused.error, errors.DaemonError)(refused.text)
