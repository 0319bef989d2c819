"""Finding a daemon, this process's one connection to it, and waiting for a lost one to come back."""

import errno
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from feedline.session import addresses
from feedline.session.leases import Leases
from feedline.session.uploads import Uploader
from feedline_protocol.control import Control, check_folder, no_descriptors, peer_uid
from feedline_protocol.errors import DaemonError, DaemonGone, NoDaemon
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Hello, Welcome

log = logging.getLogger("feedline")

_REPLY_TIMEOUT = 60.0
_START_TIMEOUT = 10.0
_LINGER = 2.0  # A daemon that started by itself ends this many seconds after its last client.
_PAUSE_SECONDS = 0.1
_RECONNECT_SECONDS = 30.0

Result = TypeVar("Result")

_connections: dict[str, "Connection"] = {}
_reached: set[str] = set()  # the addresses at which a daemon has answered
_connecting = Lock(reentrant=True)


class Connection:
    def __init__(self, address: str) -> None:
        """Raises OSError if nothing listens at `address`."""
        check_folder(address)
        link = socket.socket(socket.AF_UNIX)
        try:
            link.settimeout(_REPLY_TIMEOUT)
            link.connect(address)
            if peer_uid(link) != os.getuid():
                raise DaemonError(
                    f"the daemon at {address} is another user's. Start your own: `feedline serve`."
                )
            self.control = Control(link, f"the daemon at {address}")
            self.daemon = self.control.ask(Hello(os.getpid()), Welcome)
        except BaseException:
            link.close()
            raise
        self.address = address
        self.leases = Leases(self.control)
        self.uploader = Uploader(self.control)

    def close(self) -> None:
        self.control.close()
        self.leases.forget_mappings()


def connection_to(address: str | os.PathLike[str] | None = None, start: bool = True) -> Connection:
    """Connect to the named daemon, else to this user's, else to one that starts by itself."""
    with _connecting:
        named = addresses.chosen_address(address)
        first = named or addresses.user_address()
        if found := _existing(first):
            return found
        automatic = addresses.automatic_address()
        if start and named in (None, automatic):
            return _start_automatic(automatic)
        if not named and (found := _existing(automatic)):
            return found
        raise _no_daemon(first)


def _existing(address: str) -> Connection | None:
    """Return this process's connection to the daemon at `address`, or None if none listens there."""
    known = _connections.get(address)
    if known and known.control.alive:
        return known
    if known:
        _connections.pop(address).close()
    try:
        _connections[address] = Connection(address)
    except PermissionError:
        raise DaemonError(
            f"this user may not open {address}: it is another user's. Start your own daemon: `feedline serve`."
        ) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise no_descriptors() from None
        return None
    _reached.add(address)
    return _connections[address]


def _no_daemon(address: str) -> DaemonGone:
    kind = DaemonGone if address in _reached else NoDaemon
    return kind(
        f"no daemon answers at {address}. Start one with `feedline serve`, or correct "
        f"--address or {addresses.ADDRESS_VARIABLE}."
    )


def _start_automatic(address: str) -> Connection:
    # Another process may be starting the same daemon, or the last one may be just ending.
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        try:
            if found := _existing(address):
                return found
            addresses.start_daemon(address, linger=_LINGER)
            if found := _existing(address):
                return found
            raise _no_daemon(address)
        except DaemonError:
            if time.monotonic() > deadline:
                # On a busy machine, a start that lost the race may itself have taken long.
                if found := _existing(address):
                    return found
                raise
            check_folder(address)
            time.sleep(0.05)


def _forget_after_fork() -> None:
    global _connecting
    _connecting = Lock(reentrant=True)
    for connection in _connections.values():
        connection.close()
    _connections.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def with_reconnect(
    seconds: float | None, attempt: Callable[[], Result], cancelled: Callable[[], bool] | None = None
) -> Result:
    """Try `attempt` again for as long as it finds no daemon, up to `seconds`.

    By default, this waits only for a daemon that has been seen, so that a wrong address fails at once.
    """
    limit = _RECONNECT_SECONDS if seconds is None else seconds
    deadline, failures = time.monotonic() + limit, 0
    while True:
        try:
            return attempt()
        except DaemonGone as error:
            if not limit or (cancelled and cancelled()) or (seconds is None and isinstance(error, NoDaemon)):
                raise
            if time.monotonic() > deadline:
                raise DaemonError(f"no daemon came back within reconnect={limit:g} s: {error}") from None
            failures += 1
            # The first failure may come from a daemon that is just ending, and whose successor starts by itself.
            if failures == 2:
                log.warning("The daemon is gone. Waiting up to %g s for it.", limit)
            time.sleep(_PAUSE_SECONDS)
