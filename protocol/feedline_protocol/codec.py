"""Encodes messages as bytes, frames them on a stream, and checks the fields of those that arrive."""

import inspect
import pickle
import struct
import sys
from collections.abc import Iterable
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, get_args

import msgpack
import numpy as np

from feedline_protocol import errors
from feedline_protocol.errors import DaemonError, FeedlineError, ProtocolError
from feedline_protocol.failure import shortened
from feedline_protocol.messages import MESSAGES, Message, Refused
from feedline_protocol.refs import KINDS, Refs

VERSION = 5
MAX_MESSAGE = 1 << 28  # bytes
MAX_SOCKET_PATH = 107
_DATA_SUFFIX = ".z"

_PREFIX = VERSION.to_bytes(2, "little")
_FRAME = struct.Struct("<II")  # A frame starts with the message's length and its request number.
_RANGE_BOUNDS = struct.Struct("<qq")
_MESSAGE, _REFS, _ARRAY, _RANGE = range(4)  # These are the codes of the msgpack extensions.
_FAST_DEPTH = 8  # Extensions that are nested more deeply are unpacked in a slower way.
_MAX_DEPTH = 256  # msgpack reads deeper values than it can write back.
_SCALARS = frozenset({NoneType, bool, int, float, str, bytes, range, np.ndarray})


def encode(message: Message) -> bytes:
    return _PREFIX + _pack(_as_tuple(message))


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
        # The error may hold the value that was sent, which may be too deep for `repr`.
        reasons = [reason for reason in error.args if isinstance(reason, str)]
        raise ProtocolError(f"malformed message: {type(error).__name__} {reasons!r:.200}") from None


def _as_tuple(message: Message) -> tuple[Any, ...]:
    return type(message).__name__, *vars(message).values()


def _pack(value: Any) -> bytes:
    # Surrogates must pass, since file names need not be UTF-8.
    return msgpack.Packer(default=_to_extension, unicode_errors="surrogatepass", buf_size=512).pack(value)  # type: ignore[no-any-return]


def _unpack(data: Any, depth: int = 0) -> Any:
    if depth < _FAST_DEPTH:
        return msgpack.unpackb(
            data, use_list=False, strict_map_key=False, ext_hook=_HOOKS[depth], unicode_errors="surrogatepass"
        )
    if depth * len(data) > _FAST_DEPTH * MAX_MESSAGE:  # Each level holds a copy of the data.
        raise ValueError("it is nested too deeply for its size")
    # `unpackb` takes 40 kB of the C stack for each level, and would overflow it. An Unpacker is on the heap.
    unpacker = msgpack.Unpacker(
        use_list=False,
        strict_map_key=False,
        ext_hook=partial(_from_extension, depth + 1),
        unicode_errors="surrogatepass",
        max_buffer_size=len(data),
    )
    unpacker.feed(data)
    return unpacker.unpack()


def _to_extension(value: Any) -> Any:
    if type(value) is range:
        code, data = _RANGE, _RANGE_BOUNDS.pack(value.start, value.stop)
    elif isinstance(value, Refs):
        code, data = _REFS, _pack((type(value).__name__, *value.wire_fields()))
    elif isinstance(value, np.ndarray):
        code, data = _ARRAY, value.dtype.str.encode() + b" " + value.tobytes()
    elif isinstance(value, Message):
        code, data = _MESSAGE, _pack(_as_tuple(value))
    else:
        raise TypeError(f"a message cannot hold {value!r:.100}")
    return tuple.__new__(msgpack.ExtType, (code, data))  # ExtType's own checks are slow.


def _from_extension(depth: int, code: int, data: bytes) -> Any:
    if code == _RANGE:
        return range(*_RANGE_BOUNDS.unpack(data))
    if code == _ARRAY:
        dtype, _, items = data.partition(b" ")
        return np.frombuffer(items, dtype.decode())
    name, *fields = _unpack(data, depth)
    if code == _REFS:
        return KINDS[name].from_wire(*fields)
    if code == _MESSAGE:
        return MESSAGES[name](*fields)
    raise ValueError(f"there is no extension {code}")


_HOOKS = [partial(_from_extension, depth + 1) for depth in range(_FAST_DEPTH)]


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
    """Return the ZeroMQ endpoint that belongs to a daemon's control socket."""
    path = address + _DATA_SUFFIX
    if len(path.encode()) > MAX_SOCKET_PATH:
        limit = MAX_SOCKET_PATH - len(_DATA_SUFFIX)
        raise DaemonError(f"the address {address} is too long: a socket's path may have {limit} bytes.")
    return f"ipc://{path}"


def refusal(error: FeedlineError) -> Refused:
    return Refused(type(error).__name__, shortened(str(error)))


def error_of(refused: Refused) -> FeedlineError:
    if refused.failure:
        return pickle.loads(refused.failure).error()  # type: ignore[no-any-return]
    return getattr(errors, refused.error, DaemonError)(refused.text)


def check_fields(holder: type, values: Iterable[tuple[str, Any]]) -> None:
    """Raise ProtocolError unless each value has the type of its field in `holder`, a message or operator class."""
    for name, value in values:
        if not _fits(holder, name, value):
            raise ProtocolError(
                f"malformed message: {holder.__name__}.{name} cannot be this {type(value).__name__}"
            )


@cache
def _declared(holder: type, name: str) -> tuple[Any, frozenset[Any]]:
    """Return a field's annotation, and its alternatives: the members of a union, or else itself."""
    # `get_type_hints` would resolve every field, and some name types that are not imported.
    owner = next(base for base in holder.__mro__ if name in inspect.get_annotations(base))
    annotation = inspect.get_annotations(owner)[name]
    if isinstance(annotation, str):
        annotation = eval(annotation, vars(sys.modules[owner.__module__]))
    kinds = frozenset(get_args(annotation) if isinstance(annotation, UnionType) else [annotation])
    if bool in kinds:  # A flag is only tested for truth.
        kinds |= {int, NoneType}
    if kinds & {int, float}:
        kinds |= {bool}
    return annotation, kinds


def _fits(holder: type, name: str, value: Any) -> bool:
    annotation, kinds = _declared(holder, name)
    kind = type(value)
    if kind in kinds and kind in _SCALARS:
        return True
    if isinstance(value, Message):  # msgspec would not look inside an object that has the right class.
        return kind in kinds and all(_fits(kind, *field) for field in vars(value).items())
    import msgspec  # Only the daemon checks fields, so trainers and workers need not import it.

    try:  # A dict in place of a message is converted to one, which `_is_plain` then refuses.
        return _is_plain(msgspec.convert(value, annotation, builtin_types=(bytes,)))
    except Exception:  # Some wrong values, such as an array for a message, raise no ValidationError.
        return False


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a value holds only scalars and containers, and is shallow enough to be sent on."""
    if type(value) in _SCALARS:
        return True
    parts = (*value, *value.values()) if isinstance(value, dict) else value
    return (
        isinstance(parts, tuple | list)
        and depth < _MAX_DEPTH
        and (_SCALARS.issuperset(map(type, parts)) or all(_is_plain(part, depth + 1) for part in parts))
    )
