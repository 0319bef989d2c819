"""Sends requests to fsspec file systems, and keeps credentials out of messages."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, cast
from urllib.parse import unquote

from feedline.checks import require
from feedline.io import retries
from feedline.io.downloads import Downloads
from feedline_protocol.errors import PipelineError

_S3 = ("s3", "s3a")
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_TIMES = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "modify", "created")
_HARMLESS_OPTIONS = re.compile("endpoint|region|host")

Entry: TypeAlias = dict[str, Any]  # what fsspec says of a file or a folder


class RemoteError(OSError):
    """The store failed, which says nothing about the file's content."""


class RemoteFileNotFound(RemoteError, FileNotFoundError):
    """The store answered that it has no such file."""


class Access(NamedTuple):
    """How a reader reaches its URLs."""

    options: Mapping[str, Any] | None
    downloads: Downloads


class Version(NamedTuple):
    """A file as it was listed."""

    size: int
    tag: int | str  # its ETag or checksum, or else its time


class Store:
    """The file system that a URL names. Only this object holds the credentials."""

    def __init__(self, url: str, access: Access) -> None:
        options, self.downloads = access
        if options is not None and not isinstance(options, Mapping):
            raise PipelineError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self._url, self._options = url, dict(options or {})
        self._system: Any = None
        #: What the URL names within the store, once connected.
        self.path = ""
        self._memory_files: dict[str, bytes] = {}

    def __repr__(self) -> str:
        return f"Store({redacted(self._url)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_system": None}

    @property
    def scheme(self) -> str:
        return self._url.partition("://")[0].rpartition("::")[2]

    @property
    def is_http(self) -> bool:
        """Whether paths are HTTP URLs, as they also are behind a prefix such as `simplecache::`."""
        return self.scheme.startswith("http")

    @property
    def is_web(self) -> bool:
        """Whether the URL is a plain HTTP one, which `WebFileSystem` reads."""
        return self._url.startswith(("http://", "https://"))

    def connect(self) -> Any:
        if self._system is None and self.is_web:
            require("http", "aiohttp")
            from feedline.io.web import WebFileSystem

            self._system, self.path = WebFileSystem(**self._options), self._url
        elif self._system is None:
            from fsspec.core import url_to_fs

            options = self._options
            if direct_s3 := self._url.partition("://")[0] in _S3:
                require("s3", "s3fs")
                # Three layers of retries would multiply to minutes. One is left for the pages of a listing.
                config = {"retries": {"total_max_attempts": 2}, **(options.get("config_kwargs") or {})}
                options = {**options, "config_kwargs": config}
            system, self.path = url_to_fs(self._url, **options)
            if direct_s3:
                system.retries = 1
            self._system = system
        return self._system

    def name(self, path: str) -> str:
        """Return the URL of `path` without credentials, for messages."""
        return redacted(self.url(path))

    def copy_if_in_memory(self, path: str) -> None:
        """Workers cannot see this process's `memory://`, so its files travel with the store."""
        if self._url.startswith("memory://"):
            self._memory_files[path] = self.request("cat_file", path)

    def url(self, path: str) -> str:
        if self.is_web:
            return path
        # In a chain such as zip://*.txt::s3://bucket/a.zip, the path belongs to the first URL.
        first, link, rest = re.sub(r"^(\w+::)+", "", self._url).partition("::")
        if first.count("[") > first.count("]"):  # an IPv6 address, not a chain
            first, link, rest = first + link + rest, "", ""
        first, stem = first.rstrip("/"), self.path.rstrip("/")
        if stem and first.endswith(stem):
            return first.removesuffix(stem) + path + link + rest
        return f"{self.scheme}://{path.lstrip('/')}{link}{rest}"

    def read(self, path: str, listed: Version, start: int, end: int) -> bytes:
        """Return a range, or the whole file from a server that ignores ranges. Raise if the file has changed."""
        try:
            if self.is_web:
                data, entry = self.request("read_range", path, start=start, end=end)
            else:
                data, entry = self.request("cat_file", path, start=start, end=end), None
        except RemoteFileNotFound:
            raise
        except RemoteError as error:
            if "InvalidRange" in str(error) or "not satisfiable" in str(error):  # The file may have shrunk.
                self.check(path, listed)
            raise
        self.check(path, listed, entry)
        return cast(bytes, data)

    def check(self, path: str, listed: Version, entry: Entry | None = None) -> None:
        """Raise if a file has changed. After a read, this shows that its bytes are those of the listed file."""
        now = entry or self.request("info", path)
        if now.get("size") not in (None, listed.size) or _differs(now, str(listed.tag)):
            raise RemoteError(f"{self.name(path)} has changed since it was listed. Make the dataset again.")

    def request(self, method: str, path: str | None = None, **arguments: Any) -> Any:
        """Call a method of the file system, by default on the URL's own path."""
        if path in self._memory_files:
            data = self._memory_files[path]
            if method == "info":
                return {"size": len(data)}
            return data[arguments.get("start") : arguments.get("end")]
        try:
            for attempt in retries.attempts():
                with attempt:
                    system = self.connect()
                    if method not in ("cat_file", "read_range"):
                        system.invalidate_cache()
                    return getattr(system, method)(self.path if path is None else path, **arguments)
        except ImportError:
            raise
        except Exception as error:
            raise self._explained(error, path) from None

    def _explained(self, error: Exception, path: str | None) -> OSError:
        where = redacted(self._url) if path is None else self.name(path)
        if retries.is_not_found(error):
            return RemoteFileNotFound(f"{where} does not exist.")
        shown = retries.causes_of(error)[-1] if isinstance(error, FileNotFoundError) else error
        reason = self._without_secrets(f"{type(shown).__name__}: {shown}")
        return RemoteError(f"cannot read {where} ({reason}). {retries.advice_for(error)}")

    def _without_secrets(self, text: str) -> str:
        configured = getattr(sys.modules.get("fsspec.config"), "conf", {})
        secrets = _secrets([self._options, configured, _passwords(self._url)])
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return redacted(text)


def content_tag(entry: Entry) -> str:
    """Return a file's ETag or checksum, or "" if its store gives none."""
    return _first_of(entry, ("ETag", "etag", "md5Hash", "Content-MD5", "sha", "blob_id"))


def version_of(entry: Entry) -> str:
    return content_tag(entry) or _first_of(entry, _TIMES)


def _differs(now: Entry, listed: str) -> bool:
    """Compare tags, or else times. A listing and a look at one file may write the same time in different ways."""
    if tag := content_tag(now):
        listed_by_tag = listed not in ("", _first_of(now, _TIMES))
        return listed_by_tag and tag.removeprefix('W/"') != listed.removeprefix('W/"')
    before, after = retries.parse_time(listed), retries.parse_time(_first_of(now, _TIMES))
    return before is not None and after is not None and abs(before - after) > 1e-5


def _first_of(entry: Entry, keys: tuple[str, ...]) -> str:
    return next((str(entry[key]).strip('"') for key in keys if entry.get(key)), "")


def redacted(text: str) -> str:
    """Return `text` without the logins and queries of its URLs, which may hold credentials."""
    return _QUERY.sub(r"\1", without_login(text))


def without_login(text: str) -> str:
    return _LOGIN.sub("", text)


def _passwords(url: str) -> list[str]:
    """Return the passwords in a URL, which a store's client may quote in an error."""
    written = [login[:-1].split(":", 1)[-1] for login in _LOGIN.findall(url)]
    return [*written, *map(unquote, written)]


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) > 3:
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if not _HARMLESS_OPTIONS.search(str(key)):
                yield from _secrets(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner)
