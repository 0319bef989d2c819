"""Claiming an address, safely."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import zmq

from feedline_protocol.errors import DaemonError
from feedline_protocol.transport import wire
from feedline_protocol.transport.control import check_folder


@contextmanager
def listen(address: str) -> Iterator[tuple[socket.socket, "zmq.Socket[bytes]"]]:
    """Yield the control listener and the ZeroMQ router. Raises DaemonError if the address is taken."""
    endpoint = wire.data_endpoint(address)
    paths = [Path(address), Path(endpoint.removeprefix("ipc://"))]
    with ExitStack() as stack:
        try:
            _lock(address, stack)
            for path in paths:
                if path.exists() and not path.is_socket():
                    raise DaemonError(f"{path} exists and is not a socket. Choose another address.")
                path.unlink(missing_ok=True)  # left by a daemon that was killed
                stack.callback(path.unlink, missing_ok=True)
            router = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
            router.linger = router.sndhwm = router.rcvhwm = 0  # credits bound the traffic
            router.maxmsgsize = wire.MAX_MESSAGE
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with _private_files():
                router.bind(endpoint)
                listener.bind(address)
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
            f"a daemon is already running at {address}. End it with `feedline stop`, or choose another address."
        ) from None


@contextmanager
def _private_files() -> Iterator[None]:
    previous = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous)
