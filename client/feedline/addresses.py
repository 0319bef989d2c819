"""Where daemons listen."""

import os
import sys
import zlib
from pathlib import Path

from feedline_protocol.transport.wire import VERSION

ADDRESS_VARIABLE = "FEEDLINE_ADDRESS"


def _folder() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if runtime and os.access(runtime, os.W_OK):
        return os.path.join(runtime, "feedline")
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"feedline-{os.getuid()}")


def chosen_address(address: str | os.PathLike[str] | None = None) -> str | None:
    """The address that the user named, as an argument or in the environment."""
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
