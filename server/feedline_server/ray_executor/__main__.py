"""A Ray driver's process. Arguments: a worker's, and then Ray's address and the runtime environment as JSON."""

import json
import logging
import os
import socket
import sys
from importlib.util import find_spec
from time import monotonic

from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_server.worker.__main__ import connect
from feedline_server.worker.health import die_with_parent

_COUNT_SECONDS = 2.0  # between counts of the cluster's CPUs
_CONNECT_SECONDS = 10.0


def _join(address: str, runtime_env: str) -> None:
    """Become a driver of a Ray that is running, or exit with the reason."""
    if find_spec("ray") is None:
        sys.exit(f'{sys.executable} cannot import ray. In a clone of Feedline, run: pip install ".[ray]"')
    host, _, port = address.rpartition(":")
    # Given "local", Ray would start a cluster. Its client, at ray://, has no object store to read from.
    if address != "auto" and ("://" in address or not host or not port.isdigit()):
        sys.exit('Give the HOST:PORT of a running head, or "auto".')
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        os.environ.pop("RAY_ADDRESS", None)  # It would override "auto".
        ray.init(
            address, runtime_env=json.loads(runtime_env), logging_level=logging.ERROR, log_to_driver=False
        )
    except Exception as error:
        sys.exit(f"{error}\nStart Ray first, with a node on this machine: Feedline starts none.")


def main(number: int, descriptor: int, parent: int, endpoint: str, address: str, runtime_env: str) -> None:
    die_with_parent()
    control, data = connect(number, descriptor, endpoint)
    _join(address, runtime_env)
    from feedline_server.ray_executor.cluster import Nodes, StoredObjects
    from feedline_server.ray_executor.worker_proxy import WorkerProxy

    nodes, objects = Nodes(), StoredObjects()
    proxies: dict[int, WorkerProxy] = {}
    counted, cpus = -_COUNT_SECONDS, 0
    while os.getppid() == parent:
        if monotonic() - counted >= _COUNT_SECONDS:
            counted, before, cpus = monotonic(), cpus, nodes.count_cpus()
            if not cpus:
                sys.exit("None of its nodes has a CPU. Add a node that has.")
            if cpus != before:
                data.send(codec.encode(m.Capacity(cpus)))
            proxies = {worker: proxy for worker, proxy in proxies.items() if proxy.is_alive()}
        match codec.decode(data.recv()) if data.poll(int(1000 * _COUNT_SECONDS)) else None:
            case m.Relayed(worker, m.StartActor()):
                proxies[worker] = WorkerProxy(worker, control, nodes, objects)
                proxies[worker].start()
            case m.Relayed(worker, message) if worker in proxies:
                proxies[worker].forward(message)
            case m.Forget(segments=segments):
                objects.drop_segments(segments)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
