"""Sends requests to fsspec file systems, retries transient faults, and keeps credentials out of messages."""

import errno
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from feedline.checks import require
from feedline_protocol.errors import PipelineError

ATTEMPTS = 7
FIRST_PAUSE = 0.1  # seconds; each later one is twice as long

_S3 = ("s3", "s3a")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)
# Errors are matched by name, because each store's client is an optional library with classes of its own.
_TRANSIENT_CLASSES = re.compile("Connection|Timeout|IncompleteRead|ClientPayloadError|HTTPClientError")
_PERMANENT_CLASSES = re.compile("SSL|Certificate")
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_HARMLESS_OPTIONS = re.compile("endpoint|region|host")

Entry: TypeAlias = dict[str, Any]  # what fsspec says of a file or a folder


class RemoteError(OSError):
    """The store failed, which says nothing about the file's content."""


class RemoteFileNotFound(RemoteError, FileNotFoundError):
    """The store answered that it has no such file."""


class Store:
    """The file system that a URL names. Only this object holds the credentials."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise PipelineError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self._url, self._options = url, dict(options or {})
        self._system: Any = None
        #: What the URL names within the store, once connected.
        self.path = ""
        self._held: dict[str, bytes] = {}

    def __repr__(self) -> str:
        return f"Store({public(self._url)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_system": None}

    @property
    def scheme(self) -> str:
        return self._url.partition("://")[0].rpartition("::")[2]

    def connect(self) -> Any:
        if self._system is None:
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
        return public(self.url(path))

    def copy_if_in_memory(self, path: str) -> None:
        """Workers cannot see this process's `memory://`, so its files travel with the store."""
        if self._url.startswith("memory://"):
            self._held[path] = self.request("cat_file", path)

    def url(self, path: str) -> str:
        if path.startswith(("http://", "https://")) and "::" not in self._url:
            return path
        # In a chain such as zip://*.txt::s3://bucket/a.zip, the path belongs to the first URL.
        first, link, rest = re.sub(r"^(\w+::)+", "", self._url).partition("::")
        if first.count("[") > first.count("]"):  # an IPv6 address, not a chain
            first, link, rest = first + link + rest, "", ""
        first, stem = first.rstrip("/"), self.path.rstrip("/")
        if stem and first.endswith(stem):
            return first.removesuffix(stem) + path + link + rest
        return f"{self.scheme}://{path.lstrip('/')}{link}{rest}"

    def request(self, method: str, path: str | None = None, **arguments: Any) -> Any:
        """Call a method of the file system, by default on the URL's own path."""
        from tenacity import Retrying, retry_if_exception, stop_after_attempt

        if path is not None and (held := self._held.get(path)) is not None:
            if method == "info":
                return {"size": len(held)}
            return held[arguments.get("start") : arguments.get("end")]
        retry, stop = retry_if_exception(_is_transient), stop_after_attempt(ATTEMPTS)
        try:
            for attempt in Retrying(retry=retry, stop=stop, wait=_pause, reraise=True):
                with attempt:
                    system = self.connect()
                    if method != "cat_file":
                        system.invalidate_cache()
                    return getattr(system, method)(self.path if path is None else path, **arguments)
        except ImportError:
            raise
        except Exception as error:
            raise self._explained(error, path) from None

    def _explained(self, error: Exception, path: str | None) -> OSError:
        where = public(self._url) if path is None else self.name(path)
        transient = _is_transient(error)
        causes = list(_causes(error))
        # fsspec's HTTP client reports every failure as a missing file.
        other = (
            transient or _status(causes[-1]) not in (None, 404, 410) or _has_class(causes, _PERMANENT_CLASSES)
        )
        if isinstance(error, FileNotFoundError) and not other:
            return RemoteFileNotFound(f"{where} does not exist.")
        shown = causes[-1] if isinstance(error, FileNotFoundError) else error
        reason = f"{type(shown).__name__}: {shown}"
        for secret in sorted(_secrets([self._options, _passwords(self._url)]), key=len, reverse=True):
            reason = reason.replace(secret, "***")
        advice = (
            f"Gave up after {ATTEMPTS} attempts: check the network and the store."
            if transient
            else "Check the URL, the credentials and storage_options."
        )
        return RemoteError(f"cannot read {where} ({public(reason)}). {advice}")


def content_tag(entry: Entry) -> str:
    """Return a file's ETag or checksum, or "" if its store gives none."""
    return first_of(entry, ("ETag", "etag", "md5Hash", "Content-MD5", "sha", "blob_id"))


def first_of(entry: Entry, keys: tuple[str, ...]) -> str:
    return next((str(entry[key]).strip('"') for key in keys if entry.get(key)), "")


def public(text: str) -> str:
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends it as a 400
            return 408
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [
            getattr(owner, name, None) for owner in (error, response) for name in ("status", "status_code")
        ]
        found.append(vars(error).get("code"))
    return next((status for status in found if isinstance(status, int)), None)


def _has_class(causes: list[BaseException], names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for cause in causes for kind in type(cause).__mro__)


def _pause(state: Any) -> float:
    # tenacity's own jitter draws from the global generator, which a user's function may have seeded.
    return float(FIRST_PAUSE * 2 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.5, 1))


def _is_transient(error: BaseException) -> bool:
    causes = list(_causes(error))
    if _has_class(causes, _PERMANENT_CLASSES):
        return False
    return _has_class(causes, _TRANSIENT_CLASSES) or any(
        _status(cause) in _TRANSIENT_STATUSES or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS
        for cause in causes
    )
