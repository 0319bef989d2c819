"""Finding and reading files at fsspec URLs, under names that hold no credentials.

Every worker loads the whole pipeline, and so learns the addresses before any reader there is given a name.
"""

import glob
import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from feedline.io.files import File, is_hidden
from feedline.io.stores import Missing, RemoteError, Store, public, without_login
from feedline_protocol.errors import PipelineError

_QUERY = re.compile(r"https?://[^\s?]*\?(\S*)")
_USER = re.compile(r"://([^/\s:]*):[^/\s]*@")
#: Parameters that only say which file is meant. A query with any other may hold a secret.
_HARMLESS = re.compile(
    r"(name|file|filename|path|id|part|shard|split|index|page|format|version|v|rev|revision|download|raw)(=|$)",
    re.IGNORECASE,
)
#: Parameters that only give access, and change each time that a URL is signed.
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires|signature|sig|s[ptevr]|spr"
    r"|(access_)?token)=",
    re.IGNORECASE,
)
_MARK = re.compile(r"#listed-[0-9a-f]{16}$")


class Listed(NamedTuple):
    address: str
    size: int
    version: int | str


_listed: dict[str, Listed] = {}


def name_for(file: File) -> tuple[str, Listed]:
    """Return a name that holds no credential and stands for no other file, with what it stands for."""
    entry = Listed(file.address, file.size, file.version)
    parameters = [each for query in _QUERY.findall(entry.address) for each in query.split("&")]
    if all(map(_HARMLESS.match, parameters)):
        name = without_login(entry.address)
    else:
        choosing = [each for each in parameters if not _SIGNING.match(each)]
        name = public(entry.address) + (_mark(choosing) if choosing else "")
    if name == entry.address:
        return name, entry
    known = _listed.get(name, entry)
    if known.address != entry.address and not (entry.version and known[1:] == entry[1:]):
        name = public(entry.address) + _mark([*_USER.findall(entry.address), "", *parameters])
    _listed[name] = entry
    return name, entry


def _mark(parts: list[str]) -> str:
    return "#listed-" + hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def remember(entries: Mapping[str, Listed]) -> None:
    _listed.update(entries)


def address_of(name: str) -> str:
    """Return the address that a name from `list_files` stands for, and any other URL as it is."""
    if name in _listed:
        return _listed[name].address
    if _MARK.search(name):
        raise PipelineError(
            f"{public(name)} is a name that list_files gave in another program, without its URL's query. "
            "Call list_files in this one, or give the whole URL."
        )
    return name


Entry: TypeAlias = dict[str, Any]  # what fsspec says of a file or a folder

_LEAST_BYTES = 1 << 16  # a smaller request is no quicker
_QUICK_GROWTH_BYTES = 1 << 21
_MOST_AHEAD_BYTES = 1 << 23
_BACKGROUND_AFTER_BYTES = 1 << 25  # more than a split of a file, whose reader would stop short
_FLAT_STORES = ("s3", "s3a", "gs", "gcs")  # these list a whole tree at once
_TAGS = ("ETag", "etag", "md5Hash", "Content-MD5", "sha", "blob_id")
_TIMES = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "modify", "created")


def find_remote(url: str, storage_options: Mapping[str, Any] | None) -> list[File]:
    """The files that a URL names, itself or as a folder or a glob, sorted and without hidden ones."""
    url = address_of(url)
    store = Store(url, storage_options)
    try:
        entries = {entry["name"]: entry for entry in _entries(store, url)}
        named = set(store.path.split("/"))
        return [
            _file(store, entry)
            for path, entry in sorted(entries.items())
            if not path.endswith(("/", "_$folder$"))  # empty objects that stand for folders
            and not any(is_hidden(part) and part not in named for part in path.split("/"))
        ]
    except RemoteError as error:
        raise PipelineError(str(error)) from None


def _entries(store: Store, url: str) -> Iterator[Entry]:
    if "*" not in public(url):
        try:
            entry = store.ask("info")
        except Missing:
            if not glob.has_magic(store.path) or store.scheme.startswith("http"):
                return
        else:
            # A web server redirects a folder to its name with a slash, and calls the listing a file.
            is_file = entry["type"] != "directory" and not any(
                each.endswith("/") for each in (url, public(str(entry.get("url"))))
            )
            yield from [{**entry, "name": store.path}] if is_file else _under(store, store.path)
            return
    store.ask("_strip_protocol")  # connects, with the retries and messages of any request
    parts = store.path.rstrip("/").split("/")
    fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    yield from _matching(store, "/".join(parts[:fixed]), parts[fixed:])


