"""How `feedline top` learns of DataLoaders, which need no daemon: each process keeps a file beside the socket."""

import atexit
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.session import addresses
from feedline_protocol.control import check_folder
from feedline_protocol.errors import DaemonError

_INFIX = ".loaders-"
_FRESH_SECONDS = 5.0  # A process writes its file twice a second.
_written: dict[int, Path] = {}  # This is keyed by pid, since a forked child inherits this.


def write(loaders: list[dict[str, Any]]) -> None:
    """Record the statistics of this process's open loaders. If the folder is not writable, `top` misses them."""
    path = Path(f"{addresses.serving_address()}{_INFIX}{os.getpid()}")
    with suppress(OSError, DaemonError):
        if (last := _written.pop(os.getpid(), None)) and (last != path or not loaders):
            last.unlink()
        if loaders:
            if not addresses.chosen_address():
                path.parent.mkdir(0o700, exist_ok=True)
            check_folder(str(path))
            draft = path.with_name(f"{path.name}.new")
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
            with open(descriptor, "w") as file:
                json.dump(loaders, file)
            _written[os.getpid()] = draft.replace(path)


def read(address: str) -> list[dict[str, Any]]:
    """Return this user's loaders that belong with the daemon at `address`, in the form of its status's jobs."""
    home = Path(addresses.user_address() if address == addresses.automatic_address() else address)
    jobs = []
    with suppress(OSError):
        for path in sorted(home.parent.iterdir()):
            pid = path.name.removeprefix(home.name + _INFIX)
            if pid == path.name or not pid.isdigit():
                continue
            with suppress(OSError, ValueError):
                if (status := path.stat()).st_uid != os.getuid():
                    continue
                if time.time() - status.st_mtime > _FRESH_SECONDS:
                    path.unlink()  # Its process was killed.
                    continue
                jobs += [stats | {"id": 0, "client_pid": int(pid)} for stats in json.loads(path.read_text())]
    return jobs


atexit.register(write, [])
