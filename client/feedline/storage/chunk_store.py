"""A folder of numbered elements, which many processes fill and read at once."""

import os
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.storage import chunks, files, inputs, manifest, quota, scattered
from feedline.storage.chunks import Chunk
from feedline.storage.scattered import Scattered
from feedline_engine.source import Source
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


@dataclass(frozen=True)
class _Contents:
    """What one process last saw in the folder."""

    chain: list[Chunk]
    stops: list[int]
    length: int
    scattered: Scattered | None = None

    def place(self, position: int) -> tuple[Chunk, int] | None:
        """Return the chunk that has a position, and the element's number there."""
        if not 0 <= position < self.length:
            return None
        if (number := bisect_right(self.stops, position)) < len(self.chain):
            return self.chain[number], position
        if self.scattered and (number := self.scattered.numbers.item(position)):
            return self.scattered.chunks[number - 1], self.scattered.rows.item(position)
        return None


class ChunkStore(Source):
    """A source of the elements in a folder. It holds no open files, and writes nothing until it is asked to."""

    frozen = True

    def __init__(self, folder: str, compression: str | None = None, spec: Any = None) -> None:
        if compression not in (None, "GZIP"):
            raise PipelineError(f"compression must be None or 'GZIP', not {compression!r:.80}.")
        self.folder = os.path.abspath(folder)
        self.compression = compression
        self._spec = spec
        self._contents = _Contents([], [], 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkStore, (self.folder, self.compression, self._spec)

    def __repr__(self) -> str:
        return f"ChunkStore({self.folder!r})"

    def __fingerprint__(self) -> Any:
        # The names hold digests of the content, so a copy of the folder is the same data.
        found = manifest.read_if_valid(self.folder)
        return (found.total, [chunk.name for chunk in found.chunks]) if found else self.folder

    def __sampled_fingerprint__(self) -> Any:
        found = manifest.read_if_valid(self.folder)
        return ("Shelf", found.total, [chunk.name for chunk in found.chunks]) if found else ("Shelf",)

    def spec(self) -> Any:
        return self._spec

    def write(self, start: int, values: list[Any]) -> None:
        """Add the elements from `start` on: all of them or, if this raises or is killed, none."""
        if values:
            files.put(self.folder, *chunks.build(start, values, self.compression is not None))

    def offer(self, positions: Indices, values: list[Any], total: int | None, max_bytes: int | None) -> int:
        """Add as many of a cache's elements as fit, and return how many.

        The positions are consecutive or, with the store's `total` length, in any order.
        """

        def build(count: int) -> tuple[str, list[bytes]]:
            if total is None:
                return chunks.build(int(positions[0]), values[:count], self.compression is not None)
            return scattered.build(total, positions[:count], values[:count], self.compression is not None)

        try:
            return quota.put_what_fits(self.folder, values, build, max_bytes)
        except FileNotFoundError:
            if self.total() is None:
                raise
            return len(values)  # Another process has finished the store, and removed the draft.

    def note_inputs(self, used: dict[str, Any]) -> None:
        """Record the files that some elements were made from. Call this before writing those elements."""
        inputs.append(self.folder, used)

    def stored(self) -> int:
        """Count the elements from 0 up to the first gap."""
        # List the chunks first, because they vanish from a listing only after a manifest has appeared.
        end = manifest.end_of(manifest.best_chain(self.folder))
        total = self.total()
        return end if total is None else total

    def total(self) -> int | None:
        """Return the number of elements, or None unless the store is finished and all of its files are there."""
        if found := manifest.whole(self.folder):
            return found.total
        if (others := scattered.scan(self.folder)) is None:
            return None
        end = manifest.end_of(manifest.best_chain(self.folder))
        return len(others.numbers) if others.numbers[end:].all() else None

    def scattered_positions(self) -> bytes:
        """Return a bit for each position, which says whether a scattered chunk has it. It is empty without any."""
        found = scattered.scan(self.folder)
        return np.packbits(found.numbers > 0).tobytes() if found else b""

    def finish(self, total: int) -> bool:
        """Mark the store as whole if it holds `total` elements. Return whether it now is, with that total."""
        chain = manifest.best_chain(self.folder, total)
        is_final = True
        if not manifest.whole(self.folder) and manifest.end_of(chain) >= total:
            is_final = manifest.publish(self.folder, manifest.Manifest(total, chain))
        found = manifest.whole(self.folder)
        if found is None or found.total != total:
            return False
        if is_final:
            manifest.remove_unlisted(self.folder, found)
        return True

    def __len__(self) -> int:
        return self._scan().length

    def read(self, indices: Indices) -> list[Any]:
        positions: list[int] = indices.tolist()
        if not positions:
            return []
        # A chunk that was seen earlier may since have been removed, or its rows written again.
        if max(positions) < self._contents.length:
            with suppress(files.Damaged):
                return self._read(self._contents, positions)
        try:
            return self._read(self._scan(), positions)
        except files.Damaged:  # Unlisted chunks are removed only once, but that may have been just now.
            return self._read(self._scan(), positions)

    def describe(self, index: int) -> str:
        if not (place := self._contents.place(index) or self._scan().place(index)):
            return f"element {index} of {self.folder}"
        return f"{os.path.join(self.folder, place[0].name)}, row {place[1] - place[0].start}"

    def _scan(self) -> _Contents:
        others = None
        if found := manifest.whole(self.folder):
            chain = found.chunks
        else:
            chain, others = manifest.best_chain(self.folder), scattered.scan(self.folder)
            # Adding the manifest's later chunks means that a lost chunk fails only its own rows.
            if not others and (found := manifest.read_if_valid(self.folder)):
                end = manifest.end_of(chain)
                chain += [chunk for chunk in found.chunks if chunk.stop > end]
        if found:
            length = found.total
        else:
            length = len(others.numbers) if others else manifest.end_of(chain)
        self._contents = contents = _Contents(chain, [chunk.stop for chunk in chain], length, others)
        return contents

    def _read(self, contents: _Contents, positions: list[int]) -> list[Any]:
        low, high = min(positions), max(positions)
        if low < 0 or high >= contents.length:
            raise self._absent(low if low < 0 else high, contents.length)
        number = bisect_right(contents.stops, low)
        if number < len(contents.chain) and high < contents.stops[number]:  # One chunk has them all.
            return self._read_chunk(contents.chain[number], positions)
        wanted: defaultdict[str, list[tuple[int, Chunk, int]]] = defaultdict(list)
        for index, position in enumerate(positions):
            if not (place := contents.place(position)):
                raise files.damaged(self.folder, f"has lost the chunk of element {position}")
            wanted[place[0].name].append((index, *place))
        values: list[Any] = [None] * len(positions)
        for entries in wanted.values():
            found = self._read_chunk(entries[0][1], [number for _, _, number in entries])
            for (index, _, _), value in zip(entries, found, strict=True):
                values[index] = value
        return values

    def _read_chunk(self, chunk: Chunk, positions: list[int]) -> list[Any]:
        try:
            return chunks.read(self.folder, chunk, positions)
        except FileNotFoundError:
            problem = "is missing: it was deleted, or replaced by a later save"
            raise files.damaged(os.path.join(self.folder, chunk.name), problem) from None

    def _absent(self, position: int, length: int) -> files.Damaged:
        for chunk in manifest.listed(self.folder):
            if chunk.start <= length < chunk.stop and not chunk.is_in(self.folder):
                problem = f"is damaged: it should have {chunk.size:,} bytes"
                return files.damaged(os.path.join(self.folder, chunk.name), problem)
        return files.Damaged(
            f"{self.folder} holds {length:,} elements, so it has no element {position}. If its files were deleted "
            "or replaced by a later save, start the pipeline, or load the dataset, again."
        )
