"""Creates files in shared memory, and maps them without keeping a descriptor open."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_protocol.errors import DaemonError
from feedline_protocol.shm.writing import Buffer

# Python's mmap keeps a descriptor for each mapping, so a trainer that holds many batches would run out.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

SHARED = mmap.MAP_SHARED
POPULATED = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
COPY_ON_WRITE = mmap.MAP_PRIVATE


def create_memory_file(name: str) -> int:
    if not hasattr(_libc, "memfd_create"):
        return create_unnamed_file(None)
    # Python from conda-forge lacks `os.memfd_create`, and the temporary folder may be on a disk or a network.
    descriptor: int = _libc.memfd_create(f"feedline-{name}".encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def create_unnamed_file(folder: str | None) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def write_at(descriptor: int, data: Any, offset: int) -> None:
    remaining = memoryview(data)
    while remaining:
        written = os.pwrite(descriptor, remaining, offset)
        remaining, offset = remaining[written:], offset + written


def populate(pages: Buffer) -> None:
    """Make mapped pages writable in one call, where each would cost a fault. An old kernel refuses, harmlessly."""
    _libc.madvise(pages.ctypes.data, pages.nbytes, _POPULATE_WRITE)


class Mapping:
    """The first `size` bytes of a file. They stay mapped until this and every array over them are gone."""

    _unmap = _libc.munmap  # Module globals may already be gone when `__del__` runs at exit.
    size = 0
    #: This callback undoes what must not outlast the mapping, such as pinning it for a GPU.
    before_unmap: Callable[[], None] | None = None

    def __init__(self, descriptor: int, size: int, flags: int = SHARED) -> None:
        self.address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise DaemonError(f"cannot map {size:,} bytes of shared memory: {reason}. Check `ulimit -v`.")
        self.size = size
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }

    def array(self) -> Buffer:
        return np.asarray(self)

    def __del__(self) -> None:
        try:
            if self.before_unmap:
                self.before_unmap()
        finally:
            if self.size:
                self._unmap(self.address, self.size)
