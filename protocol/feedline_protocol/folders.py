"""Where Feedline keeps files of its own."""

import os
from pathlib import Path


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "feedline")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder
