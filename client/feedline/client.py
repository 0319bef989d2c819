"""`fl.connect` and `fl.Client`: publishing pipelines on a daemon, and asking about its state."""

import os
import sys
import time
from functools import cache
from typing import Any

import numpy as np

from feedline import checks
from feedline.dataset import Dataset
from feedline.session import loader_reports
from feedline.session.connection import Connection, connection_to
from feedline.session.environment import import_path
from feedline.session.snapshot import Snapshot
from feedline_engine.plan_codec import decode_plan
from feedline_engine.process.modules import is_users_file
from feedline_protocol.errors import DaemonError, FeedlineError, PipelineError
from feedline_protocol.messages import Accepted, Inspect, Lookup, Publish, Report, Stop, Trace

_STOP_TIMEOUT = 30


def connect(address: str | os.PathLike[str] | None = None, *, start: bool = True) -> "Client":
    """Connect to a daemon.

    Args:
        address: The path of its socket. The default is the daemon that `iter(dataset)` would use: the one at
            `$FEEDLINE_ADDRESS`, else this user's, else one that starts by itself.
        start: False raises a `DaemonError` instead of starting a daemon. None is started at a named address.
    """
    return Client(connection_to(address, start).address)


class Client:
    """A handle on one daemon. `fl.connect` returns it.

    Args:
        address: The path of the daemon's socket. The attribute `address` holds it.
    """

    def __init__(self, address: str) -> None:
        self.address = address

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    @property
    def _connection(self) -> Connection:
        return connection_to(self.address)

    @checks.alias("ds", "dataset")
    def publish(self, name: str, dataset: Dataset) -> None:
        """Offer a pipeline to this user's other processes, until the daemon ends.

        Args:
            name: The name for `Client.dataset`. It replaces any pipeline that has this name.
            dataset: The pipeline. It may also be given as `ds`.
        """
        if not isinstance(name, str) or not isinstance(dataset, Dataset):
            raise PipelineError(f"publish takes a name and a Dataset, not {name!r:.80} and {dataset!r:.80}.")
        connection = self._connection
        names = None if dataset.class_names is None else tuple(map(_without_numpy, dataset.class_names))
        path = tuple(filter(is_users_file, import_path()))
        snapshot = Snapshot()
        with connection.uploader.lock:
            plan = snapshot.upload(connection.uploader, dataset._plan)
            connection.control.ask(Publish(name, plan, path, names, context=snapshot.context_id), Accepted)

    def dataset(self, name: str) -> Dataset:
        """Return a published pipeline, which runs on this daemon. It can be chained further.

        Its modules get the publisher's variables, unless this process has imported them itself.

        Args:
            name: The name under which it was published.
        """
        connection = self._connection
        published = connection.control.ask(Lookup(name), Publish)
        # Its functions may live in modules that only the publisher could import.
        sys.path += [folder for folder in published.path if folder not in import_path()]
        imported = set(sys.modules)
        try:
            receive = cache(
                lambda payload_id: connection.uploader.receive(payload_id, published.payloads[payload_id])
            )
            dataset = Dataset(decode_plan(published.plan, receive))
            if published.context:
                receive(published.context).value.install_unless_in(imported)
        except FeedlineError:
            raise
        except Exception as error:
            raise PipelineError(
                f"cannot load the published pipeline {name!r} in this process: {error!r}. "
                "Use the Python environment that published it, or publish it again."
            ) from error
        dataset._address = self.address
        dataset.class_names = None if published.class_names is None else list(published.class_names)
        return dataset

    def status(self) -> dict[str, Any]:
        """Return what `feedline status --json` prints, such as the daemon's `workers`, `jobs` and `memory`."""
        report = self._connection.control.ask(Inspect(None), Report).stats
        status = {name: list(value) if isinstance(value, tuple) else value for name, value in report.items()}
        return status | {"jobs": status["jobs"] + loader_reports.read(self.address)}

    def trace(self) -> dict[str, Any]:
        """Return the `tasks` run for this process since the last call, and how many more were `dropped`.

        The daemon keeps no record of them before the first call.
        """
        return self._connection.control.ask(Trace(), Report).stats

    def stop(self) -> None:
        """End the daemon, and return once its workers are gone and its address is free."""
        control = self._connection.control
        control.ask(Stop(), Accepted)
        deadline = time.monotonic() + _STOP_TIMEOUT
        while control.alive:
            if time.monotonic() > deadline:
                raise DaemonError(
                    f"the daemon at {self.address} has not stopped in {_STOP_TIMEOUT} s. Kill it."
                )
            time.sleep(0.01)


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
