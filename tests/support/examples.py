"""Running the programs in examples/."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, **variables):
    """At a time-out this ends the process gently, so that torchrun ends its ranks."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=90)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def output(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
