"""fsspec's HTTP file system, changed to send URLs as given, to ask for stored bytes, and to list only files."""

import html
import re
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import yarl
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

_NOT_ESCAPED = "!$%&'()*+,/:;=?@[]^`{|}~"
_LONE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)")
# Links that sort the page, jump within it, lead up or away, or write mail.
_NOT_A_FILE = re.compile(r"[?#]|(^|/)\.\.?(/|$)|^(mailto|javascript|ftp|tel):|^$")
_TIMEOUT_SECONDS = 60


async def _session(**arguments: Any) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    # A redirect may lead to a signed URL, whose text must not change.
    defaults: dict[str, Any] = {"requote_redirect_url": False, "timeout": timeout}
    return aiohttp.ClientSession(**defaults | arguments)


class WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"get_client": _session} | options)

    def encode_url(self, url: str) -> yarl.URL:
        """Escape only what cannot be sent, since a signature covers a URL's exact text."""
        parts = urlsplit(url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        origin = str(yarl.URL(f"{parts.scheme}://{parts.netloc}")).rstrip("/")
        return yarl.URL(origin + quote(_LONE_PERCENT.sub("%25", target), _NOT_ESCAPED), encoded=True)

    async def _send(self, method: str, url: str, span: str | None = None) -> aiohttp.ClientResponse:
        # A server that may compress ignores ranges, or applies them to the compressed stream.
        headers = {**self.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        arguments = self.kwargs | {"headers": headers | ({"Range": f"bytes={span}"} if span else {})}
        session = await self.set_session()
        response: aiohttp.ClientResponse = await session.request(
            method, self.encode_url(url), auto_decompress=False, **arguments
        )
        return response

    def _entry(self, url: str, response: aiohttp.ClientResponse) -> dict[str, Any]:
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status != 416 or not stated:  # A range of an empty file gets status 416.
            self._raise_not_found_for_status(response, url)
        if stated:
            size = stated[3]
        elif response.status == 206:  # Content-Length is then only the length of the range.
            size = ""
        else:
            size = response.headers.get("Content-Length", "")
        named = ("ETag", "Content-MD5", "Last-Modified", "Content-Encoding")
        return {
            "name": url,
            "type": "file",
            "size": int(size) if size.isdecimal() else None,
            "url": str(response.url),
            **{name: response.headers[name] for name in named if name in response.headers},
        }

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        try:
            async with await self._send("HEAD", url) as response:
                if (entry := self._entry(url, response))["size"] is not None:
                    return entry
        except (aiohttp.ClientResponseError, aiohttp.ServerDisconnectedError, FileNotFoundError) as error:
            if getattr(error, "status", None) in (429, 503):
                raise
        # A URL that is signed for GET refuses HEAD.
        async with await self._send("GET", url, "0-0") as response:
            return self._entry(url, response)

    async def _read_range(self, url: str, start: int, end: int) -> tuple[bytes, dict[str, Any]]:
        """Return a range, or the whole file if the server ignores ranges, and what the reply says of the file."""
        async with await self._send("GET", url, f"{start}-{end - 1}") as response:
            entry, data = self._entry(url, response), await response.read()
            stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if stated and stated[1] and (int(stated[1]) != start or int(stated[2]) + 1 != start + len(data)):
            raise ConnectionError(
                f"got {len(data):,} bytes of {stated[0]!r}, in reply to bytes {start}-{end - 1}"
            )
        return data, entry

    read_range = sync_wrapper(_read_range)

    async def _ls(self, url: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        folder = url.rstrip("/") + "/"
        links = {
            html.unescape(name[len(folder) :]).removeprefix("./") for name in await self._ls_real(url, False)
        }
        return [
            {"name": folder + link, "size": None, "type": "directory" if link.endswith("/") else "file"}
            for link in links
            if not _NOT_A_FILE.search(link)
        ]

    ls = sync_wrapper(_ls)
