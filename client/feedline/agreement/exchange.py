"""Where ranks post their readings: on their daemon, and in the store of torch's process group. Neither waits."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from feedline.agreement.readings import Reading
from feedline.preparing import ranks
from feedline.session.connection import Connection
from feedline_protocol.errors import DaemonError
from feedline_protocol.transport.messages import OtherRanks, Progress

#: Process groups whose store has failed, or whose connection to it belongs to the process that forked this one.
_unusable: WeakSet[Any] = WeakSet()


def exchange(
    pipeline: str, rank: int, readings: list[Reading], connection: Callable[[], Connection] | None
) -> list[tuple[int, list[list[Reading]]]]:
    """Post a rank's readings. Return other ranks, each with the readings of every process that may be that rank."""
    text = json.dumps([list(vars(reading).values()) for reading in readings])
    found = _through_store(pipeline, text)
    if connection:
        with suppress(DaemonError):  # the job reports a lost daemon, or waits for it
            request = Progress(f"{ranks.launch()} {pipeline}", rank, os.getppid(), text)
            found += connection().control.ask(request, OtherRanks).readings.items()
    return [
        (other, [[Reading(*row) for row in json.loads(each)] for each in texts]) for other, texts in found
    ]


def collective_calls() -> int:
    """Return how many collective calls this rank has made in the default process group, or 0 if it is not known."""
    if torch := ranks.torch_distributed():
        with suppress(RuntimeError, AttributeError):  # not every backend counts them
            return int(torch.group.WORLD._get_sequence_number_for_group())
    return 0


def _through_store(pipeline: str, text: str) -> list[tuple[int, tuple[str, ...]]]:
    torch = ranks.torch_distributed()
    if not torch or torch.group.WORLD in _unusable:
        return []
    rank, size = torch.get_rank(), torch.get_world_size()
    # If any ranks disagree, two neighbours do. So the store's load grows only with the number of ranks.
    others = sorted({0, (rank - 1) % size, (rank + 1) % size} - {rank})
    # The store may outlive a restart of the ranks.
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{pipeline}/"
    try:
        store = torch.distributed_c10d._get_default_store()
        store.set(f"{prefix}{rank}", text)
        posted = [other for other in others if store.check([f"{prefix}{other}"])]  # `get` alone would wait
        return [(other, (store.get(f"{prefix}{other}").decode(),)) for other in posted]
    except RuntimeError:  # the rank that held the store may have finished
        _unusable.add(torch.group.WORLD)
        return []


def _in_child() -> None:
    if torch := ranks.torch_distributed():
        _unusable.add(torch.group.WORLD)


os.register_at_fork(after_in_child=_in_child)
