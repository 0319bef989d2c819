"""Arguments: the worker's number, its control socket's descriptor, the daemon's pid, the ZeroMQ endpoint."""

import ctypes
import faulthandler
import io
import os
import signal
import socket
import sys
from typing import NoReturn

import zmq

from feedline_protocol.runtime import enter_worker
from feedline_protocol.transport import wire
from feedline_protocol.transport.control import Control
from feedline_protocol.transport.messages import Ready
from feedline_server.commands import worker_routing_id
from feedline_server.worker.storage import Storage
from feedline_server.worker.worker import Worker

_NICENESS = 5  # a trainer that is ready to run goes first
_PR_SET_PDEATHSIG = 1
_LIVENESS_MILLISECONDS = 2000


def _show_stack_at_exit() -> None:
    """os._exit raises no signal, so faulthandler would not say who called it."""
    leave, worker = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == worker:  # a forked child ends this way by rights
            faulthandler.dump_traceback(2, all_threads=False)
        leave(status)

    os._exit = _exit


def main(number: int, descriptor: int, parent: int, endpoint: str) -> None:
    if sys.platform == "linux":  # dies with the daemon even in the middle of a task
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    _show_stack_at_exit()
    enter_worker({})
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    os.set_inheritable(descriptor, False)
    control = Control(socket.socket(fileno=descriptor), "the daemon")
    worker = Worker(control, Storage(control))
    tasks = zmq.Context().socket(zmq.DEALER)
    tasks.linger = tasks.sndhwm = tasks.rcvhwm = 0
    tasks.routing_id, tasks.rcvtimeo = worker_routing_id(number), _LIVENESS_MILLISECONDS
    tasks.connect(endpoint)
    tasks.send(wire.encode(Ready()))
    os.nice(_NICENESS)
    while os.getppid() == parent:
        try:
            message = wire.decode(tasks.recv())
        except zmq.Again:
            continue
        if answer := worker.handle(message):
            tasks.send(wire.encode(answer))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
