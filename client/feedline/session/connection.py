"""Finding a daemon, and this process's one connection to it."""

import errno
import os
import socket
import threading
import time

from feedline import addresses
from feedline.launch import start_daemon
from feedline.session.loans import Loans
from feedline.session.shipping import Shipper
from feedline_protocol.errors import DaemonError, DaemonGone
from feedline_protocol.transport.control import Control, check_folder, no_descriptors, peer_uid
from feedline_protocol.transport.messages import Hello, Welcome

_REPLY_PATIENCE = 60.0
_START_PATIENCE = 10.0
_LINGER = 2.0

_connections: dict[str, "Connection"] = {}
_connecting = threading.RLock()


class Connection:
    def __init__(self, address: str) -> None:
        """Raises OSError if nothing listens at `address`."""
        check_folder(address)
        link = socket.socket(socket.AF_UNIX)
        try:
            link.settimeout(_REPLY_PATIENCE)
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
        self.loans = Loans(self.control)
        self.shipper = Shipper(self.control)


def connection_to(address: str | os.PathLike[str] | None = None, start: bool = True) -> Connection:
    """Use the named daemon, else this user's, else one that starts by itself."""
    with _connecting:
        if named := addresses.chosen_address(address):
            return _existing(named) or _absent(named)
        found = _existing(addresses.user_address())
        if found or not start:
            return found or _existing(addresses.automatic_address()) or _absent(addresses.user_address())
        return _automatic(addresses.automatic_address())


def _existing(address: str) -> Connection | None:
    known = _connections.get(address)
    if known and known.control.alive:
        return known
    if known:
        known.control.close()
        known.loans.forget_mappings()
        del _connections[address]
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
    return _connections[address]


def _absent(address: str) -> Connection:
    raise DaemonGone(
        f"no daemon answers at {address}. Start one with `feedline serve`, or correct "
        f"--address or {addresses.ADDRESS_VARIABLE}."
    )


def _automatic(address: str) -> Connection:
    # Another process may be starting the same daemon, or the last one may be just ending.
    deadline = time.monotonic() + _START_PATIENCE
    while True:
        try:
            if found := _existing(address):
                return found
            start_daemon(address, linger=_LINGER)
            return _existing(address) or _absent(address)
        except DaemonError:
            if time.monotonic() > deadline:
                if found := _existing(address):  # on a busy machine, losing the race may itself take long
                    return found
                raise
            check_folder(address)
            time.sleep(0.05)


def _in_child() -> None:
    global _connecting
    _connecting = threading.RLock()
    for connection in _connections.values():
        connection.control.close()
        connection.loans.forget_mappings()
    _connections.clear()


os.register_at_fork(after_in_child=_in_child)