def _matching(store: Store, folder: str, parts: list[str]) -> Iterator[Entry]:
    """fsspec's own glob and walk pass over a folder that they fail to list, which would lose its files."""
    if parts[0] == "**":
        from fsspec.utils import glob_translate

        tails = ("/".join(parts), "/".join([*parts, "**"]))
        pattern = re.compile("|".join(map(glob_translate, tails)))
        yield from (e for e in _under(store, folder) if pattern.match(e["name"][len(folder) :].lstrip("/")))
        return
    for entry in _listing(store, folder):
        path = entry["name"].rstrip("/")
        if not fnmatchcase(path.rpartition("/")[2], parts[0]):
            continue
        if entry["type"] == "directory":
            yield from _matching(store, path, parts[1:]) if parts[1:] else _under(store, path)
        elif not parts[1:]:
            yield entry


def _under(store: Store, folder: str) -> Iterator[Entry]:
    if store.scheme in _FLAT_STORES:
        yield from (e for e in store.ask("find", folder, detail=True).values() if e["type"] != "directory")
        return
    for entry in _listing(store, folder):
        yield from _under(store, entry["name"]) if entry["type"] == "directory" else [entry]


def _listing(store: Store, folder: str) -> list[Entry]:
    try:
        entries = store.ask("ls", folder + "/" * store.scheme.startswith("http"), detail=True)
    except Missing:
        return []
    return [entry for entry in entries if len(entry["name"].strip("/")) > len(folder.strip("/"))]


def _file(store: Store, entry: Entry) -> File:
    path = entry["name"]
    if entry.get("size") is None:  # a web page of links gives no sizes
        entry = store.ask("info", path)
    if entry.get("size") is None:
        raise PipelineError(f"the server does not state the size of {store.name(path)}. Download it first.")
    tag, query = _first(entry, _TAGS), path.partition("?")[2] * store.scheme.startswith("http")
    digest = hashlib.blake2b(query.encode(), digest_size=8).hexdigest() if query and not tag else ""
    store.take_along(path)
    version = tag or _first(entry, _TIMES)
    return File(store.name(path), int(entry["size"]), version, location=(store, path), query=digest)


def _first(entry: Entry, keys: tuple[str, ...]) -> str:
    return next((str(entry[key]).strip('"') for key in keys if entry.get(key)), "")


def open_remote(file: File) -> BinaryIO:
    return io.BufferedReader(_Ranges(file))


class _Ranges(io.RawIOBase):
    """Reads further ahead the longer the reading has gone on in order."""

    def __init__(self, file: File) -> None:
        self._pool: ThreadPoolExecutor | None = None
        assert file.location
        self._file, (self._store, self._path) = file, file.location
        self._position = self._run_start = self._block_start = 0
        self._block = memoryview(b"")
        self._following: Future[bytes] | None = None  # the block after this one
        self._checked = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self._file.size)[whence] + offset) < 0:
            raise OSError(f"cannot seek to byte {position} of {self._file.path}")
        self._position = position
        return position

    def readall(self) -> bytes:
        rest = bytearray(max(0, self._file.size - self._position))
        done = 0
        while done < len(rest):
            done += self.readinto(memoryview(rest)[done:])
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size or not len(buffer):
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._load(len(buffer))
        part = self._block[self._position - self._block_start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _load(self, wanted: int) -> None:
        start, following, self._following = self._position, self._following, None
        if start != self._block_start + len(self._block):
            self._run_start, following = start, None
        run = start - self._run_start
        ahead = max(_LEAST_BYTES, min(run, _QUICK_GROWTH_BYTES), min(run // 4, _MOST_AHEAD_BYTES))
        # The buffer above asks for the last few kilobytes of a long read separately.
        size = max(ahead, wanted + io.DEFAULT_BUFFER_SIZE)
        data = following.result() if following else self._fetch(start, size)
        self._block, self._block_start = memoryview(data), 0 if len(data) == self._file.size else start
        end = self._block_start + len(data)
        if run >= _BACKGROUND_AFTER_BYTES and end < self._file.size:
            self._pool = self._pool or ThreadPoolExecutor(1)
            self._following = self._pool.submit(self._fetch, end, ahead)

    def _fetch(self, start: int, size: int) -> bytes:
        """That range, or the whole file from a server that ignores ranges."""
        if not self._checked:
            now = self._store.ask("info", self._path)
            tag = _first(now, _TAGS)
            if now.get("size") != self._file.size or (tag and tag != self._file.version):
                raise self._changed()
            self._checked = True
        end = min(start + size, self._file.size)
        data: bytes = self._store.ask("cat_file", self._path, start=start, end=end)
        if len(data) not in (end - start, self._file.size):
            raise self._changed()
        return data

    def _changed(self) -> RemoteError:
        return RemoteError(f"{self._file.path} has changed since it was listed. Make the dataset again.")

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._block, self._following = memoryview(b""), None
        super().close()
