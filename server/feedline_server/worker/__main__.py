"""A worker's process. Arguments: its number, its control socket's descriptor, the daemon's pid, the data endpoint."""

import faulthandler
import io
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import zmq

from feedline_engine.runtime import enter_worker
from feedline_protocol import codec
from feedline_protocol.control import Control
from feedline_protocol.messages import Ready
from feedline_server.commands import worker_routing_id
from feedline_server.worker.health import die_with_parent, show_stack_at_exit
from feedline_server.worker.storage import Storage
from feedline_server.worker.worker import Worker

_NICENESS = 5  # a trainer that is ready to run goes first
_LIVENESS_MILLISECONDS = 2000


def connect(number: int, descriptor: int, endpoint: str) -> tuple[Control, "zmq.Socket[bytes]"]:
    """Return the control and data sockets of a process that the daemon has started."""
    os.set_inheritable(descriptor, False)
    data = zmq.Context().socket(zmq.DEALER)
    data.linger = data.sndhwm = data.rcvhwm = 0
    data.routing_id = worker_routing_id(number)
    data.connect(endpoint)
    return Control(socket.socket(fileno=descriptor), "the daemon"), data


def main(number: int, descriptor: int, parent: int, endpoint: str) -> None:
    die_with_parent()
    faulthandler.enable()
    show_stack_at_exit()
    enter_worker({})
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    control, tasks = connect(number, descriptor, endpoint)
    tasks.rcvtimeo = _LIVENESS_MILLISECONDS
    worker = Worker(control, Storage(control))
    tasks.send(codec.encode(Ready()))
    os.nice(_NICENESS)
    with suppress(OSError):  # Short of memory, the kernel should kill a worker, whose task can run again.
        Path("/proc/self/oom_score_adj").write_text("1000")
    while os.getppid() == parent:
        try:
            message = codec.decode(tasks.recv())
        except zmq.Again:
            continue
        if answer := worker.handle(message):
            tasks.send(codec.encode(answer))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
