"""Carries the text of the user's modules to workers, so that one which starts after an edit runs the trainer's code."""

import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import numpy as np

from feedline_engine.process.modules import OWN_PACKAGES
from feedline_protocol.messages import Stamps

_get_code_on_disk = SourceFileLoader.get_code


def _own_folders() -> tuple[str, ...]:
    """Return Feedline's folders, which look like the user's in an editable install."""
    return tuple(sys.modules[name].__path__[0] + os.sep for name in OWN_PACKAGES if name in sys.modules)


def _read(path: str) -> bytes | None:
    if path.endswith(".py"):
        with suppress(OSError):
            return Path(path).read_bytes()
    return None


class ModuleTexts:
    """The text of each of a trainer's modules, in one array that all workers map."""

    frozen = True

    def __init__(self, stamps: Stamps, earlier: "ModuleTexts | None" = None) -> None:
        """Read the files in `stamps`, but for those that `earlier` has with the same stamp."""
        self.stamps = stamps
        self._spans: dict[str, slice] = {}
        joined, own = bytearray(), _own_folders()
        for path, stamp in stamps.items():
            if path.startswith(own):  # A worker has imported these before it meets a trainer.
                continue
            text = earlier.text_of(path) if earlier and earlier.stamps.get(path) == stamp else _read(path)
            if text is not None:
                self._spans[path] = slice(len(joined), len(joined) + len(text))
                joined += text
        self._joined = np.frombuffer(joined, np.uint8)

    def text_of(self, path: str) -> bytes | None:
        return self._joined[self._spans[path]].tobytes() if path in self._spans else None


_in_use = ModuleTexts({})


def import_from(texts: ModuleTexts) -> None:
    """Make this process's later imports run these texts, whatever their files hold by then."""
    global _in_use
    _in_use = texts
    # An import hook would miss the modules that other hooks find, such as those of an editable install.
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]


def text_to_run(loader: SourceFileLoader) -> bytes:
    """Return the text that this process should run for a module."""
    text = _in_use.text_of(loader.path)
    return loader.get_data(loader.path) if text is None else text


def _get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    text = _in_use.text_of(loader.path)
    if text is None or text == _read(loader.path):
        return _get_code_on_disk(loader, fullname)
    return compile(text, loader.path, "exec", dont_inherit=True)  # No .pyc file may get this old code.
