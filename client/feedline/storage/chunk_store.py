"""A folder of numbered elements, which many processes fill and read at once."""

import os
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from feedline.storage import chunks, files, inputs, manifest
from feedline.storage.chunks import Chunk
from feedline_engine.source import Source
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


@dataclass(frozen=True)
class _Contents:
    """What one process last saw in the folder."""

    chain: list[Chunk]
    stops: list[int]
    length: int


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
        if not values:
            return
        name, parts = chunks.build(start, values, self.compression is not None)
        try:
            files.put(self.folder, name, parts)
        except FileNotFoundError:
            if (
                self.total() is None
            ):  # Otherwise another process has finished the store, and removed the draft.
                raise

    def note_inputs(self, used: dict[str, Any]) -> None:
        """Record files that were read for elements, before those are written."""
        inputs.append(self.folder, used)

    def stored(self) -> int:
        """Count the elements from 0 up to the first gap."""
        # List the chunks first, because they vanish from a listing only after a manifest has appeared.
        end = manifest.end_of(manifest.best_chain(self.folder))
        total = self.total()
        return end if total is None else total

    def total(self) -> int | None:
        """Return the number of elements, or None unless the store is finished and all of its files are there."""
        found = manifest.whole(self.folder)
        return found.total if found else None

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
        contents = self._contents if index < self._contents.length else self._scan()
        if not 0 <= index < contents.length:
            return f"element {index} of {self.folder}"
        chunk = contents.chain[bisect_right(contents.stops, index)]
        return f"{os.path.join(self.folder, chunk.name)}, row {index - chunk.start}"

    def _scan(self) -> _Contents:
        if found := manifest.whole(self.folder):
            chain = found.chunks
        else:
            chain = manifest.best_chain(self.folder)
            if found := manifest.read_if_valid(
                self.folder
            ):  # With these, a lost chunk fails only its own rows.
                end = manifest.end_of(chain)
                chain += [chunk for chunk in found.chunks if chunk.stop > end]
        length = found.total if found else manifest.end_of(chain)
        self._contents = contents = _Contents(chain, [chunk.stop for chunk in chain], length)
        return contents

    def _read(self, contents: _Contents, positions: list[int]) -> list[Any]:
        low, high = min(positions), max(positions)
        if low < 0 or high >= contents.length:
            raise self._absent(low if low < 0 else high, contents.length)
        if (number := bisect_right(contents.stops, low)) == bisect_right(contents.stops, high):
            return self._read_chunk(contents.chain[number], positions)
        places: defaultdict[int, list[int]] = defaultdict(list)
        for place, position in enumerate(positions):
            places[bisect_right(contents.stops, position)].append(place)
        values: list[Any] = [None] * len(positions)
        for number, wanted in places.items():
            found = self._read_chunk(contents.chain[number], [positions[place] for place in wanted])
            for place, value in zip(wanted, found, strict=True):
                values[place] = value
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
