"""Run a daemon in the background. The argument is its settings as JSON; it prints "ready", or why not."""

import json
import os
import sys


def main() -> int:
    if os.fork():  # The daemon must be no child of a trainer.
        return 0
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The coordinator needs no BLAS, and numpy then imports sooner.
    from feedline_protocol.errors import DaemonError
    from feedline_server.daemon.log import log_to
    from feedline_server.daemon.serving import serve
    from feedline_server.settings import Settings

    settings = Settings(**json.loads(sys.argv[1]))

    def detach() -> None:
        print("ready", flush=True)
        log_to(settings.address + ".log")
        os.chdir("/")

    try:
        return serve(settings, on_ready=detach)
    except DaemonError as error:
        print(error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
