"""Running a daemon until it is stopped."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import uvloop

from feedline_protocol import __version__
from feedline_server.coordinator.launching import launch_for, worker_variables
from feedline_server.coordinator.state import Coordinator
from feedline_server.settings import Settings
from feedline_server.shell.listening import listen
from feedline_server.shell.shell import Shell
from feedline_server.shell.supervision import notify_ready, reap_orphans

log = logging.getLogger("feedline")


def serve(
    settings: Settings, startup: Sequence[str] | None = None, on_ready: Callable[[], object] | None = None
) -> int:
    """Serve until stopped, and return an exit code.

    `startup` is a command that publishes pipelines. It is a separate process, because the
    coordinator never imports users' code. If it fails, the daemon ends with its code.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    with suppress(ValueError, OSError):  # each block is an open file
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    return uvloop.run(_serve(settings, startup, on_ready))


async def _serve(
    settings: Settings, startup: Sequence[str] | None, on_ready: Callable[[], object] | None
) -> int:
    manager = os.environ.pop("NOTIFY_SOCKET", None)  # no child may speak for the daemon
    about = {"pid": os.getpid(), "address": settings.address, "version": __version__}
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    coordinator = Coordinator(
        settings.worker_count(), settings.memory_budget(), about, settings.linger, descriptors
    )
    coordinator.pools.use_ray(settings.ray, settings.workers)
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        listener, router = stack.enter_context(listen(settings.address))
        if settings.metrics_port is not None:
            from feedline_server.shell.scraping import serve_metrics

            await stack.enter_async_context(serve_metrics(settings.metrics_port, coordinator.clients.status))
        shell = Shell(coordinator, listener, router)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, shell.finish, 0)
        loop.set_exception_handler(lambda _, context: _give_up(shell, context))
        try:
            shell.start(launch_for(sys.executable, worker_variables(os.environ, {})))
            if startup:
                await _run_startup(shell, startup)
            if os.getpid() == 1:
                reap_orphans(lambda: {worker.pid for worker in coordinator.pools.workers.values()})
            # A daemon that lingers was started by a trainer, and the notice is that trainer's to give.
            if manager and settings.linger is None and not shell.finished.done():
                notify_ready(manager)
            if on_ready and not shell.finished.done():
                on_ready()
            code = await shell.finished
        finally:
            shell.stop()
    shell.hang_up()  # only now, so that whoever asked for the stop finds the address free
    return code


async def _run_startup(shell: Shell, command: Sequence[str]) -> None:
    shell.held_lookups = []
    process = await asyncio.create_subprocess_exec(*command)
    ended = asyncio.ensure_future(process.wait())
    await asyncio.wait([ended, shell.finished], return_when=asyncio.FIRST_COMPLETED)
    if not ended.done():
        process.kill()
    if code := await ended:
        shell.finish(code)
    held, shell.held_lookups = shell.held_lookups, None
    for lookup in held:
        shell.report(lookup)


def _give_up(shell: Shell, context: dict[str, Any]) -> None:
    # Its books may now be wrong, and a wrong batch is worse than a lost daemon.
    log.critical(
        "The daemon hit a bug and will stop: %s", context["message"], exc_info=context.get("exception")
    )
    shell.finish(1)
