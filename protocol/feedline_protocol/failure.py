"""A failed element is a value, so that it keeps its place in the stream."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedline_protocol import pickling
from feedline_protocol.errors import ElementError

# sys.exit() in a function fails its element rather than its worker.
ELEMENT_ERRORS = (Exception, SystemExit)
_OWN_FOLDER = str(Path(__file__).parent)


@dataclass(frozen=True, slots=True)
class Failure:
    operator: str
    element: str
    reason: str
    traceback: str = ""
    cause: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException, operator: str, element: str) -> "Failure":
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)) if frames else ""
        return cls(operator, element, f"{type(error).__name__}: {error}", trace, error)

    @property
    def summary(self) -> str:
        return f"{self.operator} failed on {self.element}: {self.reason}"

    def error(self) -> ElementError:
        error = ElementError(f"{self.summary}\n\n{self.traceback}".rstrip())
        error.__cause__ = self.cause
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        cause = b""
        with contextlib.suppress(Exception):  # the text says enough if the exception cannot travel
            cause = pickling.dumps(self.cause)
        return _revive, (self.operator, self.element, self.reason, self.traceback, cause)


def _revive(operator: str, element: str, reason: str, trace: str, pickled_cause: bytes) -> Failure:
    cause = None
    with contextlib.suppress(Exception):
        cause = pickle.loads(pickled_cause)
    return Failure(operator, element, reason, trace, cause)


def first_failure(values: Any) -> Failure | None:
    if Failure in set(map(type, values)):
        return next(value for value in values if type(value) is Failure)
    return None
