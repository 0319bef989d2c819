"""What a daemon owes to whatever runs it: a notice to systemd, or an init process's duty in a container."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Container
from contextlib import suppress

log = logging.getLogger("feedline")

_REAP_SECONDS = 0.5


def notify_ready(address: str) -> None:
    """Tell the service manager that listens at `address`, the value of NOTIFY_SOCKET."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.setblocking(False)
            link.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        log.warning("Cannot send the readiness notice to NOTIFY_SOCKET=%s: %s", address, error)


def reap_orphans(workers: Callable[[], Container[int | None]]) -> None:
    """Process 1 inherits what users' functions leave behind, which would stay as zombies for ever."""
    with suppress(ChildProcessError):
        # Only look, at first: a worker's exit status is for whoever started it.
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
            ended.si_pid not in workers()
        ):
            os.waitpid(ended.si_pid, 0)
    asyncio.get_running_loop().call_later(_REAP_SECONDS, reap_orphans, workers)
