"""Where daemons listen, and starting one in the background."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

from feedline_protocol.codec import VERSION
from feedline_protocol.errors import DaemonError

ADDRESS_VARIABLE = "FEEDLINE_ADDRESS"
_TIMEOUT = 60


def _folder() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if runtime and os.access(runtime, os.W_OK):
        return os.path.join(runtime, "feedline")
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"feedline-{os.getuid()}")


def chosen_address(address: str | os.PathLike[str] | None = None) -> str | None:
    """Return the address that the user named, as an argument or in the environment."""
    named = address or os.environ.get(ADDRESS_VARIABLE)
    return os.path.abspath(os.path.expanduser(named)) if named else None


def user_address() -> str:
    return os.path.join(_folder(), "daemon.sock")


def serving_address(address: str | os.PathLike[str] | None = None) -> str:
    return chosen_address(address) or user_address()


def automatic_address() -> str:
    """A daemon that starts by itself is charged to a cgroup and dies with it, so it serves only that one."""
    cgroup = Path("/proc/self/cgroup").read_bytes() if sys.platform == "linux" else b""
    return os.path.join(_folder(), f"auto-{VERSION}-{zlib.crc32(cgroup):08x}.sock")


def start_daemon(address: str, workers: int | None = None, memory: int | None = None, **others: Any) -> None:
    """Return once a new daemon listens at `address`. The arguments are the fields of the daemon's `Settings`."""
    settings = json.dumps({"address": address, "workers": workers, "memory": memory} | others)
    try:
        # The daemon keeps these pipes open until it is ready, or has said why not.
        started = subprocess.run(
            [sys.executable, "-P", "-m", "feedline_server", settings],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            timeout=_TIMEOUT,
            text=True,
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        reason = f"the daemon did not start in {_TIMEOUT} s"
        raise DaemonError(f"{reason}. Run `feedline serve` to see why.") from None
    if not started.stdout.endswith("ready\n"):
        unexplained = "the daemon ended as it started. Run `feedline serve` to see why."
        raise DaemonError(started.stdout.strip() or unexplained)
