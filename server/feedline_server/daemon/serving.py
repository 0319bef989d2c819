"""Running a daemon: claiming its address, telling its supervisor, and serving until it is stopped."""

import asyncio
import fcntl
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import uvloop
import zmq

from feedline_engine.process.machine import free_cache_bytes, use_all_cores
from feedline_protocol import __version__, codec
from feedline_protocol.control import check_folder
from feedline_protocol.errors import DaemonError
from feedline_server.coordinator.coordinator import Coordinator
from feedline_server.coordinator.launching import launch_for, worker_variables
from feedline_server.daemon.event_loop import EventLoop
from feedline_server.daemon.log import log_to
from feedline_server.settings import Settings

log = logging.getLogger("feedline")

_REAP_SECONDS = 0.5


def serve(
    settings: Settings, startup: Sequence[str] | None = None, on_ready: Callable[[], object] | None = None
) -> int:
    """Serve until stopped, and return an exit code.

    `startup` is a command that publishes pipelines. It is a separate process, because the
    coordinator never imports users' code. If it fails, the daemon ends with its code.
    """
    log_to()
    with suppress(ValueError, OSError):  # Each block is an open file.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # If the process that started the daemon ignores this signal, the kernel would reap dead workers unseen.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A daemon that a trainer started serves all of its job's ranks, whichever cores that trainer was bound to.
    if settings.linger is not None:
        use_all_cores()
    gc.freeze()
    return uvloop.run(_serve(settings, startup, on_ready))


async def _serve(
    settings: Settings, startup: Sequence[str] | None, on_ready: Callable[[], object] | None
) -> int:
    manager = os.environ.pop("NOTIFY_SOCKET", None)  # No child may speak for the daemon.
    about = {"pid": os.getpid(), "address": settings.address, "version": __version__}
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    coordinator = Coordinator(
        settings.worker_count(), settings.memory_budget(), about, settings.linger, descriptors
    )
    coordinator.pools.use_ray(settings.ray, settings.workers)
    coordinator.memory.spill_room = free_cache_bytes() // 2
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        listener, router = stack.enter_context(_listen(settings.address))
        if settings.metrics_port is not None:
            from feedline_server.daemon.metrics import serve_metrics

            stack.enter_context(serve_metrics(settings.metrics_port, coordinator.clients.status))
        event_loop = EventLoop(coordinator, listener, router)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, event_loop.finish, 0)
        loop.set_exception_handler(lambda _, context: _give_up(event_loop, context))
        try:
            event_loop.start(launch_for(sys.executable, worker_variables(os.environ, {})))
            if startup:
                await _run_startup(event_loop, startup)
            if os.getpid() == 1:
                _reap_orphans(event_loop.child_pids)
            # A daemon that lingers was started by a trainer, and the notice is that trainer's to give.
            if manager and settings.linger is None and not event_loop.finished.done():
                _notify_ready(manager)
            if on_ready and not event_loop.finished.done():
                on_ready()
            code = await event_loop.finished
        finally:
            event_loop.stop()
    event_loop.hang_up()  # This comes last, so that whoever asked for the stop finds the address free.
    return code


async def _run_startup(event_loop: EventLoop, command: Sequence[str]) -> None:
    event_loop.held_lookups = []
    process = await asyncio.create_subprocess_exec(*command)
    ended = asyncio.ensure_future(process.wait())
    await asyncio.wait([ended, event_loop.finished], return_when=asyncio.FIRST_COMPLETED)
    if not ended.done():
        process.kill()
    if code := await ended:
        event_loop.finish(code)
    held, event_loop.held_lookups = event_loop.held_lookups, None
    for lookup in held:
        event_loop.report(lookup)


def _give_up(event_loop: EventLoop, context: dict[str, Any]) -> None:
    # The coordinator's state may now be wrong, and a wrong batch is worse than a lost daemon.
    log.critical(
        "The daemon hit a bug and will stop: %s", context["message"], exc_info=context.get("exception")
    )
    event_loop.finish(1)


@contextmanager
def _listen(address: str) -> Iterator[tuple[socket.socket, "zmq.Socket[bytes]"]]:
    """Yield the control listener and the ZeroMQ router. Raises DaemonError if the address is taken."""
    endpoint = codec.data_endpoint(address)
    paths = [Path(address), Path(endpoint.removeprefix("ipc://"))]
    with ExitStack() as stack:
        try:
            _lock(address, stack)
            for path in paths:
                if path.exists() and not path.is_socket():
                    raise DaemonError(f"{path} exists and is not a socket. Choose another address.")
                path.unlink(missing_ok=True)  # A daemon that was killed leaves its sockets behind.
                stack.callback(path.unlink, missing_ok=True)
            router = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
            router.linger = router.sndhwm = router.rcvhwm = 0  # credits bound the traffic
            router.maxmsgsize = codec.MAX_MESSAGE
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            umask = os.umask(0o077)
            try:
                router.bind(endpoint)
                listener.bind(address)
            finally:
                os.umask(umask)
        except (OSError, zmq.ZMQError) as error:
            raise DaemonError(f"cannot listen at {address}: {error}. Choose another address.") from None
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        yield listener, router


def _lock(address: str, stack: ExitStack) -> None:
    # Binding would steal the path from a live daemon, so a lock decides who may.
    with suppress(FileExistsError):
        Path(address).parent.mkdir(0o700, parents=True)
    check_folder(address)
    lock = os.open(address + ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DaemonError(
            f"a daemon is already running at {address}. Give it pipeline files with `feedline publish`, end it with "
            "`feedline stop`, or choose another address."
        ) from None


def _notify_ready(address: str) -> None:
    """Tell the service manager that listens at `address`, the value of NOTIFY_SOCKET."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.setblocking(False)
            link.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        log.warning("Cannot send the readiness notice to NOTIFY_SOCKET=%s: %s", address, error)


def _reap_orphans(workers: Callable[[], Container[int]]) -> None:
    """Process 1 inherits what users' functions leave behind, which would stay as zombies for ever."""
    with suppress(ChildProcessError):
        # Only look, at first: a worker's exit status is for whoever started it.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid not in workers():
            os.waitpid(ended.si_pid, 0)
    asyncio.get_running_loop().call_later(_REAP_SECONDS, _reap_orphans, workers)
