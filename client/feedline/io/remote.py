"""Lists files at fsspec URLs, and gives them names that hold no credentials.

`list_files` yields those names. Every worker loads the whole pipeline, and so learns the address behind each
name before a reader there is given one.
"""

import glob
import hashlib
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from feedline.io.compression import NONE
from feedline.io.files import File, is_hidden
from feedline.io.stores import (
    Access,
    Entry,
    RemoteError,
    RemoteFileNotFound,
    Store,
    content_tag,
    redacted,
    version_of,
    without_login,
)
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
_DIGEST = re.compile(r"#listed-[0-9a-f]{16}$")
_FLAT_STORES = ("s3", "s3a", "gs", "gcs")  # These can list a whole tree at once.
_LOOKUPS_AT_ONCE = 16


class Listed(NamedTuple):
    """The file that a name from `list_files` stands for."""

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
        name = redacted(entry.address) + (_digest(choosing) if choosing else "")
    if name == entry.address:
        return name, entry
    known = _listed.get(name, entry)
    same_content = entry.version and (known.size, known.version) == (entry.size, entry.version)
    if known.address != entry.address and not same_content:
        name = redacted(entry.address) + _digest([*_USER.findall(entry.address), "", *parameters])
    _listed[name] = entry
    return name, entry


def _digest(parts: list[str]) -> str:
    return "#listed-" + hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def remember(entries: Mapping[str, Listed]) -> None:
    _listed.update(entries)


def address_of(name: str) -> str:
    """Return the address that a name from `list_files` stands for, and any other URL as it is."""
    if name in _listed:
        return _listed[name].address
    if _DIGEST.search(name):
        raise PipelineError(
            f"{redacted(name)} is a name that list_files gave in another program, without its URL's query. "
            "Call list_files in this one, or give the whole URL."
        )
    return name


def find_remote(url: str, access: Access) -> tuple[Store, list[File]]:
    """Return the files at a URL, which may be a folder or a glob, sorted and without hidden ones."""
    url = address_of(url)
    store = Store(url, access)
    try:
        entries = {entry["name"]: entry for entry in _entries(store, url)}
        named = set(readable(store, store.path).split("/"))
        visible = [
            entry
            for path, entry in sorted(entries.items())
            if not path.endswith(("/", "_$folder$"))  # empty objects that stand for folders
            and not any(is_hidden(part) and part not in named for part in readable(store, path).split("/"))
        ]
        if sum(entry.get("size") is None for entry in visible) < 2:
            return store, [_file(store, entry) for entry in visible]
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            return store, list(pool.map(partial(_file, store), visible))
    except RemoteError as error:
        raise PipelineError(str(error)) from None


def readable(store: Store, path: str) -> str:
    """Return a path as it would be on disk: without a URL's query and escapes."""
    if not store.is_http:
        return path
    return unquote(path.partition("?")[0], errors="surrogateescape")


def parts_before_glob(parts: list[str]) -> int:
    """Count the parts of a path before its first wildcard or, if it has none, before its last part."""
    return next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)


def entries_in(store: Store, folder: str) -> list[tuple[str, bool]]:
    """Return the names in a folder, and whether each is a folder. One that does not exist has none."""
    try:
        entries = _listing(store, folder)
    except RemoteError as error:
        raise PipelineError(str(error)) from None
    return [
        (readable(store, e["name"]).rstrip("/").rpartition("/")[2], e["type"] == "directory") for e in entries
    ]


def _entries(store: Store, url: str) -> Iterator[Entry]:
    if "*" not in redacted(url):
        try:
            entry = store.request("info")
        except RemoteFileNotFound:
            if not glob.has_magic(store.path) or store.is_http:
                return
        else:
            # A web server redirects a folder to its name with a slash, and calls the listing a file.
            is_file = entry["type"] != "directory" and not any(
                each.endswith("/") for each in (url, redacted(str(entry.get("url"))))
            )
            yield from [{**entry, "name": store.path}] if is_file else _under(store, store.path)
            return
    store.request("_strip_protocol")  # This only connects, with the usual retries and messages.
    parts = store.path.rstrip("/").split("/")
    fixed = parts_before_glob(parts)
    yield from _matching(store, "/".join(parts[:fixed]), parts[fixed:])


def _matching(store: Store, folder: str, parts: list[str]) -> Iterator[Entry]:
    """Match a glob. fsspec's own `glob` skips a folder that it fails to list, which would lose files."""
    if parts[0] == "**":
        from fsspec.utils import glob_translate

        tails = ("/".join(parts), "/".join([*parts, "**"]))
        pattern = re.compile("|".join(map(glob_translate, tails)))
        yield from (e for e in _under(store, folder) if pattern.match(e["name"][len(folder) :].lstrip("/")))
        return
    wanted = unquote(parts[0]) if store.is_web else parts[0]
    for entry in _listing(store, folder):
        path = entry["name"].rstrip("/")
        if not fnmatchcase(readable(store, path).rpartition("/")[2], wanted):
            continue
        if entry["type"] == "directory":
            yield from _matching(store, path, parts[1:]) if parts[1:] else _under(store, path)
        elif not parts[1:]:
            yield entry


def _under(store: Store, folder: str) -> Iterator[Entry]:
    if store.scheme in _FLAT_STORES:
        yield from (
            e for e in store.request("find", folder, detail=True).values() if e["type"] != "directory"
        )
        return
    for entry in _listing(store, folder):
        yield from _under(store, entry["name"]) if entry["type"] == "directory" else [entry]


def _listing(store: Store, folder: str) -> list[Entry]:
    try:
        entries = store.request("ls", f"{folder}/" if store.is_http else folder, detail=True)
    except RemoteFileNotFound:
        return []
    return [entry for entry in entries if len(entry["name"].strip("/")) > len(folder.strip("/"))]


def _file(store: Store, entry: Entry) -> File:
    path = entry["name"]
    if entry.get("size") is None:  # A web page of links gives no sizes.
        entry = store.request("info", path)
    if entry.get("size") is None:
        raise PipelineError(f"the server does not state the size of {store.name(path)}. Download it first.")
    tag, query = content_tag(entry), path.partition("?")[2] if store.is_http else ""
    digest = hashlib.blake2b(query.encode(), digest_size=8).hexdigest() if query and not tag else ""
    store.copy_if_in_memory(path)
    if entry.get("contentEncoding") == "gzip":
        raise PipelineError(
            f"{store.name(path)} is stored with Content-Encoding: gzip, so Google's store cannot send parts of it. "
            "Upload it without `-Z`, under a name that ends in .gz."
        )
    compression = "gzip" if entry.get("Content-Encoding") in ("gzip", "x-gzip") else NONE
    return File(store.name(path), int(entry["size"]), version_of(entry), compression, (store, path), digest)
