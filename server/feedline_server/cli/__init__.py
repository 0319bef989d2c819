"""The `feedline` command. Each command imports what it needs when it runs, so that start-up is quick."""

import sys

from feedline_protocol.errors import FeedlineError


def main() -> None:
    try:
        from feedline_server.cli.app import app

        app(prog_name="feedline")
    except FeedlineError as error:
        from feedline_server.cli.terminal import say

        say("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]), sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
