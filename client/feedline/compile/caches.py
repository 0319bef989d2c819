"""Finding, as an iteration starts, the stored elements that each cache in a plan may use."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from feedline import fingerprint
from feedline.compile.distributing import unseeded_in
from feedline.fingerprint.common import not_stored
from feedline.sources.memory import Items, Slices
from feedline_engine.operators.caching import Cache, WriteChunks, is_users_source
from feedline_engine.plan import Node, Payload, Seeded
from feedline_engine.process.file_tracking import files_named
from feedline_protocol.messages import Stamps

_MOST_WRAPPERS = (
    4  # Paths are looked for through so many datasets that wrap another, as PyTorch's Subset does.
)


def find_cached(options: dict[str, Any], node: Node) -> Node:
    """Give a cache in memory its key, and a cache on disk its chunk store."""
    if isinstance(node, Cache):
        return _in_memory(node, options)
    if isinstance(node, WriteChunks) and not node.payload:
        return _on_disk(node, options)
    return node


def key_of(plan: Node, options: dict[str, Any], drawn: bool) -> str:
    """Name the elements of `plan`. With `drawn`, the seeds that were drawn for its operators count."""
    random = options.get("seed_globals") or any(isinstance(node, Seeded) for node in plan.walk())
    seed = options.get("seed") if random else None
    counts_drawn = drawn and seed is None and any(unseeded_in(plan, {}))
    digest, missed = fingerprint.cache_fingerprint(plan, counts_drawn)
    # Empty parts are left out, as they were from the keys that users have stored.
    extras = filter(None, [missed, _shared_orders(plan)])
    return _digest(digest, seed, options.get("seed_globals"), options.get("worker_env"), *extras)


def _shared_orders(plan: Node) -> list[int]:
    """If a zip reads one shuffle twice, list which operators are one, since two equal shuffles would differ."""
    nodes = [node for node in plan.walk() if isinstance(node, Seeded) and node.decides_order and node.nonce]
    first: dict[int, int] = {}
    places = [first.setdefault(node.nonce, place) for place, node in enumerate(nodes)]
    is_zipped = any(node.pairs_inputs for node in plan.walk())
    return places if is_zipped and len(first) < len(nodes) else []


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _in_memory(node: Cache, options: dict[str, Any], feeds: str = "") -> Node:
    """A cache that `feeds` a chunk store's folder is filled apart, since that store must see which files are read."""
    with not_stored():
        key, known = key_of(node.input, options, drawn=True), node.user.files
    if key not in known:  # A dataset keeps its elements, but a later one must not get those of older files.
        sources = (each for each in node.input.walk() if not each.inputs)
        known[key] = _digest(_files_held(sources) if _runs_users_code(node.input) else {})
    chunk_stores = list(map(os.path.basename, _chunk_stores_in(node.input)))
    return replace(node, key=_digest(key, known[key], chunk_stores, feeds))


def _on_disk(node: WriteChunks, options: dict[str, Any]) -> Node:
    # Most pipelines have no cache on disk, so `import feedline` leaves these out.
    from feedline.compile.released_caches import chunk_store_folder
    from feedline.storage import ChunkStore, inputs

    key = key_of(node.input, options, drawn=False)
    folder, changed = inputs.current_chunk_store(node.folder, os.path.basename(chunk_store_folder(node, key)))
    if changed:
        logging.getLogger("feedline").warning("%s is filled anew, since %s has changed.", node.label, changed)
    chunk_store = ChunkStore(folder, node.compression)
    total = chunk_store.total()
    if total is None and 0 <= node.cardinality <= chunk_store.stored():
        total = node.cardinality if chunk_store.finish(node.cardinality) else None
    # Any process may go on with this fill, so all must draw the same seeds for it.
    fixed = _for_chunk_store(node.input, int(key[:15], 16), options, folder)
    if total is None:
        with suppress(OSError):  # The first write of an element reports a folder that cannot be written to.
            for earlier in _chunk_stores_in(fixed):
                inputs.inherit(folder, earlier)
            if not chunk_store.stored() and (held := _files_held(filter(is_users_source, fixed.walk()))):
                chunk_store.note_inputs({"read": {}, "named": held, "written": []})
    stored = chunk_store.stored() if total is None else total
    scattered = chunk_store.scattered_positions() if total is None else b""
    return replace(
        node,
        inputs=(fixed,),
        payload=Payload(chunk_store),
        stored=stored,
        whole=total is not None,
        scattered=scattered,
        scatters=bool(scattered or node.max_bytes),
        tracks_files=total is None and _runs_users_code(fixed),
    )


def _for_chunk_store(node: Node, drawn: int, options: dict[str, Any], folder: str) -> Node:
    if isinstance(node, WriteChunks):  # An earlier cache on disk has settled its own input.
        return node
    node = replace(node, inputs=tuple(_for_chunk_store(each, drawn, options, folder) for each in node.inputs))
    if isinstance(node, Cache):
        return _in_memory(node, options, folder)
    return replace(node, drawn=drawn) if isinstance(node, Seeded) else node


def _chunk_stores_in(plan: Node) -> list[str]:
    return [node.user.folder for node in plan.walk() if isinstance(node, WriteChunks)]


def _runs_users_code(plan: Node) -> bool:
    return any(node.runs_user_code for node in plan.walk())


def _files_held(sources: Iterable[Node]) -> Stamps:
    """Stamp the files whose paths the sources hold, which native code may open unseen."""
    holders = [node.user for node in sources if is_users_source(node) or type(node.user) in (Items, Slices)]
    return {
        path: stamp
        for holder in holders
        for value in _attributes(holder, _MOST_WRAPPERS)
        for path, stamp in files_named(value).items()
    }


def _attributes(holder: Any, depth: int) -> Iterator[Any]:
    """Yield the attributes of a source and of the datasets in it, but not of its settings, which may name outputs."""
    for value in getattr(holder, "__dict__", {}).values():
        yield value
        listed = value if isinstance(value, list) and value and _is_dataset(value[0]) else [value]
        for inner in filter(_is_dataset, listed if depth else ()):
            yield from _attributes(inner, depth - 1)


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and hasattr(value, "__dict__")
