"""The format on disk of `cache(path)`, `snapshot`, `save` and `load`. See docs/internals/storage-format.md."""

from feedline.storage.chunk_store import ChunkStore
from feedline.storage.saves import Conforming, abort_save, begin_save, commit_save, open_saved

__all__ = ["ChunkStore", "Conforming", "abort_save", "begin_save", "commit_save", "open_saved"]
