"""The format on disk of `cache(path)`, `snapshot`, `save` and `load`. See docs/storage-format.md."""

from feedline.saved.conforming import Conforming
from feedline.saved.saves import abort_save, begin_save, commit_save, open_saved
from feedline.saved.shelf import Shelf

__all__ = ["Conforming", "Shelf", "abort_save", "begin_save", "commit_save", "open_saved"]
