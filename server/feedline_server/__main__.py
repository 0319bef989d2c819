"""Run a daemon in the background. The argument is its settings as JSON; it prints "ready", or why not."""

import json
import os
import sys


def main() -> int:
    if os.fork():  # so that the daemon is no child of a trainer
        return 0
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's import is quicker, and the coordinator needs no BLAS
    from feedline_protocol.errors import DaemonError
    from feedline_server.daemon.serving import serve
    from feedline_server.settings import Settings

    settings = Settings(**json.loads(sys.argv[1]))

    def detach() -> None:
        log = os.open(settings.address + ".log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        print("ready", flush=True)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.chdir("/")

    try:
        return serve(settings, on_ready=detach)
    except DaemonError as error:
        print(error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
