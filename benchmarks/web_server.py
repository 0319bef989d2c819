"""A web server on loopback, which stands in for a remote store."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any


class Handler(SimpleHTTPRequestHandler):
    """Serves ranges, and counts the bytes that it sends."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if not (path := Path(self.translate_path(self.path))).is_file():
            return super().do_GET()
        size, asked = path.stat().st_size, self.headers.get("Range", "").removeprefix("bytes=")
        first, last = (
            int(end or default) for end, default in zip((asked or "-").split("-"), (0, size - 1), strict=True)
        )
        with path.open("rb") as file:
            body = os.pread(file.fileno(), last + 1 - first, first)
        luck = random.random() / self.server.failing if self.server.failing else 1
        if luck < 0.5:
            return self.send_error(503)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{size}")
        self.end_headers()
        self.server.sent.append(len(body))
        self.close_connection |= luck < 1
        self.wfile.write(body[: len(body) // 2] if luck < 1 else body)

    def log_message(self, *_: Any) -> None:
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_: Any) -> None:
        """Ranks are killed in the middle of their requests."""


@contextmanager
def serving(folder: Path, failing: float = 0) -> Iterator[Site]:
    """`failing` is the share of requests that are refused, or cut off halfway."""
    with Site(("127.0.0.1", 0), partial(Handler, directory=folder)) as site:
        site.sent, site.failing = [], failing
        threading.Thread(target=site.serve_forever).start()
        try:
            yield site
        finally:
            site.shutdown()
