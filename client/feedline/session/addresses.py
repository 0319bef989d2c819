"""Where daemons listen, and starting one in the background."""

import json
import os
import re
import subprocess
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from feedline_engine.process.machine import job_cgroups
from feedline_protocol.codec import MAX_SOCKET_PATH, VERSION
from feedline_protocol.errors import DaemonError

ADDRESS_VARIABLE = "FEEDLINE_ADDRESS"
_TIMEOUT = 60
_LONGEST_NAME = len(f"/auto-{VERSION}-00000000.sock.z")
_SHARED_FILE_SYSTEM = re.compile(
    r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb\w*|panfs|wekafs|afs|dvs|9p|virtiofs|pvfs2|gfs2|ocfs2|fuse(\.(?!.*overlay).*)?"
)


def _folder() -> str:
    """Return the first of the usual folders that is on this machine alone, and short enough for a socket's path."""
    runtime, own = os.environ.get("XDG_RUNTIME_DIR"), f"feedline-{os.getuid()}"
    for parent, name in ((runtime, "feedline"), (os.environ.get("TMPDIR"), own)):
        if parent and os.access(parent, os.W_OK) and _is_local(parent):
            folder = os.path.join(os.path.abspath(parent), name)
            if len(os.fsencode(folder)) + _LONGEST_NAME <= MAX_SOCKET_PATH:
                return folder
    return os.path.join("/tmp", own)


@cache
def _is_local(folder: str) -> bool:
    """A daemon on another machine would take the lock, or remove the socket, in a folder that both share."""
    import psutil

    path = Path(folder).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[place] for place in (path, *path.parents) if place in mounts), "")
    return not _SHARED_FILE_SYSTEM.fullmatch(kind)


def chosen_address(address: str | os.PathLike[str] | None = None) -> str | None:
    """Return the address that the user named, as an argument or in the environment."""
    named = address or os.environ.get(ADDRESS_VARIABLE)
    return os.path.abspath(os.path.expanduser(named)) if named else None


def user_address() -> str:
    return os.path.join(_folder(), "daemon.sock")


def serving_address(address: str | os.PathLike[str] | None = None) -> str:
    return chosen_address(address) or user_address()


def automatic_address() -> str:
    """A daemon that starts by itself is charged to a job and dies with it, so it serves only that one."""
    # Containers on one host may share a folder, and each sees its own cgroup as the root.
    job = job_cgroups() + os.uname().nodename
    return os.path.join(_folder(), f"auto-{VERSION}-{zlib.crc32(os.fsencode(job)):08x}.sock")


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
