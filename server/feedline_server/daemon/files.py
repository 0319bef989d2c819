"""The daemon's open files: blocks, heaps and large payloads."""

import mmap
import os
from contextlib import suppress

from feedline_engine.process.machine import cache_folder
from feedline_protocol.shm.mapping import create_memory_file, create_unnamed_file
from feedline_protocol.shm.segments import MEMORY_HEAP, SPILL_HEAP


class Files:
    def __init__(self) -> None:
        self.descriptors: dict[int, int] = {}
        self._short: set[int] = set()  # files that are smaller than the coordinator thinks

    def resize(self, file: int, size: int) -> None:
        try:
            os.ftruncate(self._open(file), size)
            self._short.discard(file)
        except OSError:
            self._short.add(file)

    def fault(self, file: int, size: int) -> str | None:
        """Say why a file cannot have its first `size` bytes. What failed earlier is tried again."""
        if file not in self._short:
            return None
        try:
            if os.fstat(self._open(file)).st_size < size:
                os.ftruncate(self._open(file), size)
        except OSError as error:
            advice = "Check `ulimit -n` and `ulimit -f`"
            if file == SPILL_HEAP:
                advice += ", and the cache folder, where rows past the memory budget go (XDG_CACHE_HOME)"
            return f"the daemon cannot make a file of {size:,} bytes: {error}. {advice}."
        return None

    def discard_pages(self, file: int, offset: int, size: int) -> None:
        # Where the file system cannot punch holes, the pages just stay until they are reused.
        with (
            suppress(OSError, AttributeError, KeyError, ValueError),
            mmap.mmap(self.descriptors[file], size, offset=offset) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)

    def close(self, file: int) -> None:
        self._short.discard(file)
        if file in self.descriptors:
            os.close(self.descriptors.pop(file))

    def _open(self, file: int) -> int:
        if file not in self.descriptors:
            if file == SPILL_HEAP:  # The temporary folder would not do, as it is often in memory itself.
                self.descriptors[file] = create_unnamed_file(str(cache_folder()))
            else:
                self.descriptors[file] = create_memory_file("heap" if file == MEMORY_HEAP else "block")
        return self.descriptors[file]
