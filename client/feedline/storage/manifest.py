"""Which of a folder's chunks make up its chunk store.

The first manifest to be linked into place stays, and only chunks that it does not list are removed.
"""

import heapq
import os
from contextlib import suppress
from dataclasses import dataclass

from feedline.storage import files, scattered
from feedline.storage.chunks import Chunk

NAME = "manifest.json"
_KIND = "feedline-shelf"


@dataclass(frozen=True)
class Manifest:
    total: int
    chunks: list[Chunk]


def read(folder: str) -> Manifest | None:
    content = files.read_document(os.path.join(folder, NAME), _KIND)
    if content is None:
        return None
    return Manifest(content["total"], list(filter(None, map(Chunk.named, content["chunks"]))))


def read_if_valid(folder: str) -> Manifest | None:
    with suppress(files.Damaged):
        return read(folder)
    return None


def whole(folder: str) -> Manifest | None:
    """Return the manifest, if it is valid and all of its chunks are there."""
    manifest = read_if_valid(folder)
    return manifest if manifest and all(chunk.is_in(folder) for chunk in manifest.chunks) else None


def listed(folder: str) -> list[Chunk]:
    return list(filter(None, map(Chunk.named, files.names_in(folder))))


def best_chain(folder: str, total: int | None = None) -> list[Chunk]:
    """Return the chain of chunks with the fewest bytes that reaches from 0 to `total`, or as far as any does."""
    chunks = sorted((c for c in listed(folder) if c.is_in(folder)), key=lambda c: (c.start, c.stop, c.name))
    chains = [(0, 0, -1)]  # A heap of the chains so far: each one's bytes, stop and last chunk.
    before: dict[int, int] = {}  # the chunk that precedes each in its chain
    best = (0, 0, -1)  # The best chain's negated stop, bytes and last chunk.
    for number, chunk in enumerate(chunks):
        while chains and chains[0][1] < chunk.start:
            heapq.heappop(chains)
        if not chains:
            break
        size, stop, last = chains[0]
        if chunk.stop > stop:
            before[number] = last
            heapq.heappush(chains, (size + chunk.size, chunk.stop, number))
            end = chunk.stop if total is None else min(chunk.stop, total)
            best = min(best, (-end, size + chunk.size, number))
    chain, number = [], best[2]
    while number >= 0:
        chain.append(chunks[number])
        number = before[number]
    return chain[::-1]


def end_of(chain: list[Chunk]) -> int:
    return chain[-1].stop if chain else 0


def publish(folder: str, manifest: Manifest) -> bool:
    """Put a manifest in place unless a whole one is there. Return whether the one in place is final."""
    path = os.path.join(folder, NAME)
    content = files.document(_KIND, total=manifest.total, chunks=[chunk.name for chunk in manifest.chunks])
    files.sync_folder(folder)
    is_final = True
    # Another process removes this draft only after it has published its own manifest.
    with files.draft(folder, [content]) as draft, suppress(FileNotFoundError):
        try:
            os.link(draft, path)
        except OSError:
            if not whole(folder):  # The manifest is damaged, or the file system has no hard links.
                os.replace(draft, path)
                is_final = False
    files.sync_folder(folder)
    return is_final


def remove_unlisted(folder: str, manifest: Manifest) -> None:
    kept = {chunk.name for chunk in manifest.chunks}
    for name in files.names_in(folder):
        is_ours = Chunk.named(name) or scattered.NAME.fullmatch(name) or files.DRAFT.fullmatch(name)
        if is_ours and name not in kept:
            files.discard(os.path.join(folder, name))
