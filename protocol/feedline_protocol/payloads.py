"""Pickles and unpickles payloads. A large one is written to a file in shared memory, which every worker maps."""

import hashlib
import pickle
from typing import Any

from feedline_protocol import pickling
from feedline_protocol.messages import PickledPayload
from feedline_protocol.shm.mapping import COPY_ON_WRITE, Mapping, create_memory_file, write_at
from feedline_protocol.shm.writing import Buffer, aligned

_INLINE = 1 << 16  # A payload or buffer of fewer bytes is copied into the message or the pickle.
_SAMPLED = 1 << 14  # A digest reads about this many bytes of each part.


def pickle_parts(value: Any) -> list[memoryview]:
    """Return the pickle of `value`, and then its large buffers, which are not copied."""
    buffers = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _INLINE:
            return True
        buffers.append(buffer.raw())
        return False

    return [memoryview(pickling.dumps(value, in_band)), *buffers]


def pack(parts: list[memoryview]) -> tuple[PickledPayload, int | None]:
    """Return the message form of a payload and, if it is large, the descriptor of its file."""
    if len(parts) == 1 and len(parts[0]) < _INLINE:
        return PickledPayload(bytes(parts[0])), None
    descriptor, spans, offset = create_memory_file("input"), [], 0
    for part in parts:
        write_at(descriptor, part, offset)
        spans.append((offset, len(part)))
        offset = aligned(offset + len(part))
    return PickledPayload(b"", tuple(spans)), descriptor


def sampled_digest(parts: list[memoryview]) -> bytes:
    """Hash a sample of the parts. Equal digests only suggest equal payloads, but cost little to compute."""
    digest = hashlib.sha256(repr([len(part) for part in parts]).encode())
    for part in parts:
        digest.update(part[:: len(part) // _SAMPLED | 1].tobytes())
    return digest.digest()


def file_size(payload: PickledPayload) -> int:
    return sum(payload.spans[-1]) if payload.spans else 0


def map_parts(payload: PickledPayload, descriptor: int) -> list[Buffer]:
    whole = Mapping(descriptor, file_size(payload), COPY_ON_WRITE).array()
    return [whole[offset : offset + length] for offset, length in payload.spans]


def unpickle(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
