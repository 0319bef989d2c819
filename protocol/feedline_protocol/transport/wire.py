"""Messages as bytes, and frames of them on a stream."""

import pickle
import struct
from functools import partial
from typing import Any

import msgpack
import numpy as np

from feedline_protocol import errors
from feedline_protocol.errors import FeedlineError, ProtocolError
from feedline_protocol.refs import KINDS, Refs
from feedline_protocol.transport.messages import MESSAGES, Message, Refused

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
