"""Finding a Python for a trainer's workers. In another container, the trainer's path may mean another, or none."""

import os
import subprocess
import sys
from functools import lru_cache

from feedline_protocol.stamps import stamp
from feedline_protocol.transport.messages import python_version
from feedline_server.commands import Launch
from feedline_server.coordinator.launching import VERSION_VARIABLE

_PATIENCE = 2.0


def resolve(launch: Launch) -> tuple[str, dict[str, str]]:
    """Return an interpreter and its variables. Raises ValueError if none here can run the trainer's bytecode."""
    variables = dict(launch.variables)
    wanted = variables.pop(VERSION_VARIABLE)
    present = os.access(launch.python, os.X_OK)
    found = _version_of(launch.python, stamp(launch.python)) if present else None
    # One that does not answer may need the trainer's variables. If it fails with them too, it says why.
    if present and found in (wanted, None):
        return launch.python, variables
    if python_version() == wanted:
        variables.pop("PYTHONHOME", None)  # it describes the other interpreter
        if home := os.environ.get("PYTHONHOME"):
            variables["PYTHONHOME"] = home
        return sys.executable, variables
    raise ValueError(
        f"The trainer runs {wanted}. Where the daemon runs, {launch.python} "
        f"{f'is {found}' if present else 'does not exist'}, and the daemon's own Python is {python_version()}. "
        "Run both from one image, or give the daemon the trainer's version of Python."
    )


@lru_cache(maxsize=64)
def _version_of(python: str, _stamp: tuple[int, int]) -> str | None:
    if os.path.realpath(python) == os.path.realpath(sys.executable):
        return python_version()
    try:
        answer = subprocess.run(
            [python, "-I", "-S", "-c", "import sys; print(sys.implementation.cache_tag)"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.decode(errors="replace").strip().rpartition("\n")[2] or None
