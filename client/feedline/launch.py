"""Starting a daemon in the background."""

import json
import subprocess
import sys

from feedline_protocol.errors import DaemonError

_PATIENCE = 60


def start_daemon(
    address: str,
    workers: int | None = None,
    memory: int | None = None,
    linger: float | None = None,
    metrics_port: int | None = None,
    ray: str | None = None,
) -> None:
    """Return once a new daemon listens at `address`. With `linger` it ends that long after its last client."""
    settings = json.dumps(
        {
            "address": address,
            "workers": workers,
            "memory": memory,
            "linger": linger,
            "metrics_port": metrics_port,
            "ray": ray,
        }
    )
    try:
        # The daemon keeps these pipes open until it is ready, or has said why not.
        started = subprocess.run(
            [sys.executable, "-P", "-m", "feedline_server", settings],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            timeout=_PATIENCE,
            text=True,
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise DaemonError(
            f"the daemon did not start in {_PATIENCE} s. Run `feedline serve` to see why."
        ) from None
    if not started.stdout.endswith("ready\n"):
        raise DaemonError(
            started.stdout.strip() or "the daemon ended as it started. Run `feedline serve` to see why."
        )
