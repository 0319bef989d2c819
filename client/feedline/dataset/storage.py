"""Methods that keep elements, in memory or on disk."""

import os
from typing import Any, Self

from feedline import checks
from feedline.dataset.base import has_certain_spec
from feedline.dataset.groups import GroupMethods
from feedline.io.files import PathName
from feedline_engine.operators.caching import Cache, LocalCache, WriteChunks
from feedline_engine.plan import INFINITE, Payload
from feedline_protocol.elements.specs import ANYTHING
from feedline_protocol.errors import PipelineError


class StorageMethods(GroupMethods):
    def cache(self, filename: PathName = "", name: str | None = None) -> Self:
        """Keep epoch 0 of this dataset for all later epochs: in the daemon's memory, or in the folder `filename`.

        It is made again if a function, a module that one imports, or a source's file has changed. A cache in a
        folder also notices the files that its functions have read.
        """
        if not filename:
            return self._then(Cache, "cache()", name, payload=Payload(LocalCache()))
        return self._write_chunks("cache", filename, None, name)

    def snapshot(
        self,
        path: PathName,
        compression: str | None = "AUTO",
        reader_func: Any = None,
        shard_func: Any = None,
        name: str | None = None,
    ) -> Self:
        """Like `cache(path)`. Reading and writing are parallel and ordered without the two functions."""
        return self._write_chunks("snapshot", path, compression, name)

    def save(
        self,
        path: PathName,
        compression: str | None = None,
        shard_func: Any = None,
        checkpoint_args: Any = None,
    ) -> None:
        """Write epoch 0 to a folder, for `load`. An earlier save there stays whole until this one is."""
        from feedline import storage

        if self.cardinality() == INFINITE:
            raise PipelineError("cannot save an endless dataset. Use take(n) first.")
        folder = _folder(path, "save")
        chunk_store = storage.begin_save(folder, _compression(compression))
        try:
            writing = self._then(
                WriteChunks, "save", None, payload=Payload(chunk_store), folder=folder, compression=None
            )
            with writing.map(_nothing).batch(1024).iterator(0) as batches:
                total = sum(map(len, batches))
            spec = self.element_spec if not total or has_certain_spec(self._plan) else None
            storage.commit_save(
                folder, chunk_store, total, self.class_names, None if spec == ANYTHING else spec
            )
        except BaseException:
            storage.abort_save(folder, chunk_store)
            raise

    @classmethod
    def load(
        cls,
        path: PathName,
        element_spec: Any = None,
        compression: str | None = None,
        reader_func: Any = None,
        name: str | None = None,
    ) -> Self:
        """Read what `save` wrote. The folder knows its own compression, and needs no `reader_func`."""
        from feedline import storage

        chunk_store, class_names = storage.open_saved(_folder(path, "load"))
        spec = checks.signature(element_spec, "load's element_spec")
        dataset = cls._read(
            chunk_store if spec is None else storage.Conforming(chunk_store, spec), "load", name
        )
        dataset.class_names = class_names
        return dataset

    def _write_chunks(self, title: str, path: PathName, compression: str | None, name: str | None) -> Self:
        folder = _folder(path, title)
        return self._then(
            WriteChunks,
            f"{title}({os.path.basename(folder)})",
            name,
            folder=folder,
            compression=_compression(compression),
        )


def _nothing(*_: Any) -> bool:
    return True


def _folder(path: Any, where: str) -> str:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise PipelineError(f"{where} takes the path of a local folder, not {path!r:.200}.")
    folder = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise PipelineError(f"{where} needs a folder, but {folder} is a file. Choose another path.")
    return str(folder)


def _compression(name: str | None) -> str | None:
    # tf.data's AUTO and SNAPPY ask for speed, which no compression gives.
    if (word := str(name).upper()) not in ("", "NONE", "AUTO", "SNAPPY", "GZIP"):
        raise PipelineError(f"compression must be 'GZIP' or None, not {name!r:.80}.")
    return "GZIP" if word == "GZIP" else None
