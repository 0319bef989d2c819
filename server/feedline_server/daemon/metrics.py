"""The daemon's status as Prometheus metrics, and the server that answers for them on loopback."""

import asyncio
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline_protocol.errors import DaemonError

log = logging.getLogger("feedline")

_HOST = "127.0.0.1"
_MOST_THREADS = 18  # the daemon's own two, and one for each connection
_TIMEOUT = 5.0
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
    """Label by pipeline, not by job: each epoch has a new job id, which would start a new series."""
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


class _Server(ThreadingTCPServer):
    """Limits connections, unlike `start_http_server`: any local user could use up the daemon's descriptors."""

    allow_reuse_address = daemon_threads = True

    def verify_request(self, request: Any, client_address: Any) -> bool:
        request.settimeout(_TIMEOUT)
        return threading.active_count() <= _MOST_THREADS

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A scraper that hangs up is not worth a line.
            log.warning("Cannot answer a request for metrics: %r", sys.exception())


@contextmanager
def serve_metrics(port: int, status: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """Serve in threads, but call `status` in the running event loop, which owns the coordinator's state."""
    loop, registry = asyncio.get_running_loop(), CollectorRegistry()

    async def read() -> Mapping[str, Any]:
        return status()

    registry.register(StatusCollector(lambda: asyncio.run_coroutine_threadsafe(read(), loop).result()))
    try:
        server = _Server((_HOST, port), MetricsHandler.factory(registry))
    except OSError as error:
        text = f"cannot serve metrics at {_HOST}:{port}: {error.strerror}. Choose another --metrics-port."
        raise DaemonError(text) from None
    threading.Thread(target=server.serve_forever, name="feedline-metrics", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
