"""The daemon's log."""

import logging
import os
from logging.handlers import RotatingFileHandler
from typing import Any

MOST_BYTES = 8 << 20  # in a log file, and again in the one before it
_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class _LogFile(RotatingFileHandler):
    def _open(self) -> Any:
        log = os.open(self.baseFilename, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        return open(log, "w", encoding="utf-8", errors="backslashreplace")


def log_to(path: str | None = None) -> None:
    """Log to standard error, or else send the log and all of this process's output to a bounded file."""
    handler = _LogFile(path, maxBytes=MOST_BYTES, backupCount=1) if path else logging.StreamHandler()
    logging.basicConfig(format=_FORMAT, level=logging.INFO, handlers=[handler], force=True)
