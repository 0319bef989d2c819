"""The daemon's status as Prometheus metrics, and the server that answers for them on loopback."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline_protocol.errors import DaemonError

_MOST_PIPELINES = 32
_LONGEST_LABEL = 120

_COUNTERS = {
    "tasks": "Tasks that workers have finished.",
    "elements_delivered": "Elements sent to trainers. A batch is one element.",
    "trainer_wait_seconds": "Time that trainers have waited for elements.",
    "worker_deaths": "Workers that died, or were killed, during a task.",
    "skipped_elements": "Elements that ignore_errors has dropped or replaced.",
}
_MEMORY = {
    "used": ("memory_used", "Shared memory in use."),
    "budget": ("memory_budget", "The budget for shared memory."),
    "spilled": ("spilled", "Rows that are on disk for lack of memory."),
    "inputs": ("inputs", "Functions and data that clients have uploaded."),
}


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], Mapping[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        states = Counter(worker["state"] for worker in status["workers"])
        workers = GaugeMetricFamily("feedline_workers", "Worker processes.", labels=["state"])
        for state in "busy", "idle", "starting":
            workers.add_metric([state], states[state])
        yield workers
        for key, (name, text) in _MEMORY.items():
            yield GaugeMetricFamily(f"feedline_{name}_bytes", text, status["memory"][key])
        yield GaugeMetricFamily("feedline_jobs", "Open iterators.", len(status["jobs"]))
        yield GaugeMetricFamily("feedline_shared_jobs", "Shared computations.", len(status["shared"]))
        yield GaugeMetricFamily("feedline_clients", "Connected processes.", status["clients"])
        for key, text in _COUNTERS.items():
            yield CounterMetricFamily(f"feedline_{key}", text, status["totals"][key])
        yield from _by_pipeline(status["jobs"])


def _by_pipeline(jobs: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    """Job ids are no label: each epoch has a new one, and would start a new series."""
    worst: dict[str, Mapping[str, Any]] = {}
    for job in sorted(jobs, key=lambda job: -job["wait_share"]):
        if len(worst) < _MOST_PIPELINES:
            worst.setdefault(_label(job["pipeline"]), job)
    waits = GaugeMetricFamily(
        "feedline_trainer_wait_ratio",
        "The recent share of its time that a pipeline's worst-fed trainer waits.",
        labels=["pipeline"],
    )
    limits = GaugeMetricFamily(
        "feedline_bottleneck", "1 for what limits that trainer.", labels=["pipeline", "operator"]
    )
    for pipeline, job in worst.items():
        waits.add_metric([pipeline], job["wait_share"])
        limits.add_metric([pipeline, _label(job["bottleneck"])], 1)
    yield from (waits, limits)


def _label(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()[:_LONGEST_LABEL]


_HOST = "127.0.0.1"
# Any user of the machine can connect, and must not be able to use up the daemon's descriptors.
_MOST_CONNECTIONS, _TIMEOUT, _LONGEST_REQUEST = 16, 5.0, 1 << 14


@asynccontextmanager
async def serve_metrics(port: int, status: Callable[[], Mapping[str, Any]]) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    connections: set[asyncio.StreamWriter] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(_TIMEOUT):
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
