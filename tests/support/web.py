"""A web server on loopback that serves a folder, counts what it sends, and misbehaves on request."""

import gzip
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, path = self.server, Path(self.translate_path(self.path))
        site.requests.append((self.command, self.path))
        if not path.is_file():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        fault = site.faults.pop(0) if site.faults and self.command == "GET" else None
        if callable(fault):
            fault = fault(self)
        if isinstance(fault, tuple):
            return self.reply(*fault)
        data, headers = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns:x}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if site.ranges else None
        if site.always_gzip or "gzip" in self.headers.get("Accept-Encoding", ""):  # as Apache does
            data, asked, headers = (
                gzip.compress(data, 1, mtime=0),
                None,
                headers | {"Content-Encoding": "gzip"},
            )
        if asked:
            part = data[int(asked[1]) : int(asked[2]) + 1]
            headers["Content-Range"] = f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(data)}"
        return self.reply(206 if asked else 200, headers, part if asked else data, fault == "cut")

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(body))
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """Each of `faults` meets one GET: "cut", a status with headers, or a function that may return either."""

    request_queue_size = 128
    ranges, always_gzip = True, False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent, self.faults = [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
