"""Answering Prometheus on loopback. It runs in the daemon's loop, so it reads the books between events."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from feedline_protocol.errors import DaemonError
from feedline_server.shell.metrics import StatusCollector

_HOST = "127.0.0.1"
# Any user of the machine can connect, and must not be able to use up the daemon's descriptors.
_MOST_CONNECTIONS, _PATIENCE, _LONGEST_REQUEST = 16, 5.0, 1 << 14


@asynccontextmanager
async def serve_metrics(port: int, status: Callable[[], Mapping[str, Any]]) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    connections: set[asyncio.StreamWriter] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(_PATIENCE):
                    if len(connections) <= _MOST_CONNECTIONS:
                        request = await reader.readuntil(b"\r\n\r\n")
                        if not writer.is_closing():
                            writer.write(_response(request, registry))
                            writer.close()
                            await writer.wait_closed()
        finally:
            connections.remove(writer)
            writer.transport.abort()

    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise DaemonError(
            f"cannot serve metrics at {_HOST}:{port}: {os.strerror(error.errno or 0)}. "
            "Choose another --metrics-port."
        ) from None
    server = await asyncio.start_server(answer, sock=listener, limit=_LONGEST_REQUEST)
    try:
        yield
    finally:
        server.close()


def _response(request: bytes, registry: CollectorRegistry) -> bytes:
    if request.startswith((b"GET /metrics ", b"GET /metrics?")):
        status, body = "200 OK", generate_latest(registry)
    else:
        status, body = "404 Not Found", b"Feedline answers only GET /metrics.\n"
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
